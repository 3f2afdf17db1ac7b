package nft

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// This file speaks netlink itself. The library can make no transaction conditional, and has the kernel echo and
// acknowledge each rule, which takes longer than to make the rule.

// commit sends a transaction, which may have a condition. Of several errors it returns the first, on which the others rest.
func commit(c *netlink.Conn, condition []byte, changes []netlink.Message) error {
	if len(changes) == 0 {
		return nil
	}
	changes[len(changes)-1].Header.Flags |= netlink.Acknowledge // any error comes before that
	bound := func(kind netlink.HeaderType, attributes []byte) []netlink.Message {
		data := append([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}, attributes...)
		return []netlink.Message{{Header: netlink.Header{Type: kind, Flags: netlink.Request}, Data: data}}
	}
	// A transaction is one datagram, and the kernel answers all of it at once.
	err := errors.Join(c.SetWriteBuffer(32<<20), c.SetReadBuffer(8<<20))
	if err == nil {
		begin, end := bound(unix.NFNL_MSG_BATCH_BEGIN, condition), bound(unix.NFNL_MSG_BATCH_END, nil)
		_, err = c.SendMessages(slices.Concat(begin, changes, end))
	}
	if err == nil {
		_, err = c.Receive()
	}
	if errno, refused := errors.AsType[unix.Errno](err); refused {
		return errno
	}
	return err
}

// closeLater does not wait. After a removal, closing any netfilter socket takes the milliseconds in which the kernel frees it.
func closeLater(c *netlink.Conn) { go c.Close() }

const (
	headerSize = 4 // of the part of a message that names its family
	nested     = unix.NLA_F_NESTED
)

func protocolFamily(ipv6 bool) byte {
	if ipv6 {
		return unix.NFPROTO_IPV6
	}
	return unix.NFPROTO_IPV4
}

func request(kind uint16, family byte, flags netlink.HeaderFlags, attributes ...[]byte) netlink.Message {
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind), Flags: netlink.Request | flags},
		Data:   slices.Concat(append([][]byte{{family, unix.NFNETLINK_V0, 0, 0}}, attributes...)...),
	}
}

func attribute(kind uint16, parts ...[]byte) []byte { return appendAttribute(nil, kind, parts...) }

// appendAttribute takes parts that are attributes themselves, or one of any length.
func appendAttribute(to []byte, kind uint16, parts ...[]byte) []byte {
	length := unix.NLA_HDRLEN
	for _, part := range parts {
		length += len(part)
	}
	to = binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(slices.Grow(to, length+3), uint16(length)), kind)
	for _, part := range parts {
		to = append(to, part...)
	}
	return append(to, make([]byte, -length&3)...)
}

func number(kind uint16, value uint32) []byte {
	return attribute(kind, binary.BigEndian.AppendUint32(nil, value))
}

func named(kind uint16, name string) []byte { return attribute(kind, []byte(name+"\x00")) }

// within returns the attribute at the end of a path of nested ones, or nil.
func within(data []byte, path ...uint16) []byte {
	for _, kind := range path {
		attributes, _ := netlink.UnmarshalAttributes(data) // they are the kernel's
		i := slices.IndexFunc(attributes, func(a netlink.Attribute) bool { return a.Type&^nested == kind })
		if i < 0 {
			return nil
		}
		data = attributes[i].Data
	}
	return data
}

// Key joins values as Concat joins their fields: each is padded to whole words.
func Key(values ...[]byte) (key []byte) {
	for _, value := range values {
		key = append(append(key, value...), make([]byte, -len(value)&3)...)
	}
	return key
}
