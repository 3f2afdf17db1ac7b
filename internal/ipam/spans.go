package ipam

import (
	"math/big"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
)

// This file chooses an address. It does no I/O, and its cost does not depend on a range's size.

// span is the addresses from first to last, both included.
type span struct{ first, last netip.Addr }

func spanOf(prefix netip.Prefix) span {
	first := prefix.Masked().Addr()
	last := first.AsSlice()
	for bit := prefix.Bits(); bit < first.BitLen(); bit++ {
		last[bit/8] |= 0x80 >> (bit % 8)
	}
	end, _ := netip.AddrFromSlice(last)
	return span{first, end}
}

func (s span) contains(address netip.Addr) bool {
	return !address.Less(s.first) && !s.last.Less(address)
}

func (s span) size() *big.Int {
	size := new(big.Int).Sub(number(s.last), number(s.first))
	return size.Add(size, big.NewInt(1))
}

func number(address netip.Addr) *big.Int { return new(big.Int).SetBytes(address.AsSlice()) }

// spans are in order, and do not overlap.
type spans []span

func sorted(items []span) []span {
	return slices.SortedFunc(slices.Values(items), func(a, b span) int { return a.first.Compare(b.first) })
}

func singleSpans(addresses []netip.Addr) []span {
	items := make([]span, len(addresses))
	for i, address := range addresses {
		items[i] = span{address, address}
	}
	return items
}

func (s spans) contains(address netip.Addr) bool {
	return slices.ContainsFunc(s, func(one span) bool { return one.contains(address) })
}

func (s spans) size() *big.Int {
	total := new(big.Int)
	for _, one := range s {
		total.Add(total, one.size())
	}
	return total
}

// without returns what is left between holes, which may overlap and be of either family.
func (s spans) without(holes []span) spans {
	holes = sorted(holes)
	var left spans
	for _, rest := range s {
		swallowed := false
		for ; len(holes) > 0 && !rest.last.Less(holes[0].first); holes = holes[1:] {
			hole := holes[0]
			if rest.first.Less(hole.first) {
				left = append(left, span{rest.first, hole.first.Prev()})
			}
			if swallowed = !hole.last.Less(rest.last); swallowed {
				break // the hole may reach into the next span too
			}
			if !hole.last.Less(rest.first) {
				rest.first = hole.last.Next()
			}
		}
		if !swallowed {
			left = append(left, rest)
		}
	}
	return left
}

// stretch returns count addresses in a row, or all if there are no more, from a
// random place. Chance keeps racing nodes apart, and makes it unlikely that an
// address is given again while neighbours still remember its last holder.
func (s spans) stretch(count int64, random *rand.Rand) spans {
	wanted := big.NewInt(count)
	places := new(big.Int).Sub(s.size(), big.NewInt(count-1))
	if places.Sign() <= 0 {
		return s
	}
	skip := new(big.Int)
	for range 3 { // 64 bits more than any size, so that the remainder is as good as uniform
		skip.Lsh(skip, 64).Or(skip, new(big.Int).SetUint64(random.Uint64()))
	}
	skip.Mod(skip, places)
	var part spans
	for _, one := range s {
		if size := one.size(); skip.Cmp(size) >= 0 {
			skip.Sub(skip, size)
			continue
		}
		one.first = advance(one.first, skip)
		skip.SetInt64(0)
		if one.size().Cmp(wanted) >= 0 {
			return append(part, span{one.first, advance(one.first, wanted.Sub(wanted, big.NewInt(1)))})
		}
		wanted.Sub(wanted, one.size())
		part = append(part, one)
	}
	return part
}

func advance(address netip.Addr, by *big.Int) netip.Addr {
	sum := number(address)
	moved, _ := netip.AddrFromSlice(sum.Add(sum, by).FillBytes(make([]byte, address.BitLen()/8)))
	return moved
}

// choose returns one of the addresses that are not taken, if there is any.
func (s spans) choose(taken []netip.Addr, random *rand.Rand) (netip.Addr, bool) {
	chosen := s.without(singleSpans(taken)).stretch(1, random)
	if len(chosen) == 0 {
		return netip.Addr{}, false
	}
	return chosen[0].first, true
}

// String returns "first-last,first-last".
func (s spans) String() string {
	var parts []string
	for _, one := range s {
		parts = append(parts, one.first.String()+"-"+one.last.String())
	}
	return strings.Join(parts, ",")
}

// parseSpans reads what String wrote, and leaves out anything else.
func parseSpans(text string) (s spans) {
	for part := range strings.SplitSeq(text, ",") {
		from, to, _ := strings.Cut(part, "-")
		first, _ := netip.ParseAddr(from)
		if last, err := netip.ParseAddr(to); err == nil && first.IsValid() {
			s = append(s, span{first, last})
		}
	}
	return s
}
