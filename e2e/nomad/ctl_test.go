//go:build nomad

package nomad

import (
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestCnimuxctlOnASecuredCluster(t *testing.T) {
	onBothVersions(t, func(h *rig.Host, version string) {
		s := startSite(h, cluster.Options{Version: version, Secure: true})
		alloc := s.serve("web", network("cni/secured"), meta("cnimux.networks", "storage@data0"))

		h.Step("plan finds an allocation by the start of its id", func() {
			for _, length := range []int{5, 8, 13} {
				h.Contains(h.Sh("cnimuxctl plan secured --alloc %s", alloc.ID[:length]), "Job default/web.web", "data0      storage")
			}
			out, _ := h.Try("cnimuxctl plan secured --alloc %s", unknownID[:13])
			h.Contains(out, "0 allocations that the token may read")
		})
		h.Step("list and inspect show the address that Nomad does not", func() {
			for _, command := range []string{"list", "inspect " + alloc.ID[:8]} {
				h.Contains(h.Sh("cnimuxctl %s", command), "whole", "default/web.web", alloc.Addresses("data0")[0]+"/24")
			}
		})
		h.Step("gc leaves a running allocation alone", func() {
			h.Equal("gc", h.Sh("cnimuxctl gc"), "nothing to undo")
			s.hasLinks(alloc, "data0="+onStorage, "eth0="+onBridge)
		})
		h.Step("doctor judges the token", func() {
			verdict := func() string { return h.Sh("cnimuxctl doctor | tr -s ' ' | grep 'Nomad for secured'") }
			h.Equal("with the example policy", verdict(), "ok Nomad for secured jobs can be read in: default")
			for token, want := range map[string]string{
				s.Token("lister", `namespace "*" { capabilities = ["list-jobs"] }`).SecretID: "the token may not read any job",
				s.Token("nodes", `node { policy = "read" }`).SecretID:                        "the token may not read any job",
				unknownID: "the token was rejected",
			} {
				h.Write(tokenFile, token)
				h.Contains(verdict(), "FAIL Nomad for secured", want, "read-job")
			}
		})
	})
}
