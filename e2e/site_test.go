package e2e

import (
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

// site is a node on a LAN, on which a packet that takes a wrong turn is lost:
// the node forwards nothing that no plugin admits, and routers and allocations
// filter strictly by reverse path.
//
//	node (lan0) ──┐          ┌── first ───┐
//	              ├─ switch ─┤            ├── far
//	neighbour ────┘          └── second ──┘
//
// The LAN's own subnet is routed by first. Second routes another on the same
// wire, and alone leads to far's hidden address.
type site struct {
	*rig.Host
	config                        configure
	neighbour, first, second, far *rig.Namespace
	allocations                   int
}

// family is the site's addresses in IPv4 or IPv6.
type family struct {
	lan, other   string // how addresses begin in the two subnets
	bits, all    string
	far, hidden  string
	hiddenSubnet string
	farHalf      string
}

var families = []family{
	{"192.168.50.", "192.168.70.", "/24", "0.0.0.0/0", far4, "10.200.0.5", "10.200.0.0/24", "198.51.100.0/25"},
	{"fd50::", "fd70::", "/64", "::/0", far6, "fd20::5", "fd20::/64", "2001:db8::/65"},
}

func (f family) node() string { return f.lan + "10" }

func at(address string, port int) string { return net.JoinHostPort(address, fmt.Sprint(port)) }

// strictPaths does for IPv6, which has no rp_filter, what that does for IPv4.
const strictPaths = `echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
ip6tables -t raw -A PREROUTING ! -p ipv6-icmp -m rpfilter --invert -j DROP`

func newSite(h *rig.Host, config configure) *site {
	s := &site{Host: h, config: config, far: h.Namespace("far")}
	wire := h.Namespace("switch")
	s.neighbour, s.first, s.second = h.Namespace("neighbour"), h.Namespace("first"), h.Namespace("second")
	quickIPv6(h, s.far, s.neighbour, s.first, s.second)
	wire.Sh(`echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6; ip link add wire up type bridge mcast_snooping 0
		for end in neighbour first second; do ip link add to-$end up master wire type veth peer name eth0 netns $end; done`)
	h.Sh(`ip link add lan0 up type veth peer name node netns switch; ip -n switch link set node up master wire
		ip address add 192.168.50.10/24 dev lan0; ip address add fd50::10/64 dev lan0
		ip route add default via 192.168.50.1; ip route add default via fd50::1
		iptables -P FORWARD DROP; ip6tables -P FORWARD DROP; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter`)
	s.neighbour.Sh("ip link set eth0 up; ip address add 192.168.50.9/24 dev eth0; ip address add fd50::9/64 dev eth0")
	const router = `ip link set eth0 up; ip link add back up type veth peer name %s netns far
		echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding
		for a in %s; do ip address add $a dev eth0; done; for a in %s; do ip address add $a dev back; done; ` + strictPaths
	s.first.Sh(router, "to-first", "192.168.50.1/24 fd50::1/64", "198.51.100.254/24 2001:db8::fe/64")
	s.second.Sh(router, "to-second", "192.168.50.7/24 fd50::7/64 192.168.70.7/24 fd70::7/64", "10.200.0.254/24 fd20::fe/64")
	s.far.Sh("ip link set lo up; ip link set to-first up; ip link set to-second up")
	for i, f := range families {
		first, second := []string{"198.51.100.254", "2001:db8::fe"}[i], []string{"10.200.0.254", "fd20::fe"}[i]
		s.far.Sh(`ip="ip -%d"; $ip address add %s dev to-first; $ip address add %s dev to-second
			$ip route add default via %s; $ip route add %s0%s via %s
			$ip rule add from %s lookup 7; $ip route add default via %[7]s table 7`,
			4+2*i, f.far+f.bits, f.hidden+f.bits, first, f.other, f.bits, second, f.hidden)
		s.second.Sh("ip route add %s via %s", f.far, f.hidden)
	}
	s.far.Sh(strictPaths)
	s.far.Serve(80)
	return s
}

// static is the IPAM of a network with the given host number on the LAN, and routes to what the function names.
func static(host int, routes func(family) string) string {
	var addresses, to []string
	for _, f := range families {
		addresses = append(addresses, fmt.Sprintf(`{"address": "%s%d%s", "gateway": "%[1]s1"}`, f.lan, host, f.bits))
		if routes != nil {
			to = append(to, fmt.Sprintf(`{"dst": %q}`, routes(f)))
		}
	}
	return fmt.Sprintf(`"ipam": {"type": "static", "addresses": [%s], "routes": [%s]}`,
		strings.Join(addresses, ", "), strings.Join(to, ", "))
}

func everywhere(f family) string { return f.all }

// onLAN writes a macvlan network. Every step takes a host number of its own, as neighbours remember MACs.
func (s *site) onLAN(name string, host int, routes func(family) string, chain ...string) {
	s.Network(name, append([]string{macvlan("lan0", static(host, routes))}, chain...)...)
}

// allocation returns one that is not yet added, with a TCP server on port 80. It ends with the step.
func (s *site) allocation(keys string, args ...any) *rig.Allocation {
	s.allocations++
	config := s.config(`"bridge": {"subnetIPv6": "fd26::/64"}, %s`, fmt.Sprintf(keys, args...))
	a := s.Allocation(fmt.Sprint("alloc", s.allocations), config)
	quickIPv6(s.Host, a.Namespace)
	a.Sh(strictPaths)
	a.Serve(80)
	s.Cleanup(func() {
		if reply := a.Call("DEL"); reply.Err != nil {
			s.Errorf("DEL: %v", reply.Err)
		}
	})
	return a
}

// answers checks that far gets an answer from the given host number, in both families.
func (s *site) answers(host int) {
	s.Helper()
	for _, f := range families {
		s.Equal("the peer that the server saw", s.far.Reach(at(fmt.Sprint(f.lan, host), 80)), f.far)
	}
}

// refused checks that a connection fails at once, in the kernel's words, for want of a route.
func (s *site) refused(a *rig.Allocation, to, from, words string) {
	s.Helper()
	out, _ := a.Try("probe dial %s %s", rig.Quote(at(to, 80)), rig.Quote(at(from, 0)))
	s.Contains(out, words)
}

func (s *site) await(what string, ns *rig.Namespace, script string, args ...any) {
	s.Helper()
	s.Eventually(what, time.Minute, func() error {
		out, err := ns.Try(script, args...)
		if err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	})
}
