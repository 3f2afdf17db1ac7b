package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cnimux/cnimux/internal/cluster/endpoints"
)

// Outcome is what is known of a way from one party to another.
type Outcome string

// The outcomes.
const (
	Reaches Outcome = "reaches" // cnimux made the whole way, and probes show that any tunnel on it works
	Clear   Outcome = "clear"   // nothing of cnimux's is in the way, which is over a network that it does not probe
	Unknown Outcome = "unknown"
	Blocked Outcome = "blocked"
)

// Passes reports whether nothing stands in the way, and nothing that cnimux answers for is in doubt.
func (o Outcome) Passes() bool { return o == Reaches || o == Clear }

func (o Outcome) badness() int { return slices.Index([]Outcome{Reaches, Clear, Unknown, Blocked}, o) }

// Answer is whether each allocation of one party reaches each of another. Its JSON is promised to users.
type Answer struct {
	Outcome Outcome  `json:"outcome"` // the worst of any pair
	Summary string   `json:"summary"`
	Pairs   int      `json:"pairs"`
	Passing int      `json:"passing"`
	Paths   []Path   `json:"paths"` // of a few pairs that have the answer's outcome, each for other reasons
	Notes   []string `json:"notes,omitempty"`
}

// Path is the best way between one pair.
type Path struct {
	From    string     `json:"from"`
	To      string     `json:"to"`
	Network string     `json:"network,omitempty"`
	Address netip.Addr `json:"address,omitzero"`
	Outcome Outcome    `json:"outcome"`
	Reasons []string   `json:"reasons"` // unless it passes, only the first thing in the way
}

// finding is what one thing on a path does to a packet.
type finding struct {
	outcome Outcome
	reason  string
}

func found(outcome Outcome, format string, args ...any) finding {
	return finding{outcome, fmt.Sprintf(format, args...)}
}

// worst returns the first that has the worst outcome.
func worst(findings []finding) finding {
	if len(findings) == 0 {
		return finding{outcome: Reaches}
	}
	return slices.MaxFunc(findings, func(a, b finding) int { return a.outcome.badness() - b.outcome.badness() })
}

// with returns the path with the outcome of its findings, the network's before the rules'.
func (p Path) with(findings ...finding) Path {
	if p.Outcome = worst(findings).outcome; !p.Outcome.Passes() {
		findings = []finding{worst(findings)}
	}
	for _, f := range findings {
		p.Reasons = append(p.Reasons, f.reason)
	}
	return p
}

// party is one end of a path: an allocation, a node, or an address that is neither's.
type party struct {
	alloc        *endpoints.Endpoint
	nodeID, node string
	address      netip.Addr // if the operator named it by one
}

func partyOf(e *endpoints.Endpoint, address netip.Addr) party {
	return party{alloc: e, nodeID: e.NodeID, node: e.Node, address: address}
}

// name is short, for the reasons.
func (p party) name() string {
	if p.alloc != nil {
		return p.alloc.Job
	}
	return cmp.Or(p.node, p.address.String())
}

func (p party) String() string {
	if e := p.alloc; e != nil {
		return fmt.Sprintf("%s (%.8s on %s)", e.Instance(), e.Alloc, e.Node)
	}
	return p.name()
}

// at returns who has an address, as seen from a node.
func (c *Cluster) at(nodeID string, address netip.Addr) party {
	if holder := c.View.Holder(nodeID, address); holder != nil {
		return partyOf(holder, address)
	} else if claims := c.View.Claims(address); len(claims) > 0 {
		return partyOf(claims[0].Endpoint, address)
	}
	node, _ := c.NodeAt(address, nodeID)
	return party{nodeID: node.ID, node: node.Name, address: address}
}

// maxParty bounds the work, as each allocation's rules are compiled against the whole directory.
const maxParty = 250

