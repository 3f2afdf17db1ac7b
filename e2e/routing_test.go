package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

const (
	far4 = "198.51.100.1"
	far6 = "2001:db8::1"
)

// routedLAN makes network n: a macvlan whose gateway is a router, with a
// client behind it that is two hops from the allocation and reachable no other way.
func routedLAN(h *rig.Host, n int) (client *rig.Namespace) {
	router := h.Peer(fmt.Sprint("router", n), fmt.Sprint("lan", n), fmt.Sprintf("10.%d.0.1/24", n), fmt.Sprintf("fd00:%d::1/64", n))
	client = h.Namespace(fmt.Sprint("client", n))
	quickIPv6(h, router, client)
	router.Sh(`ip link add back type veth peer name eth0 netns client%[1]d; ip link set back up
		ip address add 10.%[1]d.9.1/24 dev back; ip address add fd09:%[1]d::1/64 dev back
		echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding`, n)
	client.Sh(`ip link set lo up; ip link set eth0 up; ip address add 10.%[1]d.9.2/24 dev eth0; ip address add fd09:%[1]d::2/64 dev eth0
		ip route add default via 10.%[1]d.9.1; ip route add default via fd09:%[1]d::1`, n)
	return client
}

func TestEveryAddressAnswersAPeerTwoHopsAway(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		var clients []*rig.Namespace
		for n := 1; n <= 4; n++ {
			clients = append(clients, routedLAN(h, n))
			h.Network(fmt.Sprint("n", n), macvlan(fmt.Sprint("lan", n), dual(n)))
		}
		h.Network("n4", macvlan("lan4", strings.Replace(dual(4), `"routes"`, `"unused"`, 1)))
		a := h.Allocation("alloc", config(`"networks": ["n1", "n2", {"name": "n3", "defaultRoute": false}, "n4"]`))
		quickIPv6(h, a.Namespace)
		a.Sh("echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter")
		a.Add()
		a.Serve(80)
		for i, client := range clients {
			h.Equal("IPv4 peer", client.Reach(fmt.Sprintf("10.%d.0.2:80", i+1)), fmt.Sprintf("10.%d.9.2", i+1))
			h.Equal("IPv6 peer", client.Reach(fmt.Sprintf("[fd00:%d::2]:80", i+1)), fmt.Sprintf("fd09:%d::2", i+1))
		}
		h.Equal("IPv4 defaults", a.Sh("ip route show default | xargs"), "default via 10.1.0.1 dev eth0 metric 100 default via 10.2.0.1 dev eth1 metric 101")
		h.Equal("IPv6 defaults", a.Sh("ip -6 route show default | sed 's/ pref.*//' | xargs"),
			"default via fd00:1::1 dev eth0 metric 100 default via fd00:2::1 dev eth1 metric 101")
		a.OK("CHECK")
		a.OK("DEL")
		empty(h, a.Namespace)
	})
}

func TestWhoOwnsTheDefaultRoute(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Peer("lan", "lan0")
		h.Network("both", macvlan("lan0", dual(1)))
		h.Network("also", macvlan("lan0", dual(2)))
		h.Network("four", macvlan("lan0", pool(3)))
		h.Network("gateway", macvlan("lan0", plain(4)))
		for i, test := range []struct{ name, keys, selection, want string }{
			{"the first that brings one, by family", `"networks": ["gateway", "four", "both", "also"]`, "", "eth1 eth2"},
			{"the one that asks", `"networks": ["both", {"name": "also", "defaultRoute": true}]`, "", "eth1 eth1"},
			{"one that asks with only a gateway", `"networks": ["both", {"name": "gateway", "defaultRoute": true}]`, "", "eth1 eth0"},
			{"never one that refuses", `"networks": [{"name": "both", "defaultRoute": false}, "four"]`, "", "eth1 "},
			{"not even alone", `"networks": [{"name": "both", "defaultRoute": false}]`, "", " "},
			{"the operator's, over a job's primary", `"networks": ["both"], "selectable": ["also"]`, `[{"name": "also", "primary": true}]`, "eth1 eth1"},
			{"a job's, if it may", `"networks": ["both"], "selectable": [{"name": "also", "allow": ["defaultRoute"]}]`,
				`[{"name": "also", "defaultRoute": true}]`, "eth1 eth1"},
		} {
			a := h.Allocation(fmt.Sprint("alloc", i), config("%s", test.keys))
			quickIPv6(h, a.Namespace)
			a.Args = "CNIMUX_NETWORKS=" + test.selection
			a.Add()
			h.Equal(test.name, a.Via(far4)+" "+a.Via(far6), test.want)
			h.Lacks(routing(a.Namespace), "nexthop")
			a.OK("CHECK")
		}
	})
}

func TestDefaultRouteCanBeTakenFromAnEarlierPlugin(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		client := routedLAN(h, 1)
		h.Network("n2", bridge(2, dual(2)))
		conflist(h, macvlan("lan1", dual(1)), `{"type": "cnimux", "networks": [{"name": "n2", "defaultRoute": true}]}`)
		ns := h.Namespace("alloc")
		quickIPv6(h, ns)
		cnitool(h, "add", ns)
		ns.Serve(80)
		h.Equal("default routes", ns.Via(far4)+" "+ns.Via(far6), "eth1 eth1")
		h.Equal("the earlier interface's peer", client.Reach("10.1.0.2:80"), "10.1.9.2")
	})
}

