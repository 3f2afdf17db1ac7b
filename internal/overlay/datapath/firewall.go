package datapath

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// firewall is an overlay's nftables table. In nft's words, with INSIDE for its bridge, its tunnel and lo:
//
//	arriving (before DNAT)  iif BRIDGE accept
//	                        PORT saddr @members iif UNDERLAY accept
//	                        iif TUNNEL saddr SUBNET daddr SLICE accept;  iif TUNNEL drop
//	                        iif lo accept;  saddr SUBNET drop;  daddr SUBNET drop
//	                        PORT vni != VNI accept;  PORT drop
//	nat                     oif INSIDE accept;  saddr SUBNET masquerade
//	leaving (after SNAT)    oif INSIDE accept;  saddr SUBNET drop;  daddr SUBNET drop
//
// So no packet outside the tunnel ever bears an address of the overlay's. Mapped
// ports and masqueraded replies pass, as outside they bear the node's. The rules for
// VXLAN's port also keep a task from sending what its node would masquerade, and
// drop a fragment that is too short to show its VNI. Each chain and rule costs every
// packet some time, so the overlay's own traffic meets few.
type firewall struct {
	table   *nftables.Table
	members *nftables.Set
	chains  []chain
	stamp   []byte
}

type chain struct {
	nftables.Chain
	rules []rule
}

type rule = []expr.Any

func (s Spec) firewall() firewall {
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "cnimux-overlay-" + digest(s.Network)}
	f := firewall{table: table, stamp: userdata.AppendString(nil, userdata.TypeComment, digest(s.stamp()))}
	add := func(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority nftables.ChainPriority,
		rules ...[]rule) {
		header := nftables.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: &priority}
		f.chains = append(f.chains, chain{header, slices.Concat(rules...)})
	}
	bridge := BridgeOf(s.Network)
	tunnel, _ := s.tunnels()
	inside := accepting(expr.MetaKeyOIFNAME, tunnel, bridge, "lo")
	const filter, afterSNAT = nftables.ChainTypeFilter, 110
	var fromMembers, fromOthers []rule // WireGuard knows its own
	if !s.WireGuard {
		f.members = &nftables.Set{Table: table, Name: "members", ID: 1, KeyType: headerOf(s.Address).keyType}
		fromMembers, fromOthers = s.admittingVXLAN(f.members)
	}
	add("arriving", filter, nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw,
		accepting(expr.MetaKeyIIFNAME, bridge), fromMembers, s.fromTunnel(),
		accepting(expr.MetaKeyIIFNAME, "lo"), s.strays(), fromOthers)
	add("leaving", filter, nftables.ChainHookPostrouting, afterSNAT, inside, s.strays())
	if s.Masquerade {
		add("nat", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource,
			inside, s.masquerading())
	}
	return f
}

var (
	accept = rule{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop   = rule{&expr.Verdict{Kind: expr.VerdictDrop}}
)

func (s Spec) fromTunnel() (rules []rule) {
	name, _ := s.tunnels()
	arrives := device(expr.MetaKeyIIFNAME, name)
	for i, slice := range s.Slice {
		rules = append(rules, slices.Concat(arrives, source(s.Subnets[i]), destination(slice), accept))
	}
	return append(rules, slices.Concat(arrives, drop))
}

func accepting(direction expr.MetaKey, devices ...string) (rules []rule) {
	for _, name := range devices {
		rules = append(rules, slices.Concat(device(direction, name), accept))
	}
	return rules
}

func (s Spec) strays() (rules []rule) {
	for _, subnet := range s.Subnets {
		rules = append(rules, slices.Concat(source(subnet), drop), slices.Concat(destination(subnet), drop))
	}
	return rules
}

func (s Spec) masquerading() (rules []rule) {
	for _, subnet := range s.Subnets {
		rules = append(rules, append(source(subnet), &expr.Masq{}))
	}
	return rules
}

func (s Spec) admittingVXLAN(members *nftables.Set) (fromMembers, fromOthers []rule) {
	// These are places from the start of the UDP header.
	port := &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}
	vni := &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 12, Len: 3}
	toPort := slices.Concat(
		equals(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, unix.IPPROTO_UDP),
		equals(port, binaryutil.BigEndian.PutUint16(uint16(s.Port))...))
	otherVNI := rule{vni, &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: binaryutil.BigEndian.PutUint32(uint32(s.VNI))[1:]}}
	h := headerOf(s.Address)
	genuine := append(h.load(h.source), &expr.Lookup{SourceRegister: 1, SetName: members.Name, SetID: members.ID})
	if s.Arrival != "" {
		genuine = append(genuine, device(expr.MetaKeyIIFNAME, s.Arrival)...)
	}
	return []rule{slices.Concat(toPort, genuine, accept)},
		[]rule{slices.Concat(toPort, otherVNI, accept), slices.Concat(toPort, drop)}
}

