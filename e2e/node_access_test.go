package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

// These tests are of what passes between an allocation and its node: checks, ports, UDP and resolvers.

func TestASecondNetworkBreaksNoService(t *testing.T) {
	onSite(t, []siteStep{
		{"the node stays reachable", nodeThroughBridge},
		{"hostAccess", hostAccess},
		{"ports go to the bridge", portsToBridge},
		{"ports fall back", portsFallBack},
		{"udpReplies", udpReplies},
		{"dns", sideDNS},
	})
}

func (s *site) serveOnNode() {
	server := s.Start("probe", "serve", ":8600")
	s.await("the node's server", s.far, "grep listening %s", server.Log)
}

func nodeThroughBridge(s *site) {
	s.serveOnNode()
	s.onLAN("lan", 40, everywhere)
	a := s.allocation(`"networks": ["lan", "nomad-bridge"]`)
	a.Add()
	for i, f := range families {
		s.Equal("the source that the node saw", a.Reach(at(f.node(), 8600)), a.Addresses("eth1")[i])
	}
	s.answers(40)
}

func hostAccess(s *site) {
	s.serveOnNode()
	for host, others := range map[int]string{41: "", 42: `, "nomad-bridge"`} {
		s.onLAN("lan", host, everywhere)
		a := s.allocation(`"networks": [{"name": "lan", "hostAccess": true}%s]`, others)
		s.Lacks(a.OK("ADD").Stdout, "cmx")
		for _, f := range families {
			address := fmt.Sprint(f.lan, host)
			s.Equal("the peer that the server saw", s.Sh("probe dial '%s'", at(address, 80)), f.node())
			s.Equal("the source that the node saw", a.Reach(at(f.node(), 8600)), address)
		}
		s.answers(host)
		s.Contains(s.Sh("cnimuxctl inspect %s", a.ID), "whole")
		a.OK("CHECK")
		a.OK("DEL")
		empty(s.Host, a.Namespace)
		s.Lacks(s.Sh("ip link; ip route show table all"), "cmx")
	}
}

// mapsTo checks that the node's port 8080 leads to a link, from the LAN and from afar.
func (s *site) mapsTo(a *rig.Allocation, link string) {
	s.Helper()
	s.Contains(s.Sh("iptables-save -t nat"), "--to-destination "+a.Addresses(link)[0]+":80")
	for _, f := range families {
		s.Equal("the client from the LAN", s.neighbour.Reach(at(f.node(), 8080)), f.lan+"9")
		s.Equal("the client from afar", s.far.Reach(at(f.node(), 8080)), f.far)
	}
}

func portsToBridge(s *site) {
	s.onLAN("lan", 43, everywhere, portmap)
	a := s.allocation(`"networks": ["lan", "nomad-bridge"], %s`, ports)
	a.Add()
	s.mapsTo(a, "eth1")
	a.OK("DEL")

	a = s.allocation(`"networks": [{"name": "lan", "ports": true}, "nomad-bridge"], %s`, ports)
	a.Add()
	s.Contains(s.Sh("iptables-save -t nat"), "--to-destination 192.168.50.43:80")
	s.Lacks(s.Sh("iptables-save -t nat"), "--to-destination 172.26.")
}

func portsFallBack(s *site) {
	s.onLAN("lan", 44, nil)
	s.Network("flaky", bridge(1, dual(1)), portmap, fault(s.Host, "ADD", refusal(11, "no luck")))
	a := s.allocation(`"networks": ["lan", {"name": "flaky", "optional": true}, "nomad-bridge"], %s`, ports)
	s.Contains(a.OK("ADD").Log, "no luck")
	s.mapsTo(a, "eth2")
}

func udpReplies(s *site) {
	s.onLAN("lan", 45, nil)
	s.onLAN("also", 46, nil)
	a := s.allocation(`"udpReplies": true, "networks": ["nomad-bridge", "lan", "also"], %s`, strings.Replace(ports, "tcp", "udp", 1))
	a.Add()
	server := a.Start("probe", "answer", ":80")
	s.await("the server", a.Namespace, "grep listening %s", server.Log)
	for _, f := range families {
		s.Equal("the mapped port from the LAN", s.neighbour.Sh("probe ask '%s'", at(f.node(), 8080)), f.lan+"9")
		for _, host := range []string{"45", "46", "45"} { // one peer, from one port, turns from address to address
			s.Equal("an address from afar", s.far.Sh("probe ask '%s' '%s'", at(f.lan+host, 80), at(f.far, 5000)), f.far)
		}
	}
	s.Contains(a.Sh("nft list ruleset inet"), "size 65536", "timeout 2m")
	s.Contains(s.Sh("cnimuxctl inspect %s", a.ID), "whole")
	a.Sh("nft flush $(nft list tables | grep cnimux)")
	s.Contains(s.Sh("cnimuxctl inspect %s", a.ID), "half-made", "the nftables table inet cnimux-")
	a.OK("DEL")
	s.Lacks(a.Sh("nft list tables"), "cnimux")
}

func sideDNS(s *site) {
	s.Network("side", macvlan("lan0", static(47, nil), `"dns": {"nameservers": ["192.168.50.53"]}`))
	for keys, want := range map[string][]string{"": {"192.168.50.53"}, `, "dns": false`: nil} {
		a := s.allocation(`"networks": ["nomad-bridge", {"name": "side"%s}]`, keys)
		s.Equal("the nameservers with "+keys, a.Add().DNS.Nameservers, want)
		s.Equal("inspect names it", strings.Contains(s.Sh("cnimuxctl inspect %s", a.ID), "DNS"), want != nil)
		a.OK("DEL")
	}
}

