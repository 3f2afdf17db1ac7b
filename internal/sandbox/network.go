package sandbox

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

var defaults = []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}

// Network is what routing needs to know about one attachment.
type Network struct {
	Interface    string
	Addresses    []netip.Prefix
	Result       *types100.Result // for its gateways, and routes that it reports
	Rank         int
	DefaultRoute *bool
	Routes       []netip.Prefix
}

func (n Network) refusesDefault() bool { return n.DefaultRoute != nil && !*n.DefaultRoute }

// gateway returns the network's gateway towards a prefix, or nil.
func (n Network) gateway(to netip.Prefix) net.IP {
	var ofDefault, ofAddress, ofOther []net.IP
	for _, route := range n.Result.Routes {
		if Prefix(route.Dst).Bits() == 0 {
			ofDefault = append(ofDefault, route.GW)
		} else {
			ofOther = append(ofOther, route.GW)
		}
	}
	for _, ip := range n.Result.IPs {
		ofAddress = append(ofAddress, ip.Gateway)
	}
	for _, gateway := range slices.Concat(ofDefault, ofAddress, ofOther) {
		if gateway != nil && !gateway.IsUnspecified() && (gateway.To4() != nil) == to.Addr().Is4() {
			return gateway
		}
	}
	return nil
}

func (n Network) reports(to netip.Prefix) bool {
	return slices.ContainsFunc(n.Result.Routes, func(r *types.Route) bool { return inMain(r) && Prefix(r.Dst).Masked() == to })
}

func inMain(route *types.Route) bool {
	return route.Table == nil || *route.Table == 0 || *route.Table == unix.RT_TABLE_MAIN
}

// Kept returns the routes that the child reported, without a refused default.
func (n Network) Kept() []*types.Route {
	return slices.DeleteFunc(slices.Clone(n.Result.Routes), func(r *types.Route) bool {
		return n.refusesDefault() && inMain(r) && Prefix(r.Dst).Bits() == 0
	})
}

// Intended returns the kept routes and those that the entry asks for.
func (n Network) Intended() ([]*types.Route, error) {
	routes := n.Kept()
	wanted := slices.Clone(n.Routes)
	if n.DefaultRoute != nil && *n.DefaultRoute {
		possible := slices.DeleteFunc(slices.Clone(defaults), func(to netip.Prefix) bool { return n.gateway(to) == nil && !n.reports(to) })
		if len(possible) == 0 {
			return nil, errors.New(`it brings neither a default route nor a gateway; give its IPAM a gateway, or drop "defaultRoute"`)
		}
		wanted = append(wanted, possible...)
	}
	for _, to := range wanted {
		if to = to.Masked(); n.reports(to) {
			continue
		}
		if n.gateway(to) == nil {
			return nil, fmt.Errorf(`it has no gateway through which to reach %s; give its IPAM one, or drop that from "routes"`, to)
		}
		routes = append(routes, &types.Route{Dst: *IPNet(to), GW: n.gateway(to)})
	}
	return routes, nil
}

// missing returns the intended routes that the link lacks. Besides those that
// the entry asks for, these are routes that a child reported but passed over
// on finding another network's in their place, as Cilium does.
func (n Network) missing(index int, present []netlink.Route, ownTable bool) ([]netlink.Route, error) {
	intended, err := n.Intended()
	var routes []netlink.Route
	for _, r := range intended {
		to := Prefix(r.Dst).Masked()
		asked := slices.ContainsFunc(n.Routes, func(p netip.Prefix) bool { return p.Masked() == to }) || to.Bits() == 0 && n.DefaultRoute != nil
		hasFamily := slices.ContainsFunc(n.Addresses, func(p netip.Prefix) bool { return p.Addr().Is4() == to.Addr().Is4() })
		if !inMain(r) || !asked && (ownTable || !hasFamily) ||
			slices.ContainsFunc(present, func(p netlink.Route) bool { return destination(p) == to }) {
			continue
		}
		route := netlink.Route{LinkIndex: index, Table: unix.RT_TABLE_MAIN, Dst: IPNet(to), Gw: r.GW, MTU: r.MTU, Priority: r.Priority}
		if route.Gw == nil && (r.Scope == nil || *r.Scope != unix.RT_SCOPE_LINK) {
			route.Gw = n.gateway(to)
		}
		if route.Gw == nil || to.IsSingleIP() && to.Addr().String() == route.Gw.String() {
			route.Gw, route.Scope = nil, netlink.SCOPE_LINK
		}
		routes = append(routes, route)
	}
	return routes, err
}
