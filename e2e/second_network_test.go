package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

type siteStep struct {
	name string
	body func(*site)
}

func onSite(t *testing.T, steps []siteStep) {
	inBothModes(t, func(h *rig.Host, config configure) {
		s := newSite(h, config)
		for _, step := range steps {
			h.Step(step.name, func() { step.body(s) })
		}
	})
}

func TestASecondNetworkBreaksNoRoute(t *testing.T) {
	onSite(t, []siteStep{
		{"a later route is used", laterRoute},
		{"a blackhole holds", blackhole},
		{"strictRoutes", strictRoutes},
		{"multicast is on the link", multicast},
		{"ips keeps a static gateway", staticGateway},
		{"a gateway that is not reported", unreportedGateway},
		{"sbr with source hints is left alone", sourceHints},
		{"each address has its own gateway", ownGateways},
		{"two interfaces share a LAN", sharedLAN},
		{"a link that was down is not whole", linkFlap},
		{"an advertised route keeps its rank", advertisedRoute},
	})
}

func laterRoute(s *site) {
	s.onLAN("lan", 20, nil)
	a := s.allocation(`"networks": ["nomad-bridge", "lan"]`)
	a.Add()
	for _, f := range families {
		a.Sh("ip route add %s via %s7", f.hiddenSubnet, f.lan)
		s.Equal("the source that far saw", a.Reach(at(f.hidden, 80)), f.lan+"20")
		s.Equal("the peer that the server saw", s.far.Sh("probe dial '%s' '%s'", at(f.lan+"20", 80), at(f.hidden, 0)), f.hidden)
	}
	s.answers(20)
}

// inChain is a chained plugin that runs a script in the namespace.
func inChain(h *rig.Host, script string) string {
	return fault(h, "ADD", fmt.Sprintf(`nsenter --net=$CNI_NETNS sh -ec %s && echo {}`, rig.Quote(script)))
}

func blackhole(s *site) {
	s.Network("guarded", bridge(1, dual(1)), inChain(s.Host, "ip route add blackhole 198.51.100.0/24; ip route add blackhole 2001:db8::/64"))
	s.onLAN("lan", 21, everywhere)
	a := s.allocation(`"networks": ["guarded"], "selectable": [{"name": "lan", "allow": ["routes"]}]`)
	a.Args = `CNIMUX_NETWORKS=[{"name": "lan", "routes": ["198.51.100.0/24", "2001:db8::/64"]}]`
	a.Add()
	for i, f := range families {
		s.refused(a, f.far, f.lan+"21", "invalid argument")
		s.refused(a, f.far, a.Addresses("eth0")[i], "invalid argument")
		s.Equal("the neighbour", s.neighbour.Reach(at(f.lan+"21", 80)), f.lan+"9")
	}
}

func strictRoutes(s *site) {
	s.onLAN("public", 22, func(f family) string { return f.farHalf })
	a := s.allocation(`"networks": ["nomad-bridge", {"name": "public", "strictRoutes": true}]`)
	a.Add()
	s.answers(22)
	for _, f := range families {
		s.refused(a, f.hidden, f.lan+"22", "unreachable")
		s.Equal("the way of unbound traffic", a.Via(f.hidden), "eth0")
	}
}

func multicast(s *site) {
	s.onLAN("lan", 23, nil)
	a := s.allocation(`"networks": ["nomad-bridge", {"name": "lan", "routes": ["224.0.0.0/4", "ff00::/8"]}]`)
	s.Contains(a.OK("ADD").Stdout, `{"dst":"224.0.0.0/4","scope":253}`)
	s.neighbour.Sh(`nft 'table inet groups { chain in { type filter hook prerouting priority 0; udp dport 5353 counter; }; }'`)
	for i, group := range []string{"224.0.0.1", "ff05::1"} {
		s.neighbour.Sh("ip address add ff05::1/128 dev eth0 autojoin 2>/dev/null || true")
		s.Lacks(a.Sh("ip route get %s", group), "via")
		a.Start("probe", "ask", at(group, 5353))
		s.await("the datagram", s.neighbour, "nft list table inet groups | grep 'packets %d '", i+1)
	}
	a.OK("CHECK")
}

func staticGateway(s *site) {
	s.onLAN("lan", 99, everywhere)
	const selectable = `"selectable": [{"name": "lan", "allow": ["ips", "defaultRoute"]}]`
	for host, networks := range map[int]string{24: `"networks": ["nomad-bridge"], `, 25: ""} {
		a := s.allocation("%s", networks+selectable)
		a.Args = fmt.Sprintf(`CNIMUX_NETWORKS=[{"name": "lan", "ips": ["192.168.50.%d/24", "fd50::%[1]d/64"], "defaultRoute": true}]`, host)
		if networks == "" {
			a.Args = strings.Replace(a.Args, `, "defaultRoute": true`, "", 1)
		}
		s.Contains(a.OK("ADD").Stdout, `"gateway":"192.168.50.1"`, `"gateway":"fd50::1"`)
		for _, f := range families {
			s.Equal("the source that far saw", a.Reach(at(f.far, 80)), fmt.Sprint(f.lan, host))
		}
		a.OK("CHECK")
	}
	a := s.allocation(`"networks": ["nomad-bridge"], %s`, selectable)
	a.Args = `CNIMUX_NETWORKS=[{"name": "lan", "ips": ["192.168.70.24/24", "fd50::98/64"]}]`
	a.Fails("ADD", `network "lan" on eth1`, "loses the network's gateway 192.168.50.1")
}

