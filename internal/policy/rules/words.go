package rules

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cnimux/cnimux/pkg/text"
)

// Words returns the rules, one a line, in the order in which they decide.
func (s *Set) Words() (lines []string) {
	drop, deny := "drop", "deny"
	if s.audit {
		drop, deny = "audit", "audit"
	}
	for _, side := range []*side{s.ingress, s.egress} {
		say := func(verb string, matches []*match) {
			for _, m := range matches {
				lines = append(lines, fmt.Sprintf("%s: %s %s (%s%s)", side.direction, verb, m.words(), m.origin(), m.count()))
			}
		}
		say("allow", side.always)
		say(deny, side.deny)
		say("allow", side.allow)
		switch {
		case side.closed():
			lines = append(lines, fmt.Sprintf("%s: %s the rest (%s)", side.direction, drop, side.closing()))
		case len(side.deny) > 0:
			lines = append(lines, fmt.Sprintf("%s: allow the rest (no policy closes it)", side.direction))
		default:
			lines = append(lines, fmt.Sprintf("%s: allow all (no policy closes it)", side.direction))
		}
		if len(side.job) == 1 && len(side.job[0].Peers) == 0 {
			say("of that, keep", side.job)
		} else {
			say("of that, keep only", side.job)
		}
	}
	return lines
}

func (s *side) closing() string {
	switch len(s.closedBy) {
	case 0:
		return s.byDefault + " closes its " + string(s.direction)
	case 1:
		return "policy " + s.closedBy[0] + " closes its " + string(s.direction)
	}
	return "policies " + list(s.closedBy) + " close its " + string(s.direction)
}

func (m *match) origin() string {
	if m.policy == "" {
		return m.Name
	}
	return "policy " + m.policy + ", " + m.Name
}

func (m *match) count() string {
	switch {
	case m.members == nil:
		return ""
	case len(m.members) == 1:
		return "; 1 address"
	}
	return fmt.Sprintf("; %d addresses", len(m.members))
}

func (d Direction) preposition() string {
	if d == Egress {
		return "to "
	}
	return "from "
}

func (r Rule) words() string {
	if len(r.Peers) == 0 {
		return "nothing"
	}
	words := r.Direction.preposition() + strings.Join(each(r.Peers), " or ")
	if len(r.Ports) > 0 {
		words += " on " + list(each(r.Ports))
	}
	return words
}

func each[T fmt.Stringer](items []T) (words []string) {
	for _, item := range items {
		words = append(words, item.String())
	}
	return words
}

func list(words []string) string { return strings.Join(words, ", ") }

var entityWords = map[Entity]string{
	All: "anyone", Cluster: "the cluster", Host: "its node", RemoteNode: "other nodes",
	World: "the world", WorldIPv4: "the IPv4 world", WorldIPv6: "the IPv6 world",
}

func (p Peer) String() string {
	switch {
	case p.workload != nil:
		return p.workload.String()
	case len(p.Selector) > 0:
		return p.Selector.String()
	case len(p.Except) > 0:
		return p.CIDR.String() + " except " + list(each(p.Except))
	case p.CIDR.IsValid():
		return p.CIDR.String()
	case entityWords[p.Entity] != "":
		return entityWords[p.Entity]
	}
	return string(p.Entity) + " (no one, without Cilium)"
}

func (w workload) String() string {
	var words []string
	for _, name := range [][2]string{{"namespace", w.namespace}, {"job", w.job}, {"group", w.group}} {
		if name[1] != "" {
			words = append(words, name[0]+"="+name[1])
		}
	}
	if len(words) == 0 {
		return "its namespace"
	}
	return strings.Join(words, " ")
}

func (s Selector) String() string {
	written := slices.DeleteFunc(slices.Clone(s), func(r Requirement) bool { return r.Implied })
	if len(written) == 0 {
		return "any allocation"
	}
	return strings.Join(each(written), " ")
}

func (r Requirement) String() string {
	key, not := strings.TrimPrefix(r.Source+":"+r.Key, AnySource+":"), ""
	if r.Key == PodNamespace {
		key = "namespace"
	}
	if r.Not {
		not = "!"
	}
	if len(r.Values) == 0 {
		return not + key
	}
	return key + not + "=" + strings.Join(r.Values, "|")
}

func (p Protocol) String() string {
	if name, known := map[Protocol]string{ICMP: "icmp", TCP: "tcp", UDP: "udp", ICMPv6: "icmpv6", SCTP: "sctp"}[p]; known {
		return name
	}
	return "protocol " + strconv.Itoa(int(p))
}

func (p Ports) String() string {
	numbers := strconv.Itoa(int(p.First))
	if p.Last != p.First {
		numbers += "-" + strconv.Itoa(int(p.Last))
	}
	switch {
	case p == AllPorts(p.Protocol):
		return "all " + p.Protocol.String()
	case p.Protocol.isICMP():
		return p.Protocol.String() + " type " + numbers
	}
	return numbers + "/" + p.Protocol.String()
}

func (s *Set) packetWords(p Packet) string {
	who := entityWords[World]
	switch holder := s.holder(p.Peer); {
	case s.isUnknown(p):
		who = "an unknown allocation"
	case s.host.has(p.Peer):
		who = entityWords[Host]
	case s.nodes.has(p.Peer):
		who = "another node"
	case holder != nil:
		who = text.Line(workload{namespace: holder.Namespace, job: holder.Family()}.String(), 200)
	}
	return fmt.Sprintf("%s %s%s (%s)", Ports{p.Protocol, p.Port, p.Port}, p.Direction.preposition(), p.Peer, who)
}

func (s *Set) ifUnknown(p Packet) string {
	switch {
	case !s.isUnknown(p):
		return ""
	case p.Relayed:
		return "; a node has masqueraded it, so its sender cannot be told"
	}
	return "; no endpoint has that address yet"
}
