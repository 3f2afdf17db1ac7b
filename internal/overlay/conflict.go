package overlay

import (
	"net/netip"
	"slices"
)

// This file says which other networks an overlay cannot share a node with.

// ciliumPorts are the defaults of Cilium's tunnels.
var ciliumPorts = map[int]string{8472: "VXLAN", 6081: "Geneve", 51871: "WireGuard"}

// ClashWithCilium says why the overlay cannot share a node with Cilium, if it cannot.
func (c *Config) ClashWithCilium() error {
	if protocol, taken := ciliumPorts[c.Port]; taken {
		return faultf("port", "is %d, which Cilium takes for %s; choose another", c.Port, protocol)
	}
	return nil
}

// ClashWith says why two overlays cannot have their tunnels on one node, if they cannot.
func (c *Config) ClashWith(other *Config) error {
	switch {
	case c.Name == other.Name, c.Port != other.Port:
	case c.Encrypt || other.Encrypt:
		return faultf("port", "is %d, as in overlay %q, and WireGuard shares none; set another, such as %d", c.Port,
			other.Name, c.Port+1)
	case c.VNI == other.VNI:
		return faultf("vni", "is %d, as in overlay %q; set another, or leave it out", c.VNI, other.Name)
	}
	return nil
}

// Overlap says which of some other network's subnets overlaps the overlay's, if one does.
func (c *Config) Overlap(whose string, subnets ...netip.Prefix) error {
	for _, own := range c.Subnets() {
		if i := slices.IndexFunc(subnets, own.Overlaps); i >= 0 {
			key := ipv4.subnetKey
			if own.Addr().Is6() {
				key = ipv6.subnetKey
			}
			return faultf(key, "%s overlaps %s of %s; choose another", own, subnets[i], whose)
		}
	}
	return nil
}