func TestAnOptionalNetworkThatCannotBeRoutedIsSkipped(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Peer("lan", "lan0")
		bridges(h, 1)
		h.Network("six", macvlan("lan0", `"ipam": {"type": "host-local", "subnet": "fd00:2::/64"}`))
		a := h.Allocation("alloc", config(`"networks": ["n1", {"name": "six", "hostAccess": true, "optional": true}]`))
		quickIPv6(h, a.Namespace)
		before := h.Snapshot()
		reply := a.OK("ADD")
		h.Contains(reply.Log, "skipping an optional network", "the node to have one of that family")
		h.Lacks(reply.Stdout, "fd00:2:")
		h.Equal("links", a.Links(), "[eth0]")
		h.Contains(h.Sh("cnimuxctl list"), "whole")
		a.OK("DEL")

		a.Config = strings.Replace(a.Config, `, "optional": true`, "", 1)
		a.Fails("ADD", `network "six" on eth1`, `"hostAccess" needs`)
		before.Restored()
	})
}

func TestPortsPassOnFromAnOptionalNetworkThatCannotBeRouted(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Peer("lan", "lan0")
		h.Network("six", macvlan("lan0", `"ipam": {"type": "host-local", "subnet": "fd00:2::/64"}`), portmap)
		a := h.Allocation("alloc", config(`%s,
			"networks": ["nomad-bridge", {"name": "six", "hostAccess": true, "ports": true, "optional": true}]`, ports))
		quickIPv6(h, a.Namespace)
		h.Contains(a.OK("ADD").Log, "the node to have one of that family", "another network maps the ports")
		h.Contains(h.Sh("iptables-save -t nat"), "--to-destination 172.26.64.2:80")
		h.Lacks(h.Sh("ip6tables-save -t nat"), "fd00:2:")
	})
}

func TestPlanAndValidateSpeakOfRouting(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("lan", macvlan("lan0", pool(1)))
		h.Network("side", bridge(2, strings.Replace(pool(2), "0.0.0.0/0", "198.51.100.0/24", 1), `"dns": {"nameservers": ["10.2.0.53"]}`))
		conflist(h, `{"type": "cnimux", "capabilities": {"portMappings": true}, "networks": ["lan", "nomad-bridge", "side"]}`)
		h.Contains(h.Sh("cnimuxctl validate"), `add "hostAccess": true`, `add "strictRoutes": true`, `add "dns": false`)
		h.Contains(h.Sh("cnimuxctl plan multi | tr -s ' '"), "macvlan advertised, default route\n", "portmap ports\n", "bridge DNS\n")
	})
}

func TestHostAccessLeavesNothingOnTheNode(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Peer("lan", "lan0")
		h.Sh("ip address add 10.1.0.200/24 dev lan0")
		h.Network("lan", macvlan("lan0", pool(1)))
		before := h.Snapshot()
		for i, harm := range [][]string{{"record"}, {"namespace"}, {"record", "namespace"}} {
			a := h.Allocation(fmt.Sprint("alloc", i), rig.Config(`"networks": [{"name": "lan", "hostAccess": true}]`))
			a.Add()
			h.Contains(h.Sh("ip route"), "dev cmx")
			if slices.Contains(harm, "record") {
				h.Sh("rm %s", recordOf(a))
			}
			if slices.Contains(harm, "namespace") {
				a.Remove()
			}
			a.OK("DEL")
			h.Lacks(h.Sh("ip link; ip route"), "cmx")
			before.Restored()
		}

		// Wherever the kill falls, DEL finds the pair by its name.
		for i := range 12 {
			a := h.Allocation(fmt.Sprint("killed", i), rig.Config(`"networks": [{"name": "lan", "hostAccess": true}]`))
			add := a.Command("ADD")
			h.Must(add.Start())
			time.Sleep(time.Duration(i*i) * time.Millisecond / 2)
			_ = add.Process.Kill()
			_ = add.Wait()
			a.OK("DEL")
			h.Lacks(h.Sh("ip link; ip route"), "cmx")
			a.Remove()
		}
	})
}

func TestRoutingWorksWithIPv6Disabled(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		client := routedLAN(h, 2)
		h.Network("n2", macvlan("lan2", pool(2)))
		a := h.Allocation("alloc", config(`"udpReplies": true,
			"networks": ["nomad-bridge", {"name": "n2", "defaultRoute": false, "hostAccess": true}]`))
		const disable = "echo 1 | tee /proc/sys/net/ipv6/conf/all/disable_ipv6 /proc/sys/net/ipv6/conf/default/disable_ipv6"
		h.Sh(disable + "; ip address add 10.2.0.200/24 dev lan2")
		a.Sh(disable)
		a.Add()
		a.Serve(80)
		h.Equal("the peer from afar", client.Reach("10.2.0.2:80"), "10.2.9.2")
		h.Equal("the node", h.Sh("probe dial 10.2.0.2:80"), "10.2.0.200")
		h.Contains(h.Sh("cnimuxctl list"), "whole")
		a.OK("DEL")
		empty(h, a.Namespace)
	})
}
