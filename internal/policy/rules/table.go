package rules

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/cnimux/cnimux/internal/linux/nft"
)

// TableName is that of the table in each sandbox.
const TableName = "cnimux-policy"

// MasqueradedDSCP marks a packet of an allocation's whose source does not tell which. A node stamps it on one to which
// it has lent its address, and a sandbox on one from an IPv6 address that no network gave it, as one by SLAAC.
const MasqueradedDSCP = 7

// OwnDevices begins the names of an overlay's devices on the host, and of the veths of hostAccess.
// In a sandbox those have no address, and lead only to the node.
const OwnDevices = "cmx"

// Table returns the table for the sandbox. In nft's words, with PEER for saddr or daddr:
//
//	ingress, egress  ct direction reply accept;  lo and Cilium's interface accept
//	                 ct state != established jump source             only egress
//	                 PORTS PEER @set goto …-refused                  each deny
//	                 PORTS PEER @set accept                          each allow; with the job's rules, goto …-job
//	                 goto …-refused                                  if it is closed
//	…-job            PORTS PEER @set accept;  goto …-refused
//	…-refused        what always passes accept;  counter drop        under audit, note the peer and accept
//	source           link-local goto forged;  fib saddr . oif type local return;  goto forged
//
// Every packet of a flow is judged, so a change cuts it. What always passes is rare, and so comes last.
// Ingress is judged before a transparent proxy redirects it, and egress once that has sent it to lo.
// The resolver is on lo too, and what it asks upstream is judged as the task's own.
// No name in the table, and nothing in it but numbers, comes from a job or a policy.
func (s *Set) Table() nft.Table { return tableBuilder{Set: s}.build() }

// Outline is Table with only room for the allocations that it admits, and so admits no more than that does.
func (s *Set) Outline() nft.Table { return tableBuilder{Set: s, outline: true}.build() }

func (b tableBuilder) build() nft.Table {
	b.table, b.made = nft.Table{Name: TableName, Seamless: true}, map[string]nft.Set{}
	b.sourceCheck()
	b.side(b.ingress, nft.Chain{Type: nft.Filter, Hook: nft.Prerouting, Priority: nft.Mangle})
	b.side(b.egress, nft.Chain{Type: nft.Filter, Hook: nft.Postrouting, Priority: nft.SourceNAT + 10})
	return b.table
}

type tableBuilder struct {
	*Set
	outline bool
	table   nft.Table
	made    map[string]nft.Set
}

// family is a version of IP.
type family struct {
	nft.Family
	suffix  string
	is6     bool
	dscp    nft.Field
	stamped []byte
}

var bothFamilies = []family{
	{nft.IPv4, "-v4", false, nft.Network(1, 1).Masked(0xfc), []byte{MasqueradedDSCP << 2}},
	{nft.IPv6, "-v6", true, nft.Network(0, 2).Masked(0x0f, 0xc0), nft.Port(MasqueradedDSCP << 6)},
}

func (f family) peer(direction Direction) nft.Field {
	if direction == Egress {
		return f.Dest
	}
	return f.Source
}

func (b *tableBuilder) chain(name string, rules ...nft.Rule) nft.Rule {
	b.table.Chains = append(b.table.Chains, nft.Chain{Name: name, Rules: rules})
	return nft.Goto(name)
}

