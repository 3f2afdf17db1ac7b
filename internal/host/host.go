// Package host is the little that cnimux itself reads or changes outside the
// sandbox: a bridge's addresses, two iptables chains and host-local's leases.
package host

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/coreos/go-iptables/iptables"
	"github.com/vishvananda/netlink"

	"github.com/cnimux/cnimux/internal/sandbox"
)

// AdminChain is Nomad's chain for rules that precede the firewall plugin's.
const AdminChain = "NOMAD-ADMIN"

// Addresses returns a host link's global addresses, or none if it does not exist.
func Addresses(name string) ([]netip.Prefix, error) {
	link, err := sandbox.ReadLink(&netlink.Handle{}, name)
	if link == nil {
		return nil, err
	}
	return link.Addresses, nil
}

func tables(ipv6 bool) (*iptables.IPTables, error) {
	family := iptables.ProtocolIPv4
	if ipv6 {
		family = iptables.ProtocolIPv6
	}
	// Without a limit, iptables waits for its lock for ever.
	return iptables.New(iptables.IPFamily(family), iptables.Timeout(5))
}

// TryIPTables checks that iptables is installed and that the kernel has its nat table.
func TryIPTables(ipv6 bool) error {
	ipt, err := tables(ipv6)
	if err == nil {
		_, err = ipt.ListChains("nat")
	}
	return err
}

// AdmitBridge adds the rule that Nomad adds for its bridge, without which a
// FORWARD policy of DROP blocks mapped ports. Like Nomad's, it is never removed.
func AdmitBridge(bridge string, subnet netip.Prefix) error {
	ipt, err := tables(subnet.Addr().Is6())
	if err != nil {
		return fmt.Errorf("%w; install iptables", err)
	}
	rule := []string{"-o", bridge, "-d", subnet.String(), "-j", "ACCEPT"}
	if present, _ := ipt.Exists("filter", AdminChain, rule...); present {
		return nil
	}
	// The chain may well exist, so its error counts only if the rule fails too.
	chainErr := ipt.NewChain("filter", AdminChain)
	if err = ipt.AppendUnique("filter", AdminChain, rule...); err != nil {
		return errors.Join(err, chainErr)
	}
	return nil
}

// Masqueraded returns the addresses for which the reference plugins made
// masquerade rules for a container. It is the last trace of them once both the
// interface and the result are lost.
func Masqueraded(network, containerID string) []netip.Prefix {
	comment := fmt.Sprintf(`name: \"%s\" id: \"%s\"`, network, containerID)
	var addresses []netip.Prefix
	for _, ipv6 := range []bool{false, true} {
		ipt, err := tables(ipv6)
		if err != nil {
			continue // no iptables, so no rules
		}
		rules, _ := ipt.List("nat", "POSTROUTING")
		for _, rule := range rules {
			var source string
			if _, err := fmt.Sscanf(rule, "-A POSTROUTING -s %s", &source); err == nil && strings.Contains(rule, comment) {
				if address, err := netip.ParsePrefix(source); err == nil {
					addresses = append(addresses, address)
				}
			}
		}
	}
	return addresses
}
