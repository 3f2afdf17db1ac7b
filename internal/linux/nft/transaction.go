package nft

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// transaction is changes to one table, of which the kernel makes all or none.
type transaction struct {
	family  byte
	table   []byte // its name, which is attribute 1 of every kind of message
	changes []netlink.Message
	err     error
}

func (t *Table) begin() *transaction {
	return &transaction{family: byte(t.header().Family), table: named(unix.NFTA_TABLE_NAME, t.Name)}
}

func (ns Namespace) commit(tx *transaction) error {
	if tx.err != nil || len(tx.changes) == 0 {
		return tx.err
	}
	c, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: int(ns)})
	if err != nil {
		return err
	}
	defer c.Close()
	return commit(c, nil, tx.changes)
}

func (tx *transaction) queue(kind uint16, attributes ...[]byte) *transaction {
	var flags netlink.HeaderFlags
	switch kind {
	case unix.NFT_MSG_NEWTABLE:
		flags, attributes = netlink.Create, append(attributes, number(unix.NFTA_TABLE_FLAGS, 0))
	case unix.NFT_MSG_NEWSET, unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_NEWCHAIN:
		flags = netlink.Create
	case unix.NFT_MSG_NEWRULE:
		flags = netlink.Create | netlink.Append
	}
	tx.changes = append(tx.changes, request(kind, tx.family, flags, append([][]byte{tx.table}, attributes...)...))
	return tx
}

// mend queues what makes up for a drift.
func (tx *transaction) mend(d Drift) *transaction {
	if d.whole {
		tx.clear(d)
	}
	for i, set := range d.Sets {
		if !d.declared {
			tx.declareSet(set, uint32(i+1))
		}
		if set.Intervals && !d.whole {
			tx.queue(unix.NFT_MSG_DELSETELEM, named(unix.NFTA_SET_ELEM_LIST_SET, set.Name))
		}
		tx.elements(unix.NFT_MSG_DELSETELEM, set, set.stale)
		tx.elements(unix.NFT_MSG_NEWSETELEM, set, set.Elements)
	}
	for _, chain := range d.Chains {
		if !d.declared {
			tx.declareChain(chain)
		}
		if !d.whole {
			tx.queue(unix.NFT_MSG_DELRULE, named(unix.NFTA_RULE_CHAIN, chain.Name))
		}
		for _, rule := range chain.Rules {
			tx.rule(chain.Name, rule)
		}
	}
	return tx
}

// clear makes room for a whole table.
func (tx *transaction) clear(d Drift) {
	switch {
	case d.absent: // a deletion makes the kernel wait some milliseconds
		// Another process may have made the table since, and its rules are not to stand twice.
		tx.queue(unix.NFT_MSG_NEWTABLE).queue(unix.NFT_MSG_DELRULE)
	case d.old == nil:
		// The first keeps the second from failing.
		tx.queue(unix.NFT_MSG_NEWTABLE).queue(unix.NFT_MSG_DELTABLE).queue(unix.NFT_MSG_NEWTABLE)
	default:
		tx.queue(unix.NFT_MSG_DELRULE)
		for _, set := range d.old.Sets {
			if set.Timeout == 0 || !slices.ContainsFunc(d.Sets, set.declaredAs) {
				tx.queue(unix.NFT_MSG_DELSET, named(unix.NFTA_SET_NAME, set.Name))
			}
		}
		for _, chain := range d.old.Chains {
			if !slices.ContainsFunc(d.Chains, chain.declaredAs) {
				tx.queue(unix.NFT_MSG_DELCHAIN, named(unix.NFTA_CHAIN_NAME, chain.Name))
			}
		}
		tx.queue(unix.NFT_MSG_NEWTABLE)
	}
}