// header is where a family keeps its addresses.
type header struct {
	protocol            byte
	keyType             nftables.SetDatatype
	source, destination uint32
}

func headerOf(address netip.Addr) header {
	if address.Is6() {
		return header{unix.NFPROTO_IPV6, nftables.TypeIP6Addr, 8, 24}
	}
	return header{unix.NFPROTO_IPV4, nftables.TypeIPAddr, 12, 16}
}

func (h header) load(offset uint32) rule {
	return append(equals(&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, h.protocol),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: h.keyType.Bytes})
}

func (h header) within(offset uint32, p netip.Prefix) rule {
	mask := net.CIDRMask(p.Bits(), p.Addr().BitLen())
	masked := &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: h.keyType.Bytes, Mask: mask, Xor: make([]byte, len(mask))}
	return append(h.load(offset), equals(masked, p.Addr().AsSlice()...)...)
}

func source(p netip.Prefix) rule {
	h := headerOf(p.Addr())
	return h.within(h.source, p)
}

func destination(p netip.Prefix) rule {
	h := headerOf(p.Addr())
	return h.within(h.destination, p)
}

func device(key expr.MetaKey, name string) rule {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return equals(&expr.Meta{Key: key, Register: 1}, padded...)
}

func equals(load expr.Any, value ...byte) rule {
	return rule{load, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}}
}

// connect returns a connection that takes a large transaction, which is one datagram.
func connect() (*nftables.Conn, error) {
	roomy := func(c *netlink.Conn) error { return errors.Join(c.SetReadBuffer(8<<20), c.SetWriteBuffer(8<<20)) }
	return nftables.New(nftables.AsLasting(), nftables.WithSockOptions(roomy))
}

// stands reports whether every rule is there, as made for this spec.
func (f firewall) stands() bool {
	c, err := connect()
	if err != nil {
		return false
	}
	defer c.CloseLasting() //nolint:errcheck // it has only read
	foreign := func(r *nftables.Rule) bool { return !bytes.Equal(r.UserData, f.stamp) }
	for _, chain := range f.chains {
		rules, err := c.GetRules(f.table, &chain.Chain)
		if err != nil || len(rules) != len(chain.rules) || slices.ContainsFunc(rules, foreign) {
			return false
		}
	}
	return true
}

// applyFirewall makes all of its changes in one transaction.
func (a *applier) applyFirewall() error {
	c, err := connect()
	if err != nil {
		return err
	}
	defer c.CloseLasting() //nolint:errcheck // Flush has the outcome
	f := a.firewall()
	var held []nftables.SetElement
	if !f.stands() {
		err = a.change(f.replace(c))
	} else if f.members != nil {
		held, err = c.GetSetElements(f.members)
	}
	if err == nil && f.members != nil {
		err = a.applyMembers(c, f.members, held)
	}
	if err == nil {
		err = c.Flush()
	}
	if err != nil {
		return fmt.Errorf("%w; it needs Linux 5.2 or later, with nf_tables and its NAT", err)
	}
	return nil
}

func (f firewall) replace(c *nftables.Conn) error {
	c.DelTable(c.AddTable(f.table)) // the first keeps the second from failing
	c.AddTable(f.table)
	if f.members != nil {
		if err := c.AddSet(f.members, nil); err != nil {
			return err
		}
	}
	for _, chain := range f.chains {
		made := c.AddChain(&chain.Chain)
		for _, rule := range chain.rules {
			c.AddRule(&nftables.Rule{Table: f.table, Chain: made, Exprs: rule, UserData: f.stamp})
		}
	}
	return nil
}

func (a *applier) applyMembers(c *nftables.Conn, set *nftables.Set, held []nftables.SetElement) error {
	var wanted, added, removed []nftables.SetElement
	for _, peer := range a.Peers {
		wanted = append(wanted, nftables.SetElement{Key: peer.Address.AsSlice()})
	}
	into := func(list *[]nftables.SetElement) func(*nftables.SetElement) error {
		return func(e *nftables.SetElement) error {
			*list = append(*list, *e)
			return nil
		}
	}
	key := func(e *nftables.SetElement) string { return string(e.Key) }
	err := converge(a, keyed(held, key), keyed(wanted, key), into(&added), into(&removed))
	const perMessage = 1000 // an attribute holds 64 KiB
	for chunk := range slices.Chunk(removed, perMessage) {
		err = errors.Join(err, c.SetDeleteElements(set, chunk))
	}
	for chunk := range slices.Chunk(added, perMessage) {
		err = errors.Join(err, c.SetAddElements(set, chunk))
	}
	return err
}

func (f firewall) remove() error {
	c, err := nftables.New()
	if err != nil {
		return err
	}
	c.DelTable(c.AddTable(f.table))
	return c.Flush()
}
