package endpoints

import (
	"iter"
	"net/netip"
	"slices"
)

// Claim is an endpoint's word that it has an address.
type Claim struct {
	Endpoint *Endpoint
	Address  *Address
}

// sortedClaims does without the index of folders, which ADD has no use for.
func (v *View) sortedClaims() []Claim {
	if v == nil {
		return nil
	}
	v.sorting.Do(func() {
		v.claims = make([]Claim, 0, len(v.all))
		for _, e := range v.all {
			for i := range e.Addresses {
				v.claims = append(v.claims, Claim{e, &e.Addresses[i]})
			}
		}
		slices.SortFunc(v.claims, func(a, b Claim) int {
			if order := a.Address.Addr().Compare(b.Address.Addr()); order != 0 {
				return order
			} else if order = b.Address.Since.Compare(a.Address.Since); order != 0 {
				return order
			}
			return compareEndpoints(a.Endpoint, b.Endpoint)
		})
	})
	return v.claims
}

// leading returns the claims at the start of a sorted list that are to an address.
func leading(claims []Claim, address netip.Addr) []Claim {
	count := 0
	for count < len(claims) && claims[count].Address.Addr() == address {
		count++
	}
	return claims[:count:count]
}

// Claims returns all that say that they have an address, on any node, the newest first.
func (v *View) Claims(address netip.Addr) []Claim {
	claims := v.sortedClaims()
	i, _ := slices.BinarySearchFunc(claims, address, func(c Claim, to netip.Addr) int { return c.Address.Addr().Compare(to) })
	return leading(claims[i:], address)
}

// Holder returns who has an address as seen from a node, or nil: the node's own allocation if the node itself
// gave it, else the newest holder whose address means something there. The order in which news came plays no part.
func (v *View) Holder(nodeID string, address netip.Addr) *Endpoint {
	return holderAmong(v.Claims(address), nodeID)
}

// Holders yields each address that has a Holder, in order.
func (v *View) Holders(nodeID string) iter.Seq2[netip.Addr, *Endpoint] {
	return func(yield func(netip.Addr, *Endpoint) bool) {
		for rest := v.sortedClaims(); len(rest) > 0; {
			address := rest[0].Address.Addr()
			rivals := leading(rest, address)
			if holder := holderAmong(rivals, nodeID); holder != nil && !yield(address, holder) {
				return
			}
			rest = rest[len(rivals):]
		}
	}
}

func holderAmong(claims []Claim, nodeID string) (holder *Endpoint) {
	for _, claim := range claims {
		if given := claim.Address; (given.Local || given.HostLocal) && claim.Endpoint.NodeID == nodeID {
			return claim.Endpoint
		} else if holder == nil && !given.Local {
			holder = claim.Endpoint
		}
	}
	return holder
}
