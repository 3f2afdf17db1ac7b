package datapath

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// answers is which pings a peer has answered.
type answers struct{ full, small, underlay bool }

// judge says what is wrong with the way to a peer, if anything is.
func (s Spec) judge(p Peer, got answers) error {
	switch {
	case got.full:
		return nil
	case got.small:
		return fmt.Errorf(`%s answers small packets, but none of %d bytes; raise the MTU on the way to %s, or lower "mtu"`,
			p.Node, s.MTU, p.Address)
	case got.underlay:
		return fmt.Errorf("%s answers at %s, but not through the tunnel; open UDP port %d both ways, and check its cnimux-agent",
			p.Node, p.Address, s.Port)
	}
	return fmt.Errorf("%s does not answer at %s; "+
		"if it runs, allow ping and UDP port %d, and if it is gone, run cnimuxctl overlay release",
		p.Node, p.Address, s.Port)
}

// Probe pings each peer through the tunnel at the full MTU, and returns a fault for each that does not answer.
func (s Spec) Probe(ctx context.Context) (faults []error, err error) {
	var gateways, underlays []netip.Addr
	for _, peer := range s.Peers {
		gateways, underlays = append(gateways, Gateway(peer.Slice[0])), append(underlays, peer.Address)
	}
	const small = 100
	silent, err := ping(ctx, gateways, s.MTU)
	if err != nil || len(silent) == 0 {
		return nil, err
	}
	dead, deadErr := ping(ctx, silent, small)
	gone, goneErr := ping(ctx, underlays, small)
	for i, peer := range s.Peers {
		got := answers{
			!slices.Contains(silent, gateways[i]), !slices.Contains(dead, gateways[i]), !slices.Contains(gone, peer.Address),
		}
		if fault := s.judge(peer, got); fault != nil {
			faults = append(faults, fault)
		}
	}
	return faults, errors.Join(deadErr, goneErr)
}

// ping sends a few packets of a size to addresses of one family, and returns those that did not answer.
func ping(ctx context.Context, addresses []netip.Addr, size int) (silent []netip.Addr, err error) {
	if len(addresses) == 0 {
		return nil, nil
	}
	network, request, headers := "ip4:icmp", icmp.Type(ipv4.ICMPTypeEcho), 20+8
	if addresses[0].Is6() {
		network, request, headers = "ip6:ipv6-icmp", ipv6.ICMPTypeEchoRequest, 40+8
	}
	conn, err := net.ListenIP(network, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	_ = conn.SetReadBuffer(8 << 20) // a small one only costs another round
	echo := &icmp.Echo{ID: rand.IntN(1 << 16), Data: make([]byte, size-headers)}
	packet, err := (&icmp.Message{Type: request, Body: echo}).Marshal(nil)
	silent = slices.Clone(addresses)
	const rounds, patience = 4, 500 * time.Millisecond
	for round := 0; round < rounds && len(silent) > 0 && err == nil; round++ {
		err = errors.Join(context.Cause(ctx), conn.SetDeadline(time.Now().Add(patience)))
		for _, address := range silent {
			_, _ = conn.WriteToIP(packet, &net.IPAddr{IP: address.AsSlice()}) // one with no route stays silent
		}
		silent = awaitReplies(conn, request, echo.ID, silent)
	}
	return silent, err
}

func awaitReplies(conn *net.IPConn, request icmp.Type, id int, silent []netip.Addr) []netip.Addr {
	for buffer := make([]byte, 1<<16); len(silent) > 0; {
		n, from, err := conn.ReadFromIP(buffer)
		if err != nil {
			break
		}
		message, err := icmp.ParseMessage(request.Protocol(), buffer[:n])
		if err != nil || message.Type == request {
			continue
		}
		if echo, isEcho := message.Body.(*icmp.Echo); isEcho && echo.ID == id {
			silent = slices.DeleteFunc(silent, func(address netip.Addr) bool { return from.IP.Equal(address.AsSlice()) })
		}
	}
	return silent
}
