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
