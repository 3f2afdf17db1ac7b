package rules

import (
	"net/netip"
	"slices"

	"github.com/cnimux/cnimux/internal/cluster/endpoints"
)

// Packet is one in the direction of its flow's first. Replies and related ICMP are not judged.
type Packet struct {
	Direction Direction
	Peer      netip.Addr // the source of ingress, or the destination of egress
	Protocol  Protocol
	Port      uint16 // the destination's, or the type of an ICMP message
	Relayed   bool   // it bears MasqueradedDSCP, as when a node has masqueraded it
}

// Verdict is what becomes of a packet, and why.
type Verdict struct {
	Allowed bool   // it passes
	Audited bool   // only because of policy.audit
	Policy  string // the one that decides, or those that close the direction; "" for a setting or the job's meta
	Rule    string // where in the policy, or which setting or key of the meta; "" if it is that no rule matches
	Reason  string // all of that, as a clause
}

func (v Verdict) String() string {
	switch {
	case v.Audited:
		return "would be dropped, but for policy.audit: " + v.Reason
	case v.Allowed:
		return "allowed: " + v.Reason
	}
	return "dropped: " + v.Reason
}

// Verdict judges a packet as the Table does.
func (s *Set) Verdict(p Packet) Verdict {
	p.Peer = plain(p.Peer)
	p.Relayed = p.Relayed && p.Direction == Ingress
	v := s.judge(p)
	if !v.Allowed && s.audit {
		v.Allowed, v.Audited = true, true
	}
	return v
}

func (s *Set) judge(p Packet) Verdict {
	side := s.ingress
	if p.Direction == Egress {
		side = s.egress
	}
	first := func(matches []*match) *match {
		if i := slices.IndexFunc(matches, func(m *match) bool { return m.hasPort(p) && s.hasPeer(m, p) }); i >= 0 {
			return matches[i]
		}
		return nil
	}
	always, deny, allow, job := first(side.always), first(side.deny), first(side.allow), first(side.job)
	switch {
	case slices.ContainsFunc(discovery[side.direction], p.goesTo):
		return Verdict{Allowed: true, Reason: "neighbour discovery always passes"}
	case slices.ContainsFunc(s.own, func(own endpoints.Address) bool { return own.Addr() == p.Peer }):
		return Verdict{Allowed: true, Reason: "an allocation always reaches itself"}
	case always != nil:
		return always.verdict()
	case deny != nil:
		v := deny.verdict()
		if deny.catchesUnknown() {
			v.Reason += s.ifUnknown(p)
		}
		return v
	case allow == nil && side.closed():
		reason := side.closing() + ", and no rule allows " + s.packetWords(p) + s.ifUnknown(p)
		return Verdict{Policy: list(side.closedBy), Rule: side.byDefault, Reason: reason}
	case job == nil && len(side.job) > 0:
		key := "cnimux." + string(side.direction)
		return Verdict{Rule: key, Reason: "no rule of the job's " + key + " allows " + s.packetWords(p) + s.ifUnknown(p)}
	case allow != nil && job != nil:
		v := allow.verdict()
		v.Reason += ", and " + job.verdict().Reason
		return v
	case allow != nil:
		return allow.verdict()
	case job != nil:
		return job.verdict()
	}
	return Verdict{Allowed: true, Reason: "no policy closes its " + string(side.direction)}
}

func (m *match) hasPort(p Packet) bool {
	return len(m.Ports) == 0 || slices.ContainsFunc(m.Ports, p.goesTo)
}

func (p Packet) goesTo(ports Ports) bool {
	return ports.Protocol == p.Protocol && ports.First <= p.Port && p.Port <= ports.Last
}

// hasPeer has a case for each rule that tableBuilder.peers makes.
func (s *Set) hasPeer(m *match, p Packet) bool {
	return m.names(All) || m.members.has(p.Peer) || m.names(Cluster) && s.cluster.Contains(p.Peer) ||
		m.spans != nil && m.spans.Contains(p.Peer) && (m.Deny || !p.stampedIn6()) ||
		m.is(Host) && s.host.has(p.Peer) && !p.Relayed || m.is(RemoteNode) && s.nodes.has(p.Peer) && !p.Relayed ||
		m.catchesUnknown() && s.isUnknown(p)
}

func (s *Set) isUnknown(p Packet) bool {
	if s.host.has(p.Peer) || s.nodes.has(p.Peer) {
		return p.Relayed
	}
	return s.holder(p.Peer) == nil && (s.cluster.Contains(p.Peer) || p.stampedIn6())
}

// stampedIn6 reports whether a packet is an allocation's, though its source may be the world's.
func (p Packet) stampedIn6() bool { return p.Relayed && p.Peer.Is6() }

func (m *match) verdict() Verdict {
	verb := " allows "
	if m.Deny {
		verb = " denies "
	}
	return Verdict{Allowed: !m.Deny, Policy: m.policy, Rule: m.Name, Reason: m.origin() + verb + m.words()}
}

// Edges returns the packets' ports, in TCP and UDP, at which a verdict can differ from that for the port below.
// So whatever holds for all of them, and for port 1, holds for every port. Each has only Protocol and Port.
func (s *Set) Edges() (edges []Packet) {
	for _, m := range s.matches() {
		for _, ports := range m.Ports {
			for _, port := range []uint16{ports.First, ports.Last + 1} {
				if port != 0 && (ports.Protocol == TCP || ports.Protocol == UDP) {
					edges = append(edges, Packet{Protocol: ports.Protocol, Port: port})
				}
			}
		}
	}
	return edges
}