// parties returns those that a word names, as seen from a node.
func (c *Cluster) parties(word, nodeID string) (all []party, note string, err error) {
	if address := addressIn(word); address.IsValid() {
		return []party{c.at(nodeID, address)}, "", nil
	}
	named, err := c.Find(word)
	// What was on a dead node stays in the directory beside its replacement, until the node is retired.
	up := slices.DeleteFunc(slices.Clone(named), func(e *endpoints.Endpoint) bool { return e.NodeDown })
	if len(up) > 0 && len(up) < len(named) {
		named, note = up, fmt.Sprintf("this leaves out what %s has on nodes that are down", word)
	}
	if len(named) > maxParty {
		return nil, "", fmt.Errorf("%s has %d allocations, and the limit is %d; name a group, or one allocation",
			word, len(named), maxParty)
	}
	for _, e := range named {
		all = append(all, partyOf(e, netip.Addr{}))
	}
	return all, note, err
}

// Explain says whether one party reaches another, which may have a port. An error is about the words themselves.
func (c *Cluster) Explain(from, to string) (Answer, error) {
	target, port, err := c.splitPort(to)
	if err != nil {
		return Answer{}, err
	}
	if claims := c.View.Claims(addressIn(from)); len(claims) > 1 && claims[0].Address.HostLocal {
		one, other := claims[0].Endpoint, claims[1].Endpoint
		return Answer{}, fmt.Errorf("%d allocations have %s, each on its own node; give an id, such as %.8s on %s or %.8s on %s",
			len(claims), from, one.Alloc, one.Node, other.Alloc, other.Node)
	}
	receivers, theirs, err := c.parties(target, "")
	if err != nil {
		return Answer{}, err
	}
	senders, ours, err := c.parties(from, receivers[0].nodeID)
	if err != nil {
		return Answer{}, err
	}
	answer := Answer{Outcome: Reaches, Notes: slices.Compact(slices.DeleteFunc([]string{ours, theirs}, isEmpty))}
	for _, sender := range senders {
		for _, receiver := range receivers {
			if receiver.address.IsValid() {
				receiver = c.at(sender.nodeID, receiver.address)
			}
			answer.add(c.path(sender, receiver, port))
		}
	}
	if unready := slices.IndexFunc(receivers, func(p party) bool { return p.alloc != nil && !p.alloc.Ready }); unready >= 0 {
		answer.Notes = append(answer.Notes, fmt.Sprintf("%s is not ready, so it may not be listening", receivers[unready]))
	}
	answer.Notes = append(answer.Notes, few(c.Unchecked())...)
	said := answer.Paths[0].Reasons
	answer.Notes = slices.DeleteFunc(answer.Notes, func(note string) bool { return slices.Contains(said, note) })
	answer.summarize(from, to)
	return answer, nil
}

func isEmpty(s string) bool { return s == "" }

func (a *Answer) add(p Path) {
	const shown = 3
	if a.Pairs++; p.Outcome.Passes() {
		a.Passing++
	}
	if p.Outcome.badness() > a.Outcome.badness() {
		a.Outcome, a.Paths = p.Outcome, nil
	}
	known := slices.ContainsFunc(a.Paths, func(other Path) bool { return slices.Equal(other.Reasons, p.Reasons) })
	if p.Outcome == a.Outcome && !known && len(a.Paths) < shown {
		a.Paths = append(a.Paths, p)
	}
}

func (a *Answer) summarize(from, to string) {
	a.Summary = strings.NewReplacer("FROM", from, "TO", to).Replace(map[Outcome]string{
		Reaches: "FROM reaches TO",
		Clear:   "nothing of cnimux's keeps FROM from TO",
		Unknown: "cnimux cannot tell whether FROM reaches TO",
		Blocked: "FROM does not reach TO",
	}[a.Outcome])
	switch {
	case a.Pairs == 1:
	case a.Outcome.Passes():
		a.Summary += fmt.Sprintf(", for each of %d pairs of allocations", a.Pairs)
	case a.Passing > 0:
		a.Summary += fmt.Sprintf(" in %d of %d pairs of allocations", a.Pairs-a.Passing, a.Pairs)
	}
}
