//go:build vm

package vm

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// Two nodes rejoin from the kept samples of the disk's format, with no agent and no server.
func TestAnOverlayRunsOnTheKernelsWireGuard(t *testing.T) {
	runInGuest(t, func(h *rig.Host) {
		const config = `{"cniVersion": "1.0.0", "name": "vault", "type": "cnimux-overlay",
			"subnet": "10.65.0.0/16", "subnetIPv6": "fd00:65::/48", "encrypt": true, "vni": 4711}`
		h.Sh("ip link add switch up type bridge")
		var nodes, tasks []*rig.Namespace
		for i, name := range []string{"a", "b"} {
			node, task := h.Peer(name, "port-"+name, fmt.Sprintf("192.0.2.%d/24", i+1)), h.Namespace("task-"+name)
			state := rig.Scratch + "/" + name
			h.Sh("ip link set port-%s master switch; mkdir -p %s/cluster/overlays", name, state)
			h.Sh("cp -r %s/internal/overlay/testdata/format-1/%s %s/cluster/overlays/vault", rig.Root(), name, state)
			node.Sh("echo %s | CNI_COMMAND=ADD CNI_CONTAINERID=task CNI_NETNS=%s CNI_IFNAME=eth0 CNI_PATH=%s CNIMUX_STATE_DIR=%s %[3]s/cnimux-overlay",
				rig.Quote(config), task.Path, rig.BinDir, state)
			h.Equal("WireGuard devices", strings.Count(node.Sh("ip -o link show type wireguard"), "cmxw-"), 1)
			nodes, tasks = append(nodes, node), append(tasks, task)
		}
		h.Equal("addresses", tasks[1].Addresses("eth0"), "[10.65.2.2 fd00:65:0:2::2]")
		tasks[1].Sh("ip link set lo up") // or Go takes it to have no IPv6
		tasks[1].Serve(80)
		tasks[0].Sh("ping -c 1 -W 30 10.65.2.2")
		h.Equal("the source", tasks[0].Reach("10.65.2.2:80"), "10.65.1.2")
		h.Equal("the source in IPv6", tasks[0].Reach("[fd00:65:0:2::2]:80"), "fd00:65:0:1::2")
		h.Equal("the node's source", nodes[0].Reach("10.65.2.2:80"), "10.65.1.1")
		tasks[0].Sh("ping -c 1 -W 30 -M do -s 1412 10.65.2.2")

		for address, want := range map[string]bool{"10.65.2.2": false, "fd00:65:0:2::2": false, "192.0.2.2": true} {
			seen := h.ShowsMarker([]string{"port-a"}, func() { tasks[0].Sh("%s", rig.PingWithMarker(address)) })
			h.Equal("the marker to "+address+" is on the underlay", seen, want)
		}
	})
}
