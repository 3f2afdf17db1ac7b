package quirks

import (
	"encoding/json"
	"net/netip"
	"slices"

	"github.com/cnimux/cnimux/pkg/config"
)

// addressSettings are the keys by which the reference plugins are told of gateways, routes and resolvers.
type addressSettings struct {
	DNS  struct{ Nameservers []string }
	IPAM struct {
		Addresses  []struct{ Address, Gateway string }
		Routes     []struct{ Dst string }
		DNS        struct{ Nameservers []string }
		ResolvConf string
	}
}

func addressingOf(network config.Network) []addressSettings {
	all := make([]addressSettings, len(network.Plugins))
	for i, plugin := range network.Plugins {
		raw, _ := plugin.MarshalJSON()
		_ = json.Unmarshal(raw, &all[i]) // other plugins have other shapes
	}
	return all
}

// Gateway is a gateway that a network's file gives to a fixed address.
type Gateway struct {
	Of      netip.Prefix
	Address netip.Addr
}

// FixedGateways returns those of static IPAM, which drops them when it is asked for other addresses.
func FixedGateways(network config.Network) (gateways []Gateway) {
	for _, settings := range addressingOf(network) {
		for _, fixed := range settings.IPAM.Addresses {
			of, _ := netip.ParsePrefix(fixed.Address)
			if gateway, err := netip.ParseAddr(fixed.Gateway); err == nil && of.IsValid() {
				gateways = append(gateways, Gateway{of, gateway})
			}
		}
	}
	return gateways
}

// ListsRoutes reports whether a network's IPAM settings name any route.
func ListsRoutes(network config.Network) bool {
	return slices.ContainsFunc(addressingOf(network), func(s addressSettings) bool { return len(s.IPAM.Routes) > 0 })
}

// BringsDNS reports whether a network's result will name resolvers, as far as its settings show.
func BringsDNS(network config.Network) bool {
	return slices.ContainsFunc(addressingOf(network), func(s addressSettings) bool {
		return len(s.DNS.Nameservers)+len(s.IPAM.DNS.Nameservers) > 0 || s.IPAM.ResolvConf != ""
	})
}

// HiddenFromHost reports whether a network's link cannot talk to the host's link that it is stacked on.
func HiddenFromHost(network config.Network) bool { return network.Has(MACVLAN) || network.Has(IPVLAN) }