func (b *tableBuilder) side(s *side, base nft.Chain) {
	base.Name = string(s.direction)
	var before []nft.Rule
	if s.filters() { // otherwise the chain is there only to keep its count
		before = slices.Concat(b.rules("always", s.always, nft.Accept), []nft.Rule{nft.All(nft.Related, nft.Accept)},
			linkUpkeep(s.direction), b.noting(s.direction))
	}
	refuse := b.chain(refusals(s.direction), append(before, b.refusal()...)...)
	if s.direction == Ingress && !s.filters() {
		return // the other chain keeps flows tracked, so that a later rule can tell who began them
	}
	pass, loopback, device := nft.Accept, nft.InLoopback, nft.InDevice
	if len(s.job) > 0 {
		pass = b.chain(base.Name+"-job", append(b.rules("job", s.job, nft.Accept), refuse)...)
	}
	if s.direction == Egress {
		loopback, device = nft.OutLoopback, nft.OutDevice
	}
	base.Rules = []nft.Rule{nft.All(nft.Reply, nft.Accept), nft.All(loopback, nft.Accept)}
	for _, name := range b.exempt {
		base.Rules = append(base.Rules, nft.All(device(name), nft.Accept))
	}
	if s.direction == Egress {
		base.Rules = append(base.Rules, nft.All(nft.Unestablished, nft.Jump("source")))
	}
	base.Rules = slices.Concat(base.Rules, b.rules("deny", s.deny, refuse), b.rules("allow", s.allow, pass))
	if s.closed() {
		base.Rules = append(base.Rules, refuse)
	} else if len(s.job) > 0 {
		base.Rules = append(base.Rules, pass)
	}
	b.table.Chains = append(b.table.Chains, base)
}

// sourceCheck asks the kernel which addresses are the sandbox's, so it holds for those that come later too.
// The address must be the link's: on another network, that of a node's own bridge is some other allocation's.
func (b *tableBuilder) sourceCheck() {
	forged := b.chain(Forgeries, append(linkUpkeep(Egress), b.refusal()...)...)
	b.chain("source", nft.All(nft.From(linkLocal), forged), nft.All(nft.SourceOfOutDevice, nft.Return),
		nft.All(nft.OutDevicePrefix(OwnDevices), nft.LocalSource, nft.Return), forged)
}

func (b *tableBuilder) refusal() []nft.Rule {
	if b.audit {
		return []nft.Rule{nft.All(nft.Count, nft.Accept)}
	}
	return []nft.Rule{nft.All(nft.Count, nft.Drop)}
}

// discovery is the types of ICMPv6 by which neighbours and routers, and the listeners of multicast, are found.
var discovery = map[Direction][]Ports{
	Ingress: {{ICMPv6, 130, 137}, {ICMPv6, 143, 143}},
	Egress:  {{ICMPv6, 131, 133}, {ICMPv6, 135, 136}, {ICMPv6, 143, 143}},
}

// linkUpkeep lets through what keeps the sandbox on its links, some of it from before it has an address.
func linkUpkeep(direction Direction) (rules []nft.Rule) {
	for _, kind := range portMatches(discovery[direction]) {
		rules = append(rules, nft.All(kind, nft.Accept))
	}
	udp := func(ip nft.Rule, from, to uint16) nft.Rule {
		return nft.All(ip, nft.UDP, nft.SourcePort.Is(nft.Port(from)...), nft.DestPort.Is(nft.Port(to)...), nft.Accept)
	}
	rules = append(rules, nft.All(nft.To(netip.MustParsePrefix("224.0.0.0/4")), nft.Protocol.Is(unix.IPPROTO_IGMP), nft.Accept))
	if direction == Ingress {
		return append(rules, udp(nft.IPv4.Match, 67, 68), udp(nft.IPv6.Match, 547, 546))
	}
	return append(rules, udp(nft.IPv4.Match, 68, 67), udp(nft.To(netip.MustParsePrefix("ff02::1:2/128")), 546, 547))
}

func (b *tableBuilder) rules(kind string, matches []*match, verdict nft.Rule) (rules []nft.Rule) {
	for i, m := range matches {
		peers := b.peers(fmt.Sprintf("%s-%s%d", m.Direction, kind, i+1), m)
		for _, ports := range portMatches(m.Ports) {
			for _, peer := range peers {
				rules = append(rules, nft.All(ports, peer, verdict))
			}
		}
	}
	return rules
}

func portMatches(ranges []Ports) (matches []nft.Rule) {
	if len(ranges) == 0 {
		return []nft.Rule{nil}
	}
	for _, r := range ranges {
		var numbers nft.Rule
		switch {
		case r == AllPorts(r.Protocol):
		case r.Protocol.isICMP():
			numbers = nft.Transport(0, 1).Between([]byte{byte(r.First)}, []byte{byte(r.Last)})
		default:
			numbers = nft.DestPort.Between(nft.Port(r.First), nft.Port(r.Last))
		}
		matches = append(matches, nft.All(nft.Protocol.Is(byte(r.Protocol)), numbers))
	}
	return matches
}

