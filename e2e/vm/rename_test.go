//go:build vm

package vm

import (
	"fmt"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// Before Linux 6.2 a link must go down to be renamed, which drops its routes
// and its IPv6 addresses.
func TestRenamedLinkKeepsAddressesAndRoutes(t *testing.T) {
	runInGuest(t, func(h *rig.Host) {
		const ignoreName = "CNI_IFNAME=own0 exec " + rig.BinDir + "/bridge"
		h.Network("stubborn", fmt.Sprintf(`{
			"type": "fault", "on": {"ADD": %[1]q, "CHECK": %[1]q, "DEL": %[1]q},
			"bridge": "stubborn0", "isGateway": true,
			"ipam": {
				"type": "host-local",
				"ranges": [[{"subnet": "10.1.50.0/24"}], [{"subnet": "fd00:50::/64"}]],
				"routes": [{"dst": "192.0.2.0/24"}, {"dst": "2001:db8::/64"}]
			}}`, ignoreName))
		h.Network("plain", `{"type": "bridge", "bridge": "plain0", "isDefaultGateway": true,
			"ipam": {"type": "host-local", "subnet": "10.1.60.0/24"}}`)
		h.Sh("ip address add 192.0.2.1/32 dev lo; ip address add 2001:db8::1/128 dev lo")
		h.Start("probe", "serve", ":80")
		before := h.Snapshot()

		a := h.Allocation("web", rig.Config(`"networks": ["plain", "stubborn"]`))
		result := a.OK("ADD").Stdout
		h.Contains(result, `"eth1"`)
		h.Lacks(result, "own0")
		h.Equal("links", a.Links(), []string{"eth0", "eth1"})
		h.Equal("addresses", a.Addresses("eth1"), []string{"10.1.50.2", "fd00:50::2"})
		h.Equal("source by the IPv4 route", a.Reach("192.0.2.1:80"), "10.1.50.2")
		h.Equal("source by the IPv6 route", a.Reach("[2001:db8::1]:80"), "fd00:50::2")

		a.OK("CHECK")
		// bridge's DEL looks for own0, so this shows that the name was given back.
		a.OK("DEL")
		h.Equal("links after DEL", a.Links(), []string{})
		before.Restored()
	})
}