func TestExtraRoutesLeadThroughTheirNetwork(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		routedLAN(h, 2).Serve(80)
		bridges(h, 1)
		h.Network("n2", macvlan("lan2", dual(2)))
		a := h.Allocation("alloc", config(`"networks": ["n1", {"name": "n2", "defaultRoute": false, "routes": ["10.2.9.0/24", "fd09:2::/64"]}]`))
		quickIPv6(h, a.Namespace)
		h.Contains(a.OK("ADD").Stdout, `"routes":[{"dst":"0.0.0.0/0"},{"dst":"10.2.9.0/24","gw":"10.2.0.1"},{"dst":"fd09:2::/64","gw":"fd00:2::1"}]`)
		h.Equal("IPv4 source", a.Reach("10.2.9.2:80"), "10.2.0.2")
		h.Equal("IPv6 source", a.Reach("[fd09:2::2]:80"), "fd00:2::2")
	})
}

func TestOneNetworkIsLeftAsItsPluginsMadeIt(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		a.Add()
		h.Equal("default route", a.Sh("ip route show default"), "default via 10.1.0.1 dev eth0")
		h.Lacks(routing(a.Namespace), "lookup 1", "table 1")
	})
}

func TestAChildsOwnTableIsLeftAlone(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		client := routedLAN(h, 2)
		bridges(h, 1)
		h.Network("n2", macvlan("lan2", pool(2)), `{"type": "sbr"}`)
		h.Network("n3", bridge(3, `"ipam": {"type": "host-local", "subnet": "10.3.0.0/24", "routes": [{"dst": "0.0.0.0/0", "table": 50}]}`))
		a := h.Allocation("alloc", config(`"networks": ["n1", "n2", "n3"]`))
		a.Add()
		a.Serve(80)
		h.Contains(routing(a.Namespace), "from 10.2.0.2 lookup 100\n", "default via 10.2.0.1 dev eth1 table 100", "default via 10.3.0.1 dev eth2 table 50")
		h.Lacks(a.Sh("ip route; ip rule"), "eth1", "lookup 1001", "default via 10.3.0.1")
		h.Equal("peer", client.Reach("10.2.0.2:80"), "10.2.9.2")
	})
}

// slow is a real plugin that waits before its ADD.
func slow(plugin string, seconds float64) string {
	kind := strings.Split(plugin, `"`)[3]
	return strings.Replace(plugin, `"type": "`+kind+`"`,
		fmt.Sprintf(`"type": "fault", "wrap": %q, "on": {"ADD": "sleep %g; exec %s/%[1]s"}`, kind, seconds, rig.BinDir), 1)
}

func TestParallelGivesTheSameOutcomeWhoeverFinishesFirst(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Peer("lan", "lan0")
		var want string
		for i, delays := range [][3]float64{{}, {0, 0.3, 0.6}, {0.6, 0.3, 0}, {0.3, 0, 0.6}} {
			for n, delay := range delays {
				// All three reach the same prefixes, and two share a subnet.
				h.Network(fmt.Sprint("n", n), slow(macvlan("lan0", fmt.Sprintf(`"mac": "02:00:00:00:00:0%d", "ipam": {"type": "static",
					"addresses": [{"address": "10.%[2]d.0.1%[1]d/24", "gateway": "10.%[2]d.0.1"}, {"address": "fd00:%[2]d::1%[1]d/64", "gateway": "fd00:%[2]d::1"}],
					"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}, {"dst": "10.99.0.0/16"}, {"dst": "fd99::/64"}]}`, n, min(n, 1))), delay))
			}
			a := h.Allocation("alloc", rig.Config(`"parallel": %v, "networks": ["n0", "n1", "n2"]`, i > 0))
			quickIPv6(h, a.Namespace)
			got := a.OK("ADD").Stdout + routing(a.Namespace)
			if i == 0 {
				want = got
			}
			h.Equal(fmt.Sprint("the outcome with delays ", delays), got, want)
			h.Equal("the shared prefixes", a.Via("10.99.0.1")+" "+a.Via("fd99::1")+" "+a.Via("10.1.0.99"), "eth0 eth0 eth1")
			a.Stop()
		}
	})
}

func TestParallelChildrenReallyOverlap(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		// Each waits for the other, so one at a time would never end.
		for own, other := range map[string]string{"a": "b", "b": "a"} {
			meet := fmt.Sprintf(`cd %s; touch %s-$CNI_COMMAND; until [ -e %s-$CNI_COMMAND ]; do sleep 0.02; done; echo {}`, rig.Scratch, own, other)
			h.Network(own, fault(h, "ADD", meet, "DEL", meet))
		}
		a := h.Allocation("alloc", rig.Config(`"parallel": true, "networks": ["a", "b"]`))
		a.Add()
		a.Stop()
	})
}

func TestChildrenThatClashOnADefaultRouteStillAttach(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		for n := 1; n <= 3; n++ {
			// Unlike the reference plugins, `ip route add` fails on a clash.
			h.Network(fmt.Sprint("n", n), fault(h, "ADD", fmt.Sprintf(`nsenter --net=$CNI_NETNS sh -ec '
				ip link add $CNI_IFNAME type bridge; ip link set $CNI_IFNAME up; ip address add 10.%[1]d.0.2/24 dev $CNI_IFNAME
				ip route add default via 10.%[1]d.0.1' || exit 1
				echo '{"ips": [{"address": "10.%[1]d.0.2/24", "gateway": "10.%[1]d.0.1"}], "routes": [{"dst": "0.0.0.0/0"}]}'`, n)))
		}
		a := h.Allocation("alloc", config(`"networks": ["n1", "n2", "n3"]`))
		a.Add()
		h.Equal("default routes", a.Sh("ip route show default | cut -d' ' -f5,7 | xargs"), "eth0 100 eth1 101 eth2 102")
		a.OK("DEL")
		empty(h, a.Namespace)
	})
}
