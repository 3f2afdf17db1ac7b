package e2e

import (
	"fmt"
	"strings"
	"testing"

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
	s.Network("guarded", bridge(1, dual(1)),
		inChain(s.Host, "ip route add blackhole 198.51.100.0/24; ip route add blackhole 2001:db8::/64"))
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
				for gateway in 192.168.50.1 fd50::1; do
					ip route add $gateway $dev; ip route append default via $gateway $dev
				done' || exit 1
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
		s.await("an advertisement", a.Namespace,
			"CNI_IFNAME=eth0; %s; ip -6 address show dev eth0 scope global -tentative | grep inet6", advertised)
		slaac := a.Addresses("eth0")[1]
		s.Equal("the source that far saw", a.Reach(at(far6, 80)), slaac)
		s.Equal("the peer that the server saw", s.far.Reach(at(slaac, 80)), far6)
		s.Contains(s.Sh("cnimuxctl inspect %s", a.ID), slaac+"/64", "whole", "IPv6 default route")
	}
}
