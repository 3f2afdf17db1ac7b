package rules

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"github.com/cnimux/cnimux/internal/cluster/endpoints"
)

// Set is one allocation's rules, with their peers as addresses. It never changes.
type Set struct {
	ingress, egress *side
	audit           bool
	exempt          []string
	own             []endpoints.Address
	policies        []string

	host, nodes addresses
	held        addresses             // by allocations
	holders     []*endpoints.Endpoint // of each of those
	cluster     *netipx.IPSet         // all of those, and every address that an allocation may have; the rest is the world
}

// addresses are in order, each once.
type addresses []netip.Addr

func (a addresses) has(address netip.Addr) bool {
	_, found := slices.BinarySearchFunc(a, address, netip.Addr.Compare)
	return found
}

// of returns those of one family.
func (a addresses) of(ip family) addresses {
	first6, _ := slices.BinarySearchFunc(a, netip.IPv6Unspecified(), netip.Addr.Compare)
	if ip.is6 {
		return a[first6:]
	}
	return a[:first6]
}

func inOrder(all []netip.Addr) addresses {
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.Compact(all)
}

// holder returns the allocation that has an address, or nil.
func (s *Set) holder(address netip.Addr) *endpoints.Endpoint {
	if i, found := slices.BinarySearchFunc(s.held, address, netip.Addr.Compare); found {
		return s.holders[i]
	}
	return nil
}

// match is a rule, with the addresses of its peers.
type match struct {
	Rule
	policy string

	members addresses     // the allocations that it names
	spans   *netipx.IPSet // the parts of the world that it names
}

func (m *match) anyPeer(that func(Peer) bool) bool { return slices.ContainsFunc(m.Peers, that) }

func (m *match) names(entity Entity) bool {
	return m.anyPeer(func(p Peer) bool { return p.Entity == entity })
}

func (m *match) is(entity Entity) bool { return m.anyPeer(func(p Peer) bool { return p.is(entity) }) }

func (m *match) namesAllocations() bool { return m.anyPeer(Peer.namesAllocations) }

func (m *match) hasSpans() bool {
	return m.is(WorldIPv4) || m.is(WorldIPv6) || m.anyPeer(func(p Peer) bool { return p.CIDR.IsValid() })
}

// catchesUnknown reports whether the rule matches an allocation that is not known yet, which may be one that it denies.
func (m *match) catchesUnknown() bool { return m.Deny && m.namesAllocations() }

var (
	linkLocal = netip.MustParsePrefix("fe80::/10")
	families  = map[Entity]netip.Prefix{WorldIPv4: netip.MustParsePrefix("0.0.0.0/0"), WorldIPv6: netip.MustParsePrefix("::/0")}
)

// Compile fails only past MaxRules or MaxPeers. It then returns a Set too, which admits nothing but by policy.allowHost.
func Compile(in Input) (*Set, error) {
	s := &Set{ingress: in.side(Ingress), egress: in.side(Egress), audit: in.Audit, exempt: in.Exempt, own: in.Self.Addresses}
	for _, policy := range in.Policies {
		if policy.Selects(in.Self.Labels) {
			s.policies = append(s.policies, policy.Name)
		}
	}
	slices.Sort(s.policies)
	s.locate(in)
	err := s.resolve(in.Self)
	if err != nil {
		const why = "the limit on rules and peers"
		s.ingress, s.egress = &side{direction: Ingress, byDefault: why}, &side{direction: Egress, byDefault: why}
		if in.AllowHost {
			s.ingress.always = []*match{allowance("policy.allowHost", nil, Peer{Entity: Host})}
		}
	}
	return s, err
}

// Policies returns the names of those that select the allocation.
func (s *Set) Policies() []string { return s.policies }

// locate says who has each address. A node comes before an allocation, and this node before another.
func (s *Set) locate(in Input) {
	var cluster netipx.IPSetBuilder
	cluster.AddPrefix(linkLocal) // every neighbour has such an address, and it tells nothing of who that is
	for _, everyNeighbour := range []string{"255.255.255.255", "224.0.0.1", "ff02::1"} {
		cluster.Add(netip.MustParseAddr(everyNeighbour))
	}
	for _, r := range in.Ranges {
		cluster.AddRange(r)
	}
	foreseen, _ := cluster.IPSet() // it leaves out a range that is not valid
	take := func(address netip.Addr) bool {
		free := address.IsValid() && !linkLocal.Contains(address) && !s.host.has(address) && !s.nodes.has(address)
		if free && !foreseen.Contains(address) {
			cluster.Add(address)
		}
		return free
	}
	takeAll := func(all []netip.Addr) (taken []netip.Addr) {
		for _, address := range all {
			if address = plain(address); take(address) {
				taken = append(taken, address)
			}
		}
		return inOrder(taken)
	}
	s.host = takeAll(in.Host)
	s.nodes = takeAll(in.Nodes)
	s.held, s.holders = make(addresses, 0, in.View.Len()), make([]*endpoints.Endpoint, 0, in.View.Len())
	for address, holder := range in.View.Holders(in.Self.NodeID) {
		if take(address) {
			s.held, s.holders = append(s.held, address), append(s.holders, holder)
		}
	}
	s.cluster, _ = cluster.IPSet()
}

func plain(address netip.Addr) netip.Addr { return address.Unmap().WithZone("") }

func (s *Set) matches() []*match { return append(s.ingress.matches(), s.egress.matches()...) }

func (s *Set) resolve(self *endpoints.Endpoint) error {
	size, peers := 0, 0
	for _, m := range s.matches() {
		size += m.size()
	}
	if size > MaxRules {
		return fmt.Errorf("policy: %w", tooManyRules(size))
	}
	if slices.ContainsFunc(s.matches(), (*match).catchesUnknown) {
		peers = len(s.holders)
	}
	for _, m := range s.matches() {
		if m.namesAllocations() {
			m.members = s.membersOf(m, self)
			peers += len(m.members)
		}
		if m.hasSpans() {
			m.spans = s.spansOf(m)
			peers += len(m.spans.Ranges())
		}
		if peers > MaxPeers {
			return fmt.Errorf("policy: the rules of one allocation match over %d addresses, counting each once for each rule; "+
				"join rules that have the same peers, or use the entity cluster", MaxPeers)
		}
	}
	return nil
}

func (s *Set) membersOf(m *match, self *endpoints.Endpoint) addresses {
	members := addresses{}
	for i, e := range s.holders {
		if m.anyPeer(func(p Peer) bool { return p.matches(self, e) }) {
			members = append(members, s.held[i])
		}
	}
	return members
}

func (s *Set) spansOf(m *match) *netipx.IPSet {
	var spans netipx.IPSetBuilder
	for entity, family := range families {
		if m.is(entity) {
			spans.AddPrefix(family)
		}
	}
	for _, peer := range m.Peers {
		if peer.CIDR.IsValid() {
			var part netipx.IPSetBuilder
			part.AddPrefix(peer.CIDR)
			for _, exception := range peer.Except {
				part.RemovePrefix(exception)
			}
			rest, _ := part.IPSet()
			spans.AddSet(rest)
		}
	}
	spans.RemoveSet(s.cluster)
	set, _ := spans.IPSet()
	return set
}
