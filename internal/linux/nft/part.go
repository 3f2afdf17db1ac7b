package nft

import (
	"bytes"
	"errors"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// This file is for a table that several callers share, each with chains of its own, and whose elements Edit keeps.

// Has reports whether the kernel's table has a part's chains. It reads no other chain, and no set:
// the kernel keeps those that rules name.
func (ns Namespace) Has(part Table) (bool, error) {
	return ns.has(part, func(rule Rule, held *nftables.Rule) bool { return rule.equal(held.Exprs) })
}

// HasOutline is Has that only counts each chain's rules. An operator who saves the rules with nft
// and loads them again gets the same ones, but not in the same bytes.
func (ns Namespace) HasOutline(part Table) (bool, error) {
	return ns.has(part, func(Rule, *nftables.Rule) bool { return true })
}

func (ns Namespace) has(part Table, same func(Rule, *nftables.Rule) bool) (has bool, err error) {
	err = ns.with(func(c *nftables.Conn) error {
		table, err := c.ListTableOfFamily(part.Name, part.header().Family)
		if err != nil || table.Flags != 0 {
			return err
		}
		for _, chain := range part.Chains {
			held, err := c.GetRules(table, &nftables.Chain{Name: chain.Name})
			if err != nil || !slices.EqualFunc(chain.Rules, held, same) {
				return err
			}
		}
		has = true
		return nil
	})
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return has, err
}

// Merge writes a part's chains, and makes its sets if they are missing. The rest of the table stays.
func (ns Namespace) Merge(part Table) error {
	return ns.commit(part.begin().queue(unix.NFT_MSG_NEWTABLE).mend(Drift{Sets: part.Sets, Chains: part.Chains}))
}

// RemoveChains deletes those of a table's chains that are there. No rule may jump to them.
func (ns Namespace) RemoveChains(t Table) error {
	return ns.with(func(c *nftables.Conn) error {
		held, _ := c.ListChainsOfTableFamily(t.header().Family) // with no nftables, there are none
		tx := t.begin()
		for _, chain := range held {
			if chain.Table.Name == t.Name && slices.ContainsFunc(t.Chains, func(c Chain) bool { return c.Name == chain.Name }) {
				tx.queue(unix.NFT_MSG_DELRULE, named(unix.NFTA_RULE_CHAIN, chain.Name))
				tx.queue(unix.NFT_MSG_DELCHAIN, named(unix.NFTA_CHAIN_NAME, chain.Name))
			}
		}
		return ns.commit(tx)
	})
}

// IPTablesLacks looks at the filter table without running iptables, which works only if that keeps its rules in
// nftables. It reports whether there is a chain FORWARD, and yet one of the chains has no rule that names the given word.
func IPTablesLacks(ipv6 bool, wordByChain map[string]string) bool {
	family := protocolFamily(ipv6)
	c, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return false
	}
	defer closeLater(c)
	forward := request(unix.NFT_MSG_GETCHAIN, family, 0,
		named(unix.NFTA_CHAIN_TABLE, "filter"), named(unix.NFTA_CHAIN_NAME, "FORWARD"))
	if _, err = c.Execute(forward); err != nil {
		return false
	}
	for chain, word := range wordByChain {
		rules, _ := c.Execute(request(unix.NFT_MSG_GETRULE, family, netlink.Dump,
			named(unix.NFTA_RULE_TABLE, "filter"), named(unix.NFTA_RULE_CHAIN, chain)))
		if !slices.ContainsFunc(rules, func(rule netlink.Message) bool { return bytes.Contains(rule.Data, []byte(word+"\x00")) }) {
			return true
		}
	}
	return false
}
