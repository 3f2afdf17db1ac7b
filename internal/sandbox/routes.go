package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// routes returns each link's unicast routes, from all tables, with those that
// need no gateway first, which is the order in which they can be added.
func (s *Sandbox) routes() (map[int][]netlink.Route, error) {
	byLink := map[int][]netlink.Route{}
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		routes, err := dump(func() ([]netlink.Route, error) {
			return s.netlink.RouteListFiltered(family, &netlink.Route{Type: unix.RTN_UNICAST}, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_TYPE)
		})
		if err != nil {
			return nil, fmt.Errorf("listing routes: %w", err)
		}
		for _, route := range routes {
			// Without IPv6, the kernel answers for it with the other families.
			if route.Family != family || route.Dst == nil || family == netlink.FAMILY_V6 && route.Dst.IP.IsLinkLocalUnicast() {
				continue
			}
			for _, hop := range hops(route) {
				hop.Flags &= unix.RTNH_F_ONLINK // the rest is state, which the kernel refuses to be told
				byLink[hop.LinkIndex] = append(byLink[hop.LinkIndex], hop)
			}
		}
	}
	for _, routes := range byLink {
		slices.SortStableFunc(routes, func(a, b netlink.Route) int { return cmp.Compare(len(a.Gw), len(b.Gw)) })
	}
	return byLink, nil
}

// hops splits the one route into which IPv6 joins two with the same metric.
func hops(route netlink.Route) []netlink.Route {
	if route.Family != netlink.FAMILY_V6 || len(route.MultiPath) == 0 {
		return []netlink.Route{route}
	}
	var split []netlink.Route
	for _, hop := range route.MultiPath {
		single := route
		single.MultiPath, single.LinkIndex, single.Gw, single.Flags = nil, hop.LinkIndex, hop.Gw, hop.Flags
		split = append(split, single)
	}
	return split
}

func destination(route netlink.Route) netip.Prefix {
	// netlink gives IPv4's default route a 16-byte address; Prefix copes.
	return Prefix(*route.Dst).Masked()
}

func isDefault(route netlink.Route) bool { return destination(route).Bits() == 0 }

// addRoute adds a route unless it exists. A gateway outside the link's subnets
// is taken to be on the link, as the plugin that named it means it to be.
func (s *Sandbox) addRoute(route netlink.Route) error {
	err := s.netlink.RouteAppend(&route)
	if route.Gw != nil && (errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH)) {
		route.Flags |= unix.RTNH_F_ONLINK
		err = s.netlink.RouteAppend(&route)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("adding the route to %s: %w", destination(route), err)
	}
	return nil
}

func (s *Sandbox) deleteRoute(route netlink.Route) error {
	if err := s.netlink.RouteDel(&route); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("removing the route to %s: %w", destination(route), err)
	}
	return nil
}

// setMetric moves a route. The new one comes first, so no packet finds neither.
func (s *Sandbox) setMetric(route netlink.Route, metric int) error {
	if route.Priority == metric {
		return nil
	}
	moved := route
	moved.Priority = metric
	if err := s.addRoute(moved); err != nil {
		return err
	}
	return s.deleteRoute(route)
}

func (s *Sandbox) rules() ([]netlink.Rule, error) {
	rules, err := dump(func() ([]netlink.Rule, error) { return s.netlink.RuleList(netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("listing routing rules: %w", err)
	}
	return rules, nil
}
