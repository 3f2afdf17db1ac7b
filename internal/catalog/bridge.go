package catalog

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cnimux/cnimux/internal/host"
	"github.com/cnimux/cnimux/pkg/config"
)

// PoolName is the network name under which Nomad leases its bridge's addresses.
const PoolName = "nomad"

// Where Nomad keeps those leases since 1.9.4, and before.
const (
	newDataDir = "/var/run/cni"
	oldDataDir = host.LeaseDir
)

// Bridge is the built-in network that shares Nomad's bridge and address pool.
type Bridge struct {
	config.Bridge
	RecentNomad bool // the runtime sent NOMAD_ALLOC_ID, as 1.9.4 and later do
}

// Subnets returns the bridge's IPv4 subnet, and its IPv6 one if it has one.
func (b Bridge) Subnets() []netip.Prefix {
	if b.SubnetIPv6.IsValid() {
		return []netip.Prefix{b.Subnet, b.SubnetIPv6}
	}
	return []netip.Prefix{b.Subnet}
}

// Network returns the chain that Nomad runs for mode = "bridge", without two
// things: the loopback plugin, as cnimux brings lo up itself, and forceAddress,
// which could take the gateway from running allocations.
func (b Bridge) Network() (config.Network, error) {
	type object = map[string]any
	var ranges [][]object
	var routes []object
	for _, subnet := range b.Subnets() {
		ranges = append(ranges, []object{{"subnet": subnet}})
		routes = append(routes, object{"dst": netip.PrefixFrom(subnet.Addr(), 0).Masked()})
	}
	bridge := object{
		"type": "bridge", "bridge": b.Name, "ipMasq": true, "isGateway": true, "hairpinMode": b.Hairpin,
		"ipam": object{"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": b.dataDir()},
	}
	if b.MTU != 0 {
		bridge["mtu"] = b.MTU
	}
	network := config.Network{Name: PoolName, CNIVersion: "0.4.0"}
	chain, err := json.Marshal([]object{
		bridge,
		{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": host.AdminChain},
		{"type": "portmap", "capabilities": object{"portMappings": true}, "snat": true},
	})
	if err != nil {
		return network, err
	}
	return network, json.Unmarshal(chain, &network.Plugins)
}

// dataDir finds the pool that Nomad is using: two pools would hand out the
// same addresses. The new place is wiped at boot and the old one is not, so a
// pool there that has not changed since boot says nothing about this Nomad.
func (b Bridge) dataDir() string {
	if b.DataDir != "" {
		return b.DataDir
	}
	_, err := os.Stat(filepath.Join(newDataDir, PoolName))
	hasNew := err == nil
	old, err := os.Stat(filepath.Join(oldDataDir, PoolName))
	hasOld := err == nil && old.ModTime().After(bootTime())
	if hasNew && !hasOld || hasNew == hasOld && b.RecentNomad {
		return newDataDir
	}
	return oldDataDir
}

func bootTime() time.Time {
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // every supported kernel has this clock
	return time.Now().Add(-time.Duration(uptime.Nano()))
}

// Verify refuses a bridge that Nomad set up with other subnets.
func (b Bridge) Verify() error {
	held, err := host.Addresses(b.Name)
	if err != nil {
		return err
	}
	for _, subnet := range b.Subnets() {
		var other netip.Prefix
		for _, address := range held {
			if address.Masked() == subnet {
				other = netip.Prefix{}
				break
			} else if address.Addr().Is4() == subnet.Addr().Is4() {
				other = address.Masked()
			}
		}
		if key := "subnet"; other.IsValid() {
			if subnet.Addr().Is6() {
				key = "subnetIPv6"
			}
			return fmt.Errorf("bridge %s already holds %s, not %s; set bridge.%s to %q, as in the Nomad client's configuration",
				b.Name, other, subnet, key, other)
		}
	}
	return nil
}
