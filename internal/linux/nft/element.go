package nft

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cnimux/cnimux/internal/linux/wait"
)

// This file reads and writes single elements, at a cost that does not grow with their sets.

// Element is one of a set or a map, in a table of the host's inet family.
type Element struct {
	Set        string
	Key, Value []byte
	Comment    string
}

// ErrUnsupported says that the kernel has no nftables.
var ErrUnsupported = errors.New("the kernel has no nf_tables")

// Edit looks up elements by their set and key, and makes the changes that decide returns, in one transaction.
// Decide gets nil for each that is absent. If anyone changes a rule in between, the kernel refuses the
// transaction and Edit starts again, so callers need no lock.
func Edit(ctx context.Context, table string, keys []Element, decide func(held []*Element) (remove, add []Element)) error {
	for range wait.Attempts(ctx, 200*time.Microsecond, 10*time.Millisecond) {
		if err := editOnce(table, keys, decide); !errors.Is(err, unix.ERESTART) {
			return err
		}
	}
	return fmt.Errorf("other programs keep changing nftables: %w", context.Cause(ctx))
}

func editOnce(table string, keys []Element, decide func([]*Element) (remove, add []Element)) error {
	c, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return ErrUnsupported
	} else if err != nil {
		return err
	}
	defer closeLater(c)
	replies, err := c.Execute(request(unix.NFT_MSG_GETGEN, unix.AF_UNSPEC, 0))
	if errors.Is(err, unix.EINVAL) {
		return ErrUnsupported
	} else if err != nil {
		return err
	}
	generation := within(replies[0].Data[headerSize:], unix.NFTA_GEN_ID)
	held := make([]*Element, len(keys))
	for i, key := range keys {
		if held[i], err = get(c, table, key); err != nil {
			return err
		}
	}
	remove, add := decide(held)
	return commit(c, attribute(unix.NFNL_BATCH_GENID, generation), append(
		elementRequests(unix.NFT_MSG_DELSETELEM, table, remove), elementRequests(unix.NFT_MSG_NEWSETELEM, table, add)...))
}

// Elements returns all of a set's, or none if it cannot be read.
func Elements(table, set string) (all []Element) {
	c, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil
	}
	defer closeLater(c)
	replies, _ := c.Execute(request(unix.NFT_MSG_GETSETELEM, unix.NFPROTO_INET, netlink.Dump,
		named(unix.NFTA_SET_ELEM_LIST_TABLE, table), named(unix.NFTA_SET_ELEM_LIST_SET, set)))
	for _, reply := range replies {
		listed, _ := netlink.UnmarshalAttributes(within(reply.Data[headerSize:], unix.NFTA_SET_ELEM_LIST_ELEMENTS))
		for _, one := range listed {
			all = append(all, *elementIn(set, one.Data))
		}
	}
	return all
}

func elementIn(set string, data []byte) *Element {
	e := &Element{
		Set: set, Key: within(data, unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE),
		Value: within(data, unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE),
	}
	e.Comment, _ = userdata.GetString(within(data, unix.NFTA_SET_ELEM_USERDATA), userdata.NFTNL_UDATA_SET_ELEM_COMMENT)
	return e
}

func get(c *netlink.Conn, table string, e Element) (*Element, error) {
	replies, err := c.Execute(elementRequests(unix.NFT_MSG_GETSETELEM, table, []Element{e})[0])
	if errors.Is(err, unix.ENOENT) { // the element, its set or the table
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return elementIn(e.Set, within(replies[0].Data[headerSize:], unix.NFTA_SET_ELEM_LIST_ELEMENTS, unix.NFTA_LIST_ELEM)), nil
}

// elementRequests returns one for each element. Only a new one needs more than its key.
func elementRequests(kind uint16, table string, elements []Element) (requests []netlink.Message) {
	for _, e := range elements {
		parts := attribute(nested|unix.NFTA_SET_ELEM_KEY, attribute(unix.NFTA_DATA_VALUE, e.Key))
		if kind == unix.NFT_MSG_NEWSETELEM {
			comment := userdata.AppendString(nil, userdata.NFTNL_UDATA_SET_ELEM_COMMENT, e.Comment)
			if parts = append(parts, attribute(unix.NFTA_SET_ELEM_USERDATA, comment)...); e.Value != nil {
				parts = append(parts, attribute(nested|unix.NFTA_SET_ELEM_DATA, attribute(unix.NFTA_DATA_VALUE, e.Value))...)
			}
		}
		requests = append(requests, request(kind, unix.NFPROTO_INET, 0,
			named(unix.NFTA_SET_ELEM_LIST_TABLE, table), named(unix.NFTA_SET_ELEM_LIST_SET, e.Set),
			attribute(nested|unix.NFTA_SET_ELEM_LIST_ELEMENTS, attribute(nested|unix.NFTA_LIST_ELEM, parts))))
	}
	return requests
}
