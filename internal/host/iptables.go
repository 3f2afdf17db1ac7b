package host

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils"
	"github.com/coreos/go-iptables/iptables"
)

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

// EnsureRule appends a rule to a chain of the filter table, unless it is there.
func EnsureRule(ipv6 bool, chain string, rule ...string) error {
	ipt, err := tables(ipv6)
	if err != nil {
		return fmt.Errorf("%w; install iptables", err)
	}
	if present, _ := ipt.Exists("filter", chain, rule...); present {
		return nil
	}
	if err = utils.EnsureChain(ipt, "filter", chain); err != nil {
		return err
	}
	return ipt.AppendUnique("filter", chain, rule...)
}

// SweepMasquerade returns the addresses for which the reference plugins made
// masquerade rules for a container: the last trace of them once both interface
// and result are lost. It removes a chain that was made but never jumped to,
// which no plugin's DEL would find.
func SweepMasquerade(network, containerID string) (addresses []netip.Prefix, err error) {
	chain := utils.FormatChainName(network, containerID)
	for _, ipv6 := range []bool{false, true} {
		ipt, absent := tables(ipv6)
		if absent != nil {
			continue // no iptables, so no rules
		}
		if exists, _ := ipt.ChainExists("nat", chain); !exists {
			continue
		}
		rules, listErr := ipt.List("nat", "POSTROUTING")
		sources := sourcesOfJumps(rules, chain)
		if listErr == nil && sources == nil {
			listErr = ipt.ClearAndDeleteChain("nat", chain)
		}
		addresses, err = append(addresses, sources...), errors.Join(err, listErr)
	}
	return addresses, err
}

func sourcesOfJumps(rules []string, chain string) (sources []netip.Prefix) {
	for _, rule := range rules {
		var source string
		if _, err := fmt.Sscanf(rule, "-A POSTROUTING -s %s", &source); err != nil || !strings.HasSuffix(rule, " -j "+chain) {
			continue
		}
		if address, err := netip.ParsePrefix(source); err == nil {
			sources = append(sources, address)
		}
	}
	return sources
}
