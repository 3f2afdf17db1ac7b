package mux

import (
	"net/netip"
	"slices"

	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/pkg/plan"
)

// spare keeps a record that was guessed away from what others made in its
// namespace. DEL with no record also follows an ADD that was refused, perhaps
// because a name was taken, so a name alone does not show whose a link is.
// Begun says that an ADD did get past those checks.
func (c *Call) spare(rec *record.Record, begun bool) *record.Record {
	ns := rec.Namespace.Find(c.Netns)
	if ns == nil {
		return rec
	}
	defer ns.Close()
	links, neighbours := linksIn(ns), c.neighbours(ns.ID)
	prev, _ := c.prevResult() // a runtime has one only from an ADD that succeeded
	cached := sandboxLinks(prev)

	var own []plan.Attachment
	rec.Progress = nil
	for _, a := range rec.Plan.Attachments {
		addresses, present := links[a.Interface]
		ours := present && belongs(a, addresses, begun || slices.Contains(cached, a.Interface))
		// Plugins find leases by the link's name, and rules by the network's.
		if slices.ContainsFunc(neighbours, func(b plan.Attachment) bool {
			return b.Interface == a.Interface || b.Network.Name == a.Network.Name && !ours
		}) {
			continue
		}
		if ours {
			delete(links, a.Interface)
		}
		own = append(own, a)
		rec.Progress = append(rec.Progress, record.Progress{Foreign: !ours && ns.Has(a.Interface)})
	}
	rec.Plan.Attachments = own

	var others []netip.Prefix
	for name, addresses := range links {
		if !slices.Contains(cached, name) { // else this conflist made it, and it shares the slot
			others = append(others, addresses...)
		}
		if begun && len(addresses) > 0 && !slices.ContainsFunc(neighbours, func(b plan.Attachment) bool { return b.Interface == name }) {
			c.Log.Warn("leaving an interface that no network in the config explains; if this conflist made it, put its network back and send DEL again",
				"interface", name, "addresses", addresses)
		}
	}
	rec.Slot, _ = ns.SlotWithout(others) // clearing the rules fails too if they cannot be listed
	return rec
}

// belongs reports whether a link with these addresses is the attachment's.
// Where the addresses cannot tell, the answer is attested.
func belongs(a plan.Attachment, addresses []netip.Prefix, attested bool) bool {
	subnets := a.Network.Subnets()
	if len(subnets) == 0 || len(addresses) == 0 {
		return attested
	}
	return overlap(subnets, addresses)
}

func overlap(subnets, addresses []netip.Prefix) bool {
	return slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return slices.ContainsFunc(addresses, subnet.Overlaps) })
}

// linksIn returns the addresses of each link but lo.
func linksIn(ns *sandbox.Sandbox) map[string][]netip.Prefix {
	links := map[string][]netip.Prefix{}
	names, _ := ns.Names()
	for _, name := range names {
		if link, _ := ns.Link(name); link != nil && name != "lo" {
			links[name] = link.Addresses
		}
	}
	return links
}

// neighbours returns what the container's other records hold in a namespace.
func (c *Call) neighbours(id sandbox.ID) []plan.Attachment {
	var held []plan.Attachment
	keys, _ := c.store().Keys()
	for _, key := range keys {
		if key == c.key() || key.ContainerID != c.ContainerID {
			continue
		}
		if rec, _ := c.store().Load(key); rec != nil && rec.Namespace.Same(id) {
			for i, a := range rec.Plan.Attachments {
				if rec.Holds(i) && !rec.Progress[i].Foreign {
					held = append(held, a)
				}
			}
		}
	}
	return held
}
