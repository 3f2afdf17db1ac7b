//go:build nomad

package nomad

import (
	"fmt"
	"os"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

// overlay makes a real interface, but reports only its address, as overlay
// plugins of CNI 0.3.0 do.
const overlay = `{"cniVersion": "0.3.0", "name": "lan-overlay", "plugins": [{
	"type": "fault-0.3.0", "wrap": "macvlan", "master": "lan0",
	"ipam": {"type": "static", "addresses": [{"address": "10.30.0.77/24"}]},
	"on": {"ADD": "` + rig.BinDir + `/macvlan >/dev/null && echo '{\"cniVersion\": \"0.3.0\", \"ips\": [{\"version\": \"4\", \"address\": \"10.30.0.77/24\"}]}'"}
}]}`

func TestCataloguesHoldThePrimaryAddress(t *testing.T) {
	onBothVersions(t, func(h *rig.Host, version string) {
		h.Must(os.Symlink("fault", rig.BinDir+"/fault-0.3.0"))
		h.Write(rig.ChildDir+"/lan-overlay.conflist", overlay)
		cluster.StartConsul(h)
		s := startSite(h, cluster.Options{Version: version, Secure: true})
		h.Sh("iptables -P FORWARD DROP")

		for _, provider := range []string{"consul", "nomad"} {
			s.h.Step(provider+": a network that the job made primary", func() {
				alloc := s.Run(h.Example("jobs/service.nomad.hcl"), "-var provider="+provider)
				defer alloc.Job.Stop()
				s.hasLinks(alloc, "eth0="+onLAN, "eth1="+onBridge)
				s.isFoundAt(provider, "app", alloc, "eth0")
				h.Equal("client of the mapped port", s.client.Outside.Reach(alloc.Port("app")), cluster.OutsideAddress)
			})
			for name, primary := range map[string]string{"a name that sorts last": "lan", "an old overlay plugin": "lan-overlay"} {
				s.h.Step(provider+": "+name, func() {
					selection := fmt.Sprintf(`[{"name": "storage", "interface": "data0"}, {"name": %q, "interface": "wan0", "primary": true}]`, primary)
					alloc := s.serve(provider+"-"+primary, network("cni/secured"), meta("cnimux.networks", selection), service(provider, primary))
					defer alloc.Job.Stop()
					s.hasLinks(alloc, "data0="+onStorage, "eth1="+onBridge, "wan0="+onLAN)
					s.isFoundAt(provider, primary, alloc, "wan0")
				})
			}
		}
	})
}

func service(provider, name string) string {
	return fmt.Sprintf(`%s
service {
provider     = %q
name         = %q
port         = "8080"
address_mode = "alloc"
}`, cluster.AnyConsul, provider, name)
}

// isFoundAt checks that a catalogue holds the address of an allocation's link
// on lan, and that a machine there reaches the service by it.
func (s *site) isFoundAt(provider, name string, alloc *cluster.Alloc, link string) {
	s.h.Helper()
	alloc.AwaitLog("serve", "listening")
	var found []string
	s.h.Eventually(name+" in the catalogue", cluster.Patience, func() error {
		if found = s.Catalogue(provider, name); len(found) != 1 {
			return fmt.Errorf("it holds %q", found)
		}
		return nil
	})
	s.h.Equal("address in the catalogue", found[0], alloc.Addresses(link)[0]+":8080")
	s.h.Equal("client of the service", s.lan.Reach(found[0]), lanPeer)
}
