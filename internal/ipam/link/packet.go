package link

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// packet is the payload of an Ethernet frame, and where it goes.
type packet struct {
	to      net.HardwareAddr
	payload []byte
}

func protocolOf(address netip.Addr) uint16 {
	if address.Is4() {
		return unix.ETH_P_ARP
	}
	return unix.ETH_P_IPV6
}

// ICMPv6's types, flag and options for neighbours (RFC 4861).
const (
	solicitation, advertisement = 135, 136
	override                    = 0x20
	sourceMAC, targetMAC        = 1, 2
)

// question asks who has an address, and teaches no neighbour's cache about it.
// For IPv6 it does not come from "::", which would make a machine that is
// just taking the address give it up.
func question(mac net.HardwareAddr, address netip.Addr) packet {
	if address.Is4() {
		return arpRequest(mac, netip.IPv4Unspecified(), address)
	}
	tail := address.As16()
	group := netip.AddrFrom16([16]byte{0xff, 2, 11: 1, 0xff, tail[13], tail[14], tail[15]})
	return neighbourMessage(mac, group, [8]byte{solicitation}, address, sourceMAC)
}

// announcement makes every neighbour that knows an address look for it at mac.
func announcement(mac net.HardwareAddr, address netip.Addr) packet {
	if address.Is4() {
		return arpRequest(mac, address, address)
	}
	return neighbourMessage(mac, netip.IPv6LinkLocalAllNodes(), [8]byte{advertisement, 4: override}, address, targetMAC)
}

func arpRequest(mac net.HardwareAddr, sender, target netip.Addr) packet {
	header := []byte{0, unix.ARPHRD_ETHER, 0x08, 0x00, 6, 4, 0, 1}
	return packet{
		to:      net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff},
		payload: slices.Concat(header, mac, sender.AsSlice(), make([]byte, 6), target.AsSlice()),
	}
}

func neighbourMessage(mac net.HardwareAddr, group netip.Addr, head [8]byte, target netip.Addr, option byte) packet {
	from := []byte{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
	to := group.AsSlice()
	message := slices.Concat(head[:], target.AsSlice(), []byte{option, 1}, mac)
	length := byte(len(message))
	pseudoHeader := slices.Concat(from, to, []byte{0, 0, 0, length, 0, 0, 0, unix.IPPROTO_ICMPV6})
	binary.BigEndian.PutUint16(message[2:], checksum(slices.Concat(pseudoHeader, message)))
	return packet{
		to:      slices.Concat([]byte{0x33, 0x33}, to[12:]),
		payload: slices.Concat([]byte{0x60, 0, 0, 0, 0, length, unix.IPPROTO_ICMPV6, 255}, from, to, message),
	}
}

func checksum(data []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}

// claims reports whether a payload that was received says that its sender has the address.
func claims(payload []byte, address netip.Addr) bool {
	names := func(at int) bool {
		end := at + address.BitLen()/8
		return len(payload) >= end && slices.Equal(payload[at:end], address.AsSlice())
	}
	const arpSender, nextHeader, icmpType, icmpTarget = 14, 6, 40, 48
	if address.Is4() {
		return names(arpSender)
	}
	return names(icmpTarget) && payload[nextHeader] == unix.IPPROTO_ICMPV6 && payload[icmpType] == advertisement
}
