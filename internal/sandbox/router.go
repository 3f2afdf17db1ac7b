package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// firstTable is the table, and the rule's priority, of the best-ranked network.
	firstTable = 1000
	// firstMetric is its default route's metric: worse than a child's own IPv4
	// route, so that none clashes, and better than a router advertisement's.
	firstMetric = 100
	// slotSize is how many tables and metrics one use of cnimux reserves.
	slotSize = 100
	// ipv6Metric is what IPv6 makes of a metric of 0.
	ipv6Metric = 1024
)

// Router arranges the routes of one plan. Slot keeps its tables and metrics
// apart from those of another use of cnimux in the namespace.
type Router struct {
	*Sandbox
	Slot int
}

func (r Router) table(rank int) int  { return firstTable + slotSize*r.Slot + rank }
func (r Router) metric(rank int) int { return firstMetric + slotSize*r.Slot + rank }
func (r Router) owns(table int) bool { return table >= r.table(0) && table < r.table(slotSize) }

// FreeSlot returns the first slot whose tables no rule refers to.
func (s *Sandbox) FreeSlot() (int, error) {
	return s.firstSlot(func(netlink.Rule) bool { return true })
}

// SlotWithout returns the first slot that has a rule for none of the addresses.
func (s *Sandbox) SlotWithout(addresses []netip.Prefix) (int, error) {
	return s.firstSlot(func(rule netlink.Rule) bool {
		return rule.Src != nil && (&Link{Addresses: addresses}).Holds(Prefix(*rule.Src).Addr())
	})
}

func (s *Sandbox) firstSlot(occupies func(netlink.Rule) bool) (int, error) {
	rules, err := s.rules()
	r := Router{s, 0}
	for slices.ContainsFunc(rules, func(rule netlink.Rule) bool { return r.owns(rule.Table) && occupies(rule) }) {
		r.Slot++
	}
	return r.Slot, err
}

// Demote moves a link's default routes to the metric of its rank, out of the
// way of the next child's.
func (r Router) Demote(name string, rank int) error {
	link, err := find(r.netlink, name)
	if link == nil {
		return err
	}
	routes, err := r.routes()
	for _, route := range routes[link.Attrs().Index] {
		if err == nil && route.Table == unix.RT_TABLE_MAIN && isDefault(route) && route.Protocol != unix.RTPROT_RA {
			err = r.setMetric(route, r.metric(rank))
		}
	}
	return err
}

// Arrange settles the main table and gives each network a table of its own.
// The outcome does not depend on the order in which the children ran.
func (r Router) Arrange(networks []Network) error {
	routes, routeErr := r.routes()
	rules, ruleErr := r.rules()
	if err := errors.Join(routeErr, ruleErr); err != nil {
		return err
	}
	slices.SortFunc(networks, func(a, b Network) int { return cmp.Compare(a.Rank, b.Rank) })
	claimed := map[netip.Prefix]int{}
	for _, n := range networks {
		link, err := r.netlink.LinkByName(n.Interface)
		if err == nil {
			err = r.arrange(n, link.Attrs().Index, routes[link.Attrs().Index], rules, claimed)
		}
		if err != nil {
			return fmt.Errorf("routing through %s: %w", n.Interface, err)
		}
	}
	return nil
}

func (r Router) arrange(n Network, index int, all []netlink.Route, rules []netlink.Rule, claimed map[netip.Prefix]int) error {
	present := slices.DeleteFunc(slices.Clone(all), func(route netlink.Route) bool { return route.Table != unix.RT_TABLE_MAIN })
	ownTable := len(present) == 0 && len(all) > 0 // the work of sbr, vrf or the like
	missing, err := n.missing(index, present, ownTable)
	if err != nil {
		return err
	}
	if n.refusesDefault() {
		if err = r.ignoreAdvertisedDefault(n.Interface); err != nil {
			return err
		}
	}
	for i, route := range slices.Concat(present, missing) {
		metric := r.metricFor(n, route, claimed)
		switch {
		case isDefault(route) && n.refusesDefault():
			err = r.deleteRoute(route)
		case i >= len(present):
			route.Priority = metric
			err = r.addRoute(route)
		case route.Protocol != unix.RTPROT_RA: // a moved copy would outlive the router
			err = r.setMetric(route, metric)
		}
		if err != nil {
			return err
		}
	}
	if ownTable {
		return nil
	}
	return r.routeBySource(n, index, slices.Concat(present, missing), rules)
}