func (tx *transaction) declareSet(s Set, id uint32) {
	parts := [][]byte{
		named(unix.NFTA_SET_NAME, s.Name), number(unix.NFTA_SET_ID, id),
		number(unix.NFTA_SET_KEY_TYPE, s.Key.GetNFTMagic()), number(unix.NFTA_SET_KEY_LEN, s.Key.Bytes),
	}
	var flags uint32
	if s.Value != (Type{}) {
		flags |= unix.NFT_SET_MAP
		parts = append(parts, number(unix.NFTA_SET_DATA_TYPE, s.Value.GetNFTMagic()), number(unix.NFTA_SET_DATA_LEN, s.Value.Bytes))
	}
	if s.Timeout > 0 {
		flags |= unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL
		parts = append(parts, attribute(unix.NFTA_SET_TIMEOUT, binary.BigEndian.AppendUint64(nil, uint64(s.Timeout.Milliseconds()))))
	}
	if size := s.room(); size > 0 {
		parts = append(parts, attribute(nested|unix.NFTA_SET_DESC, number(unix.NFTA_SET_DESC_SIZE, size)))
	}
	byteOrder := func(order uint32) []byte { // only nft reads it
		return attribute(unix.NFTA_SET_USERDATA, userdata.AppendUint32(nil, userdata.NFTNL_UDATA_SET_KEYBYTEORDER, order))
	}
	const ofHost, ofNetwork = 1, 2
	if s.Intervals {
		flags |= unix.NFT_SET_INTERVAL
		parts = append(parts, byteOrder(ofNetwork))
	} else if s.Key == nftables.TypeIFName {
		parts = append(parts, byteOrder(ofHost)) // or it lists the names as empty
	}
	tx.queue(unix.NFT_MSG_NEWSET, append(parts, number(unix.NFTA_SET_FLAGS, flags))...)
}

// elements keeps each message under the 64 KiB that an attribute holds.
func (tx *transaction) elements(kind uint16, s Set, keys [][]byte) {
	const overhead = 3 * unix.NLA_HDRLEN
	ends := number(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END)
	for chunk := range slices.Chunk(keys, 1000) {
		list := make([]byte, 0, len(chunk)*(overhead+len(chunk[0]))+3)
		var value, key []byte
		for i, element := range chunk {
			value = appendAttribute(value[:0], unix.NFTA_DATA_VALUE, element)
			if key = appendAttribute(key[:0], nested|unix.NFTA_SET_ELEM_KEY, value); s.Intervals && i%2 == 1 {
				key = append(key, ends...)
			}
			list = appendAttribute(list, nested|unix.NFTA_LIST_ELEM, key)
		}
		tx.queue(kind, named(unix.NFTA_SET_ELEM_LIST_SET, s.Name), attribute(nested|unix.NFTA_SET_ELEM_LIST_ELEMENTS, list))
	}
}

func (tx *transaction) declareChain(c Chain) {
	parts := [][]byte{named(unix.NFTA_CHAIN_NAME, c.Name)}
	if c.Type != "" {
		hook := [][]byte{number(unix.NFTA_HOOK_HOOKNUM, uint32(c.Hook)), number(unix.NFTA_HOOK_PRIORITY, uint32(c.Priority))}
		if c.Device != "" {
			hook = append(hook, named(unix.NFTA_HOOK_DEV, c.Device))
		}
		parts = append(parts, attribute(nested|unix.NFTA_CHAIN_HOOK, hook...), named(unix.NFTA_CHAIN_TYPE, string(c.Type)))
	}
	tx.queue(unix.NFT_MSG_NEWCHAIN, parts...)
}

func (tx *transaction) rule(chain string, rule Rule) {
	var list []byte
	for _, e := range rule {
		encoded, err := expr.Marshal(tx.family, e)
		list, tx.err = appendAttribute(list, nested|unix.NFTA_LIST_ELEM, encoded), errors.Join(tx.err, err)
	}
	tx.queue(unix.NFT_MSG_NEWRULE, named(unix.NFTA_RULE_CHAIN, chain), attribute(nested|unix.NFTA_RULE_EXPRESSIONS, list))
}
