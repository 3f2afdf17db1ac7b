//go:build nomad

package nomad

import (
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

const notInProd = `network "payments" is not selectable from namespace "default"; the operator would have to add it to "namespaces"`

// refuses checks that a job fails, and that its author can read why.
func (s *site) refuses(spec string, wanted ...string) {
	s.h.Helper()
	job := s.Submit(spec)
	defer job.Stop()
	s.h.Contains(job.Failed().Status(), wanted...)
}

func TestARefusalShowsInAllocStatus(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		outer(h, "closed", `"networks": ["nomad-bridge"]`)
		outer(h, "pinned", `"networks": [{"name": "nomad-bridge", "primary": true}], "selectable": [{"name": "lan"}]`)
		s := startSite(h, cluster.Options{Secure: true})
		before := h.SnapshotNetwork()
		for _, c := range []struct {
			name, mode, selection, wanted string
		}{
			{"nothing is selectable by default", "closed", "storage", `add {"name": "storage"} to "selectable"`},
			{"another namespace's network", "secured", "payments", notInProd},
			{"an address", "secured", `[{"name": "storage", "ips": ["10.20.0.9/24"]}]`, `add "ips" to "allow"`},
			{"the default route", "secured", `[{"name": "lan", "defaultRoute": true}]`, `add "defaultRoute" to "allow"`},
			{"routes", "secured", `[{"name": "lan", "routes": ["192.0.2.0/24"]}]`, `add "routes" to "allow"`},
			{"plugins of its own", "secured", `[{"name": "lan", "plugins": [{"type": "host-device"}]}]`, "a job cannot define plugins"},
			{"the operator's primary", "pinned", `[{"name": "lan", "primary": true}]`, `the operator made "nomad-bridge" primary`},
			{"a network with no file", "secured", "lan9", `network "lan9" on eth1: no file`},
		} {
			s.h.Step(c.name, func() {
				id := strings.NewReplacer(" ", "-", "'", "").Replace(c.name)
				s.refuses(serving(id, network("cni/"+c.mode, cniArgs("CNIMUX_NETWORKS", c.selection))), c.wanted)
			})
		}
		s.h.Step("an address in a further block", func() {
			s.refuses(serving("block", network("cni/secured"), network("cni/storage", cniArgs("IP", "10.20.0.9"))), `add "ips" to "allow"`)
		})
		s.h.Step("nothing is left", before.Restored)
	})
}

func TestOldNomadShowsARefusalToo(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		s := startSite(h, cluster.Options{Version: cluster.Old, Secure: true})
		before := h.SnapshotNetwork()
		s.refuses(serving("pay", network("cni/secured"), meta("cnimux.networks", "payments")), notInProd)
		before.Restored()
	})
}

// A spy in front of cnimux shows that each forgery does get past Nomad.
func TestForgedArgumentsGetNothing(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("watched", `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.50.0.0/24"}}`, spy)
		outer(h, "guarded", `"networks": ["watched"], "selectable": [{"name": "payments", "namespaces": ["prod"]}], "nomad": {}`, spy)
		s := startSite(h, cluster.Options{})
		before := h.SnapshotNetwork()
		seen := func(network string) string { return strings.Join(argsSeen(h, network), ";") }

		s.h.Step("a second namespace, through meta", func() {
			s.refuses(serving("smuggler", meta("note", "x;NOMAD_NAMESPACE=prod"),
				network("cni/guarded", cniArgs("CNIMUX_NETWORKS", "payments", "NOTE", "${NOMAD_META_note}"))),
				`CNI_ARGS gives "NOMAD_NAMESPACE" twice`)
			h.Contains(seen("guarded"), "NOMAD_NAMESPACE=prod", "NOMAD_NAMESPACE=default")
			h.Equal("what the child saw", seen("watched"), "")
		})
		s.h.Step("another job's id, through a semicolon in its own", func() {
			spec := serving("impostor", network("cni/guarded",
				cniArgs("NOMAD_JOB_ID", "billing", "NOMAD_META_team", "billing", "K8S_POD_NAME", "billing")))
			alloc := s.Run(inJob(spec, `id = "im;postor"`))
			defer alloc.Job.Stop()
			h.Contains(seen("guarded"), "NOMAD_JOB_ID=billing")
			h.Contains(seen("watched"), "NOMAD_JOB_ID=im%3Bpostor")
			h.Lacks(seen("watched"), "billing")
		})
		s.h.Step("nothing is left", before.Restored)
	})
}
