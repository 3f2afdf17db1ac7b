package nft

import (
	"bytes"
	"errors"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// Namespace is the file descriptor of a network namespace.
type Namespace uintptr

// Host is the caller's own namespace.
const Host Namespace = 0

// with reads on one connection.
func (ns Namespace) with(work func(*nftables.Conn) error) error {
	c, err := nftables.New(nftables.AsLasting(), nftables.WithNetNSFd(int(ns)))
	if err != nil {
		return err
	}
	defer c.CloseLasting() //nolint:errcheck // nothing was written
	return work(c)
}

func (t *Table) header() *nftables.Table {
	switch {
	case t.Bridge:
		return &nftables.Table{Family: nftables.TableFamilyBridge, Name: t.Name}
	case t.Netdev:
		return &nftables.Table{Family: nftables.TableFamilyNetdev, Name: t.Name}
	}
	return &nftables.Table{Family: nftables.TableFamilyINet, Name: t.Name}
}

// Read returns the kernel's table of that name and family, or nil.
func (ns Namespace) Read(t Table) (held *Table, err error) {
	err = ns.with(func(c *nftables.Conn) error {
		table, err := c.ListTableOfFamily(t.Name, t.header().Family)
		if err != nil {
			return err
		}
		held = &Table{Name: t.Name, Bridge: t.Bridge, Netdev: t.Netdev, flagged: table.Flags != 0}
		return errors.Join(held.readSets(c), held.readChains(c))
	})
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	return held, err
}

func (t *Table) readSets(c *nftables.Conn) error {
	sets, err := c.GetSets(t.header())
	for _, s := range sets {
		set := Set{Name: s.Name, Key: s.KeyType, Value: s.DataType, Intervals: s.Interval, Timeout: s.Timeout, Size: s.Size}
		if s.Timeout == 0 {
			elements, unread := c.GetSetElements(s)
			if s.Interval {
				elements = bounds(elements)
			}
			for _, element := range elements {
				set.Elements = append(set.Elements, element.Key)
			}
			err = errors.Join(err, unread)
		}
		t.Sets = append(t.Sets, set)
	}
	return err
}

// bounds puts the elements of a set of intervals in order. One that is out of turn loses its key, and so equals no other.
func bounds(elements []nftables.SetElement) []nftables.SetElement {
	slices.SortFunc(elements, func(a, b nftables.SetElement) int { return bytes.Compare(a.Key, b.Key) })
	for i, element := range elements {
		if element.IntervalEnd != (i%2 == 1) {
			elements[i].Key = nil
		}
	}
	return elements
}

func (t *Table) readChains(c *nftables.Conn) error {
	chains, err := c.ListChainsOfTableFamily(t.header().Family)
	for _, h := range slices.DeleteFunc(chains, func(h *nftables.Chain) bool { return h.Table.Name != t.Name }) {
		chain := Chain{Name: h.Name, Type: h.Type}
		if h.Hooknum != nil {
			chain.Hook, chain.Priority, chain.drops = *h.Hooknum, *h.Priority, *h.Policy == nftables.ChainPolicyDrop
		}
		rules, unread := c.GetRules(h.Table, h)
		for _, rule := range rules {
			chain.Rules = append(chain.Rules, rule.Exprs)
		}
		t.Chains, err = append(t.Chains, chain), errors.Join(err, unread)
	}
	return err
}

// Compare returns how the kernel differs from a table. With an error, it differs in everything.
func (ns Namespace) Compare(t Table) (Drift, error) {
	held, err := ns.Read(t)
	if err != nil {
		return t.driftOf(nil), err
	}
	d := t.driftOf(held)
	d.absent = held == nil
	return d, nil
}

// Apply makes the kernel have exactly this table, and reports whether it had to write.
func (ns Namespace) Apply(t Table) (changed bool, err error) {
	d, _ := ns.Compare(t) // what cannot be read is replaced
	if d.None() {
		return false, nil
	}
	if err = ns.commit(t.begin().mend(d)); err != nil && d.whole && d.old != nil {
		d.old = nil // someone has put things in it that a Table cannot tell of
		err = ns.commit(t.begin().mend(d))
	}
	return true, err
}

// Remove deletes the table of that name and family, if it is there.
func (ns Namespace) Remove(t Table) error {
	absent := ns.with(func(c *nftables.Conn) error {
		_, err := c.ListTableOfFamily(t.Name, t.header().Family)
		return err
	})
	if absent != nil {
		return nil // there is none, or no nftables to have made one with
	}
	return ns.commit(t.begin().queue(unix.NFT_MSG_DELTABLE))
}
