//go:build vm

package vm

import (
	"syscall"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestHostAccessOnIPVLAN(t *testing.T) {
	runInGuest(t, func(h *rig.Host) {
		const strict = "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad"
		peer := h.Peer("lan", "lan0", "10.1.0.9/24", "fd01::9/64")
		h.Sh(strict + "; ip address add 10.1.0.10/24 dev lan0; ip address add fd01::10/64 dev lan0 nodad")
		h.Network("lan", `{"type": "ipvlan", "master": "lan0",
			"ipam": {"type": "static", "addresses": [{"address": "10.1.0.20/24"}, {"address": "fd01::20/64"}]}}`)
		a := h.Allocation("alloc", rig.Config(`"timeout": "4m", "udpReplies": true, "networks": [{"name": "lan", "hostAccess": true}]`))
		a.Sh(strict)
		before := h.SnapshotNetwork()
		a.Add()
		server := a.Serve(80)
		h.Equal("the node in IPv4", h.Sh("probe dial 10.1.0.20:80"), "10.1.0.10")
		h.Equal("the node in IPv6", h.Sh("probe dial '[fd01::20]:80'"), "fd01::10")
		h.Equal("a peer on the LAN", peer.Reach("10.1.0.20:80"), "10.1.0.9")
		server.Stop(syscall.SIGKILL)
		a.OK("DEL")
		h.Equal("links after DEL", a.Links(), []string{})
		before.Restored()
	})
}
