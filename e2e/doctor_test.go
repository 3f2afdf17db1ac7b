package e2e

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestDoctorNamesEachLackAndItsFix(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Contains(ctlFails(h, "doctor"), "no conflist")
		h.Network("lan", macvlan("lan0", plain(1)))
		conflist(h, `{"type": "cnimux", "networks": ["nomad-bridge", "lan"]}`)
		h.Contains(ctlFails(h, "doctor"), "FAIL  device lan0", `correct "master"`)
		h.Peer("lan", "lan0")
		before := h.Snapshot()
		h.Contains(h.Sh("cnimuxctl doctor | tr -s ' '"), "ok plugin bridge v1.10.0, CNI 0.1.0 to 1.1.0", "ok kernel macvlan supported", "ok iptables works")
		h.Equal("what changed", before.Diff(), "[]")

		h.Network("more", `{"type": "vlan", "master": "lan0", "ipam": {"type": "dhcp"}}`, `{"type": "cilium-cni"}`)
		conflist(h, `{"type": "cnimux", "networks": ["nomad-bridge"], "selectable": ["more"], "nomad": {"tokenFile": "/run/none"}}`)
		h.Sh("ip link set lan0 down; mkdir -p %[1]s; mount -t tmpfs -o ro tmpfs %[1]s", rig.StateDir)
		_, noVLAN := h.Try("ip link add link lan0 trial type vlan id 1")
		out, _ := h.Try("PATH=%s cnimuxctl doctor --json", rig.ToolDir)
		var checks []struct {
			Name, Detail string
			OK           bool
		}
		h.Must(json.Unmarshal([]byte(out), &checks))
		failures := ""
		for _, check := range checks {
			if !check.OK {
				failures += check.Name + ": " + check.Detail + "\n"
			}
		}
		h.Contains(failures, "conflist multi: ADD would refuse", "read-only file system", "install iptables", "ip link set lan0 up", "dhcp daemon",
			"plugin cilium-cni: there is no such binary", "cilium.sock is down or slow", "reading the Nomad token")
		h.Equal("a missing vlan module is reported", strings.Contains(failures, "modprobe 8021q"), noVLAN != nil)
	})
}

func TestDoctorKnowsWhichMastersTheKernelRefuses(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Peer("lan", "lan0")
		h.Peer("other", "port0")
		h.Sh("ip link add br0 up type bridge; ip link set port0 master br0")
		conflist(h, `{"type": "cnimux", "networks": ["lan"]}`)
		a := h.Allocation("alloc", rig.Config(`"networks": ["lan"]`))
		for plugin, want := range map[string]string{
			macvlan("port0", plain(1)):                 `it is a port of br0, so the kernel refuses macvlan on it; set "master" to "br0"`,
			macvlan("lo", plain(1)):                    "it is not an Ethernet device",
			macvlan("lan0", `"mtu": 9000, `+plain(1)):  "its MTU is 1500",
			`{"type": "host-device", "device": "br0"}`: "the kernel cannot move it",
		} {
			h.Network("lan", plugin)
			h.Contains(ctlFails(h, "doctor"), "FAIL  device ", want)
			a.Fails("ADD", `network "lan"`)
		}
		h.Network("lan", macvlan("br0", plain(1)))
		h.Sh("cnimuxctl doctor")
		a.OK("ADD")
	})
}

func TestDoctorSeesABridgeThatTheHostsFirewallDrops(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		client := h.Peer("client", "uplink0", "192.0.2.2/24")
		h.Sh("ip address add 192.0.2.1/24 dev uplink0")
		client.Sh("ip route add default via 192.0.2.1")
		client.Serve(80)
		routed := `{"type": "bridge", "bridge": "br1", "isDefaultGateway": true, ` + plain(1) + `}`
		conflist(h, `{"type": "cnimux", "networks": ["net"]}`)
		h.Sh("iptables -P FORWARD DROP")
		// The doctor's verdict must be that of the packets.
		verdict := func(plugins ...string) string {
			h.Helper()
			h.Network("net", plugins...)
			out, doctorErr := h.Try("cnimuxctl doctor")
			a := h.Allocation("alloc", rig.Config(`"networks": ["net"]`))
			a.OK("ADD")
			_, dialErr := a.Try("probe dial 192.0.2.2:80")
			a.Stop()
			h.Equal("whether doctor passes, with\n"+out, doctorErr == nil, dialErr == nil)
			return out
		}
		h.Contains(verdict(routed), "FAIL  forwarding for net", `add {"type": "firewall"}`)
		h.Lacks(verdict(routed, firewall), "FAIL")
		h.Sh("iptables -A FORWARD -i br1 -j ACCEPT; iptables -A FORWARD -o br1 -j ACCEPT")
		h.Contains(verdict(routed), "not dropped")
	})
}

func TestDoctorSeesThatTheHostsRulesWereFlushed(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		conflist(h, `{"type": "cnimux", "networks": ["nomad-bridge"]}`)
		h.Allocation("alloc", rig.Config(`"networks": ["nomad-bridge"], %s`, ports)).Add()
		for flush, fault := range map[string]string{"iptables -F": "rules of plugin firewall", "iptables -t nat -F": "masquerade rules"} {
			h.Contains(h.Sh("cnimuxctl doctor"), "1 running, 1 whole")
			h.Sh("%s", flush)
			before := h.SnapshotNetwork()
			h.Contains(ctlFails(h, "doctor"), "FAIL  allocation alloc", fault, "run cnimuxctl repair alloc")
			h.Equal("what changed", before.Diff(), "[]")
			h.Sh("cnimuxctl repair alloc")
		}
	})
}