// peers returns the ways in which an address can be a rule's. Which they are follows from the rule alone, so endpoints,
// nodes and ranges change only elements.
func (b *tableBuilder) peers(name string, m *match) (ways []nft.Rule) {
	if m.names(All) {
		return []nft.Rule{nil}
	}
	for _, ip := range bothFamilies {
		peer := ip.peer(m.Direction)
		way := func(parts ...nft.Rule) { ways = append(ways, nft.All(ip.Match, nft.All(parts...))) }
		host := func() nft.Rule { return peer.In(b.addresses("host", ip, b.host)) }
		nodes := func() nft.Rule { return peer.In(b.addresses("nodes", ip, b.nodes)) }
		var itself nft.Rule
		if m.Direction == Ingress {
			itself = ip.dscp.IsNot(ip.stamped...)
		}
		if m.members != nil && b.outline && !m.Deny {
			way(peer.In(b.set(name, ip, func(set *nft.Set) { set.Roomy, set.Size = true, nft.RoomFor(len(m.members.of(ip))) })))
		} else if m.members != nil {
			way(peer.In(b.addresses(name, ip, m.members)))
		}
		cluster := func() nft.Rule { return peer.In(b.intervals("cluster", ip, b.cluster)) }
		if m.spans != nil && ip.is6 && !m.Deny {
			way(peer.In(b.intervals(name+"-spans", ip, m.spans)), itself)
		} else if m.spans != nil {
			way(peer.In(b.intervals(name+"-spans", ip, m.spans)))
		}
		if m.names(Cluster) {
			way(cluster())
		}
		if m.is(Host) {
			way(host(), itself)
		}
		if m.is(RemoteNode) {
			way(nodes(), itself)
		}
		if m.catchesUnknown() {
			unknown, stamped := peer.NotIn(b.addresses("known", ip, b.known())), ip.dscp.Is(ip.stamped...)
			if way(unknown, cluster()); m.Direction == Ingress {
				way(stamped, host())
				way(stamped, nodes())
			}
			if m.Direction == Ingress && ip.is6 {
				way(stamped, unknown)
			}
		}
	}
	return ways
}

func (s *Set) known() addresses { return inOrder(slices.Concat(s.host, s.nodes, s.held)) }

// set adds one to the table, unless it is there.
func (b *tableBuilder) set(name string, ip family, fill func(*nft.Set)) nft.Set {
	set, made := b.made[name+ip.suffix]
	if !made {
		set = nft.Set{Name: name + ip.suffix, Key: ip.Source.Type}
		fill(&set)
		b.table.Sets, b.made[set.Name] = append(b.table.Sets, set), set
	}
	return set
}

func (b *tableBuilder) addresses(name string, ip family, all addresses) nft.Set {
	return b.set(name, ip, func(set *nft.Set) {
		all = all.of(ip)
		set.Roomy, set.Elements = true, make([][]byte, len(all))
		for i, address := range all {
			set.Elements[i] = address.AsSlice()
		}
	})
}

func (b *tableBuilder) intervals(name string, ip family, spans *netipx.IPSet) nft.Set {
	return b.set(name, ip, func(set *nft.Set) { set.Intervals, set.Elements = true, Bounds(ip.Family, spans.Ranges()) })
}

// Bounds returns the ranges of one family as the elements of a set of intervals. They must be in order, and apart.
func Bounds(ip nft.Family, ranges []netipx.IPRange) (elements [][]byte) {
	for _, r := range ranges {
		for _, bound := range []netip.Addr{r.From(), r.To().Next()} { // nothing is next to the last address
			if bound.BitLen() == 8*int(ip.Source.Type.Bytes) {
				elements = append(elements, bound.AsSlice())
			}
		}
	}
	return elements
}