func unreportedGateway(s *site) {
	for host, keys := range map[int]string{26: `"defaultRoute": true`, 27: `"routes": ["198.51.100.0/24", "2001:db8::/64"]`} {
		s.Network("quiet", fault(s.Host, "ADD", fmt.Sprintf(`ip link add link lan0 name $CNI_IFNAME netns $CNI_CONTAINERID type macvlan
			nsenter --net=$CNI_NETNS sh -ec 'dev="dev $CNI_IFNAME"; ip link set $dev up
				ip address add 192.168.50.%d/32 $dev; ip address add fd50::%[1]d/128 $dev
				for gateway in 192.168.50.1 fd50::1; do ip route add $gateway $dev; ip route append default via $gateway $dev; done' || exit 1
			echo '{"ips": [{"address": "192.168.50.%[1]d/32"}, {"address": "fd50::%[1]d/128"}]}'`, host)))
		a := s.allocation(`"networks": ["nomad-bridge", {"name": "quiet", %s}]`, keys)
		a.Add()
		for _, f := range families {
			s.Equal("the source that far saw", a.Reach(at(f.far, 80)), fmt.Sprint(f.lan, host))
		}
	}
}

func sourceHints(s *site) {
	s.onLAN("lan", 28, everywhere, `{"type": "sbr", "addSourceHints": true}`)
	a := s.allocation(`"networks": ["lan", "nomad-bridge"]`)
	a.Add()
	s.Lacks(a.Sh("ip route show default; ip -6 route show default"), "eth0")
	s.answers(28)
	s.Contains(s.Sh("cnimuxctl inspect %s", a.ID), "whole")
}

func ownGateways(s *site) {
	s.Network("lan", macvlan("lan0", strings.Replace(static(29, everywhere), `}], "routes"`,
		`}, {"address": "192.168.70.29/24", "gateway": "192.168.70.7"}, {"address": "fd70::29/64", "gateway": "fd70::7"}], "routes"`, 1)))
	s.allocation(`"networks": ["nomad-bridge", "lan"]`).Add()
	s.answers(29)
	for _, f := range families {
		s.Equal("the peer that the server saw", s.far.Sh("probe dial '%s' '%s'", at(f.other+"29", 80), at(f.far, 0)), f.far)
	}
}

func sharedLAN(s *site) {
	s.onLAN("one", 30, everywhere)
	s.onLAN("two", 31, everywhere)
	a := s.allocation(`"networks": ["one", "two"]`)
	a.Sh("echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter") // it would hide an answer from the wrong interface
	a.Add()
	for i, link := range []string{"eth0", "eth1"} {
		s.answers(30 + i)
		mac := strings.Fields(a.Sh("ip -br link show %s", link))[2]
		for _, f := range families {
			address := fmt.Sprint(f.lan, 30+i)
			s.Equal("the neighbour", s.neighbour.Reach(at(address, 80)), f.lan+"9")
			s.Contains(s.neighbour.Sh("ip neighbour show %s", address), mac)
		}
	}
}

func linkFlap(s *site) {
	s.onLAN("lan", 32, nil)
	a := s.allocation(`"networks": ["nomad-bridge", "lan"]`)
	a.Add()
	state := func() string { return s.Sh("cnimuxctl list | grep '^%s '; cnimuxctl inspect %[1]s", a.ID) }
	s.Contains(state(), "whole")
	a.Sh("ip link set eth1 down")
	s.Contains(state(), "half-made", `network "lan" on eth1: the interface is down`)
	a.Sh("ip link set eth1 up")
	s.Contains(state(), "half-made", `network "lan" on eth1: the route`, "table 1001 is missing")
	a.OK("CHECK") // Nomad would kill the task
}

func advertisedRoute(s *site) {
	s.first.Start("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--leasefile-ro", "--interface=eth0",
		"--enable-ra", "--dhcp-range=fd50::,ra-only")
	const advertised = "ip -6 route show default dev $CNI_IFNAME | grep 'proto ra'"
	// The router's word comes after ADD, or while the network's plugins still run.
	for i, wait := range []string{"true", "until " + advertised + " >/dev/null; do sleep 0.05; done"} {
		s.Network("lan", macvlan("lan0", fmt.Sprintf(`"ipam": {"type": "static", "addresses": [{"address": "192.168.50.%d/24"}]}`, 33+i)),
			inChain(s.Host, wait))
		a := s.allocation(`"networks": ["lan"], "selectable": ["nomad-bridge"]`)
		a.Args = "CNIMUX_NETWORKS=nomad-bridge"
		a.Add()
		s.await("an advertisement", a.Namespace, "CNI_IFNAME=eth0; %s; ip -6 address show dev eth0 scope global -tentative | grep inet6", advertised)
		slaac := a.Addresses("eth0")[1]
		s.Equal("the source that far saw", a.Reach(at(far6, 80)), slaac)
		s.Equal("the peer that the server saw", s.far.Reach(at(slaac, 80)), far6)
		s.Contains(s.Sh("cnimuxctl inspect %s", a.ID), slaac+"/64", "whole", "IPv6 default route")
	}
}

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
