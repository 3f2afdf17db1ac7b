package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestCheckFailsOnWhatIsKnownToBeWrong(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 2)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1", "n2"]`))
		a.Fails("CHECK", "no ADD of this container is recorded")
		for script, want := range map[string]string{
			"ip -n alloc link del eth1":                          `network "n2" on eth1: the interface is missing`,
			"ip -n alloc address flush dev eth1":                 `network "n2" on eth1: the address 10.2.0.`,
			"rm /var/lib/cni/networks/n1/10.*":                   `network "n1" on eth0: plugin bridge: host-local: Failed to find address`,
			"ip link set $(ls /sys/class/net/br2/brif) nomaster": `network "n2" on eth1: plugin bridge:`,
			"ip netns del alloc; ip netns add alloc":             "no longer the namespace",
		} {
			a.Add()
			a.OK("CHECK")
			h.Sh("%s", script)
			a.Fails("CHECK", want)
		}
	})
}

func TestCheckOnlyLogsAChildThatCannotTell(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		failing := fault(h, "CHECK", refusal(100, "unwell"))
		h.Sh("cd %s; ln -s fault fault-0.3.1; ln -s fault vanishing", rig.BinDir)
		h.Write(rig.ChildDir+"/disabled.conflist", `{"cniVersion": "1.0.0", "name": "disabled", "disableCheck": true, "plugins": [`+failing+`]}`)
		h.Network("old", strings.Replace(failing, `"fault"`, `"fault-0.3.1"`, 1))
		h.Network("hangs", fault(h, "CHECK", "sleep 100"))
		h.Network("later", fault(h, "CHECK", refusal(11, "busy")))
		h.Network("vanishing", `{"type": "vanishing"}`)
		h.Network("optional", failing)
		h.Network("last", spy)
		a := h.Allocation("alloc", rig.Config(`"timeout": "4s", "networks": ["disabled", "old", "hangs", "later", "vanishing", {"name": "optional", "optional": true}, "last"]`))
		a.Add()
		h.Sh("rm %s/vanishing", rig.BinDir)
		h.Contains(a.OK("CHECK").Log, "CNI 0.3.1 has no CHECK", "timed out", "busy", "no such binary", "unwell")
		h.Equal("children asked", order(h, "CHECK"), "[old hangs later optional last]")
	})
}

func TestCheckSurvivesABridgeChangingItsMAC(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", `{"type": "bridge", "bridge": "br1", `+plain(1)+`}`)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		a.Add()
		// A bridge takes the lowest MAC of its ports, as another allocation's may be.
		h.Sh("ip link add port address 02:00:00:00:00:01 master br1 type veth peer name peer")
		a.OK("CHECK")
	})
}

func TestCheckPassesHealthyAllocationsThatTheirPluginsFail(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		server := h.Peer("server", "lan0", "10.2.0.1/24")
		dhcpServer(server)
		daemon := dhcpDaemon(h)
		h.Network("capitals", bridge(1, pool(1)), `{"type": "tuning"}`)
		h.Network("outside", macvlan("lan0", `"ipam": {"type": "static", "addresses": [{"address": "10.3.0.5/32", "gateway": "10.2.0.1"}]}`))
		h.Network("dhcp", macvlan("lan0", `"ipam": {"type": "dhcp"}`))
		var allocations []*rig.Allocation
		for i, entry := range []string{`{"name": "capitals", "mac": "02:00:00:00:00:AB"}`, `{"name": "outside", "defaultRoute": true}`, `"dhcp"`} {
			a := h.Allocation(fmt.Sprint("alloc", i), rig.Config(`"networks": [%s]`, entry))
			a.Add()
			allocations = append(allocations, a)
		}
		daemon.Stop(syscall.SIGKILL)
		for _, a := range allocations {
			h.Step(a.ID, func() { h.Contains(a.OK("CHECK").Log, "shows nothing wrong") })
		}
	})
}
