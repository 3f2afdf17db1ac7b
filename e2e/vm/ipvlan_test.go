//go:build vm

package vm

import (
	"syscall"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestTwoIPVLANsThenPortmap(t *testing.T) {
	runInGuest(t, func(h *rig.Host) {
		h.CopyExamples(rig.ConfDir, "ipvlan.conflist")
		h.CopyExamples(rig.ChildDir, "cnimux.d/ipvlan-front.conflist", "cnimux.d/ipvlan-back.conflist")
		h.Peer("front", "front0", "10.1.30.9/24").Serve(80)
		h.Peer("back", "back0", "10.1.40.9/24").Serve(80)
		client := h.Peer("client", "uplink0", "192.0.2.9/24")
		// An ipvlan link cannot talk to its master. To forward a port, the host
		// needs a link of its own beside it, which is also the gateway for replies.
		h.Sh(`ip link add link front0 name gateway0 up type ipvlan
			ip address add 10.1.30.1/24 dev gateway0
			ip address add 192.0.2.1/24 dev uplink0
			echo 1 >/proc/sys/net/ipv4/ip_forward`)
		before := h.Snapshot()

		web := h.Namespace("web")
		cnitool := func(verb string) {
			h.Sh(`CAP_ARGS='{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}' \
				NETCONFPATH=%s CNI_PATH=%s cnitool %s ipvlan %s`, rig.ConfDir, rig.BinDir, verb, web.Path)
		}
		cnitool("add")
		h.Equal("ipvlan links", web.Sh("ip -br link show type ipvlan | cut -d@ -f1 | sort"), "eth0\neth1")
		h.Equal("source on the front network", web.Reach("10.1.30.9:80"), "10.1.30.100")
		h.Equal("source on the back network", web.Reach("10.1.40.9:80"), "10.1.40.100")

		server := web.Serve(80)
		h.Equal("client of the mapped port", client.Reach("192.0.2.1:8080"), "192.0.2.9")
		h.Contains(h.Sh("iptables-save -t nat"), "--to-destination 10.1.30.100:80")
		server.Stop(syscall.SIGKILL)

		cnitool("check")
		cnitool("del")
		h.Equal("links after DEL", web.Links(), []string{})
		before.Restored()
	})
}
