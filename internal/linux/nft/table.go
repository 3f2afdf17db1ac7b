// Package nft is the only way to nftables. A Table is a value that says what the
// kernel is to have. Apply compares it with what is there, and makes up the
// difference in one transaction, so it can be repeated at any time.
package nft

import (
	"bytes"
	"reflect"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Table is a table of the inet family, unless it says another.
type Table struct {
	Name   string
	Bridge bool
	Netdev bool
	Sets   []Set
	Chains []Chain // each before any that jumps to it
	// Seamless keeps the hooks, and the sets that rules fill, when other chains or sets come or go. While the kernel
	// swaps a whole table for another, a packet can pass the new one before it has rules, and the old one after.
	Seamless bool
	flagged  bool // the kernel's is dormant, or has some other flag
}

// Set is a set, or with a Value a map. One with a Timeout is filled by rules, and Apply keeps what it holds.
type Set struct {
	Name       string
	Key, Value Type
	Elements   [][]byte
	Intervals  bool // the elements are in order: the first key of an interval, the first key past it, and so on
	Timeout    time.Duration
	Size       uint32
	// Roomy has a set of many elements made with room for more, as the kernel takes three times as long to fill one that it
	// must grow. When that runs out the whole table is written again, so it is for one that is Seamless.
	Roomy bool
	stale [][]byte // in a Drift, the elements to delete; Elements are then those to add
}

// Chain is a base chain that accepts what its rules do not drop. Without a Type, it is one that rules jump to.
type Chain struct {
	Name     string
	Type     nftables.ChainType
	Hook     nftables.ChainHook
	Priority nftables.ChainPriority
	Device   string // in the netdev family. It cannot be read back, so let the chain's name tell it
	Rules    []Rule
	drops    bool // the kernel's has the policy drop
}

// The types of chain, their hooks, and the priorities that nft has names for.
const (
	Filter = nftables.ChainTypeFilter
	NAT    = nftables.ChainTypeNAT
	Route  = nftables.ChainTypeRoute

	Prerouting  = unix.NF_INET_PRE_ROUTING
	Input       = unix.NF_INET_LOCAL_IN
	Output      = unix.NF_INET_LOCAL_OUT
	Postrouting = unix.NF_INET_POST_ROUTING
	Forward     = unix.NF_INET_FORWARD
	Egress      = unix.NF_NETDEV_EGRESS

	Raw       = -300
	Mangle    = -150
	Security  = 50
	SourceNAT = 100
)

// Contains reports whether there is a table, and some rule of a chain has a part.
func (t *Table) Contains(chain string, part Rule) bool {
	return t != nil && slices.ContainsFunc(t.Chains, func(c Chain) bool {
		return c.Name == chain && slices.ContainsFunc(c.Rules, func(r Rule) bool { return r.contains(part) })
	})
}

// Drift is what must be written again for the kernel to have a table.
type Drift struct {
	Sets   []Set
	Chains []Chain
	whole  bool   // the table itself must be replaced
	absent bool   // and there is none to delete
	old    *Table // or this is the kernel's, which is to be emptied in place
	// declared says that the kernel has these sets and chains. To declare one again would make it wait, as a deletion does.
	declared bool
}

// None reports whether the kernel has exactly the table.
func (d Drift) None() bool { return !d.whole && d.Sets == nil && d.Chains == nil }

// driftOf compares a table with the kernel's, which is nil if there is none.
func (t Table) driftOf(held *Table) (d Drift) {
	whole := Drift{Sets: t.Sets, Chains: t.countingOn(held), whole: true}
	if t.Seamless && held != nil && !held.flagged {
		whole.old = held
	}
	if held == nil || held.flagged || len(held.Sets) != len(t.Sets) || len(held.Chains) != len(t.Chains) {
		return whole
	}
	for _, set := range t.Sets {
		i := slices.IndexFunc(held.Sets, set.declaredAs)
		if i < 0 || set.outgrows(held.Sets[i]) {
			return whole
		}
		if set, differs := set.driftOf(held.Sets[i]); differs {
			d.Sets = append(d.Sets, set)
		}
	}
	for _, chain := range whole.Chains {
		if i := slices.IndexFunc(held.Chains, chain.declaredAs); i < 0 {
			return whole
		} else if !slices.EqualFunc(chain.Rules, held.Chains[i].Rules, Rule.equal) {
			d.Chains = append(d.Chains, chain)
		}
	}
	d.declared = true
	return d
}

func (s Set) driftOf(held Set) (_ Set, differs bool) {
	if s.Intervals { // a bound means nothing by itself, so all are written again
		return s, !slices.EqualFunc(s.Elements, held.Elements, bytes.Equal)
	}
	s.Elements, s.stale = without(s.Elements, held.Elements), without(held.Elements, s.Elements)
	return s, len(s.Elements)+len(s.stale) > 0
}

// RoomFor returns the Size that a Roomy set is made with, or 0 if the kernel is to grow it.
func RoomFor(elements int) uint32 {
	const many, margin = 256, 4
	if elements < many {
		return 0
	}
	return margin * uint32(elements)
}

func (s Set) room() uint32 {
	if s.Roomy {
		return max(s.Size, RoomFor(len(s.Elements)))
	}
	return s.Size
}

// outgrows reports whether a set must be made anew, or is faster made so than filled.
func (s Set) outgrows(held Set) bool {
	if held.Size > 0 {
		return len(s.Elements) > int(held.Size)
	}
	return len(held.Elements) == 0 && s.room() > 0
}

func (s Set) declaredAs(held Set) bool {
	if s.Elements, held.Elements = nil, nil; s.Roomy {
		held.Roomy, held.Size = true, s.Size
	}
	return reflect.DeepEqual(s, held)
}

func (c Chain) declaredAs(held Chain) bool {
	c.Rules, held.Rules, held.Device = nil, nil, c.Device
	return reflect.DeepEqual(c, held)
}

func without(elements, others [][]byte) [][]byte {
	if len(elements) == 0 || len(others) == 0 {
		return elements
	}
	found := make(map[string]bool, len(others))
	for _, other := range others {
		found[string(other)] = true
	}
	return slices.DeleteFunc(slices.Clone(elements), func(element []byte) bool { return found[string(element)] })
}

func (r Rule) equal(held Rule) bool { return reflect.DeepEqual(r.comparable(), held.comparable()) }

// comparable leaves out the load of a socket's property, which the library cannot read back (the comparison
// after it stays), how a write mends checksums, which follows from the field, and what a counter has counted.
func (r Rule) comparable() (kept Rule) {
	for _, e := range r {
		switch e := e.(type) {
		case *expr.Socket:
		case *expr.Counter:
			kept = append(kept, Count...)
		case *expr.Payload:
			plain := *e
			plain.CsumType, plain.CsumOffset, plain.CsumFlags = 0, 0, 0
			kept = append(kept, &plain)
		default:
			kept = append(kept, e)
		}
	}
	return kept
}