// metricFor returns a route's final metric. Where two networks reach one
// prefix, the better-ranked keeps its metric and the other falls behind it.
func (r Router) metricFor(n Network, route netlink.Route, claimed map[netip.Prefix]int) int {
	to := destination(route)
	if to.Bits() == 0 {
		return r.metric(n.Rank)
	}
	metric := route.Priority
	if to.Addr().Is6() {
		metric = cmp.Or(metric, ipv6Metric)
	}
	if best, taken := claimed[to]; taken {
		return max(metric, best+n.Rank)
	}
	claimed[to] = metric
	return metric
}

// routeBySource makes replies leave the way they came: each of the network's
// addresses gets a rule that leads to a table with only its routes.
func (r Router) routeBySource(n Network, index int, routes []netlink.Route, rules []netlink.Rule) error {
	table := r.table(n.Rank)
	for _, to := range defaults {
		sources := slices.DeleteFunc(slices.Clone(n.Addresses), func(address netip.Prefix) bool {
			return address.Addr().Is4() != to.Addr().Is4() || slices.ContainsFunc(rules, func(rule netlink.Rule) bool {
				return rule.Src != nil && Prefix(*rule.Src).Contains(address.Addr()) // the child's own rule
			})
		})
		own := slices.DeleteFunc(slices.Clone(routes), func(route netlink.Route) bool { return destination(route).Addr().Is4() != to.Addr().Is4() })
		if len(sources) == 0 || len(own) == 0 {
			continue
		}
		if gateway := n.gateway(to); gateway != nil && !slices.ContainsFunc(own, isDefault) {
			own = append(own, netlink.Route{LinkIndex: index, Dst: IPNet(to), Gw: gateway})
		}
		if err := r.fill(table, own, sources); err != nil {
			return err
		}
	}
	return nil
}

func (r Router) fill(table int, routes []netlink.Route, sources []netip.Prefix) error {
	for _, route := range routes {
		route.Table, route.Protocol = table, unix.RTPROT_BOOT
		if isDefault(route) {
			route.Priority = 0
		}
		// A plugin may name a gateway that the kernel takes for none, such as
		// the interface's own address. Replies then go by the main table.
		if err := r.addRoute(route); err != nil && (!isDefault(route) || !errors.Is(err, unix.EINVAL)) {
			return err
		}
	}
	for _, source := range sources {
		rule := netlink.NewRule()
		rule.Src, rule.Table, rule.Priority = IPNet(netip.PrefixFrom(source.Addr(), source.Addr().BitLen())), table, table
		if err := r.netlink.RuleAdd(rule); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("adding the rule for %s: %w", source.Addr(), err)
		}
	}
	return nil
}

// ignoreAdvertisedDefault keeps an IPv6 router from bringing a refused default route back.
func (r Router) ignoreAdvertisedDefault(name string) error {
	return r.Do(func() error {
		err := os.WriteFile("/proc/sys/net/ipv6/conf/"+name+"/accept_ra_defrtr", []byte("0"), 0)
		if errors.Is(err, fs.ErrNotExist) {
			return nil // no IPv6 here
		}
		return err
	})
}

// Clear removes the plan's rules. Its tables empty as their links go, so they
// need emptying only if some links stay.
func (r Router) Clear(linksStay bool) error {
	rules, err := r.rules()
	errs := []error{err}
	for _, rule := range rules {
		if r.owns(rule.Table) && rule.Priority == rule.Table {
			errs = append(errs, r.netlink.RuleDel(&rule))
		}
	}
	if !linksStay {
		return errors.Join(errs...)
	}
	byLink, err := r.routes()
	errs = append(errs, err)
	for _, routes := range byLink {
		for _, route := range routes {
			if r.owns(route.Table) {
				errs = append(errs, r.deleteRoute(route))
			}
		}
	}
	return errors.Join(errs...)
}
