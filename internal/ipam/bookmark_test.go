package ipam

import (
	"net/netip"
	"strings"
	"testing"
)

func TestABlockIsJustTheAddressesUnderItsPath(t *testing.T) {
	for _, start := range []string{"10.0.0.200", "fd00::ff80"} {
		var addresses []netip.Addr
		for address := netip.MustParseAddr(start); len(addresses) < 450; address = address.Next() {
			addresses = append(addresses, address)
		}
		for _, bookmark := range addresses {
			block, path := blockOf(bookmark), blockPath("p", bookmark)
			for _, other := range addresses {
				if block.contains(other) != strings.HasPrefix(leasePath("p", other), path) {
					t.Fatalf("%s, in the block %v at %s", other, block, path)
				}
			}
		}
	}
}
