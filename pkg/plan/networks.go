package plan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cnimux/cnimux/internal/text"
	"github.com/cnimux/cnimux/pkg/config"
)

// CiliumPlugin is the plugin that makes a network a Cilium network.
const CiliumPlugin = "cilium-cni"

const proxyPlugin = "consul-cni"

func isCilium(w wish) bool { return w.network.Has(CiliumPlugin) }

// define finds each wish's network, and refuses what cannot work together.
// An optional network that is not installed is left out; names are settled by now.
func (in Input) define(p *Plan, wishes []wish) ([]wish, error) {
	var defined []wish
	for _, w := range wishes {
		var err error
		if w.network, err = in.definition(w.Entry); err == nil {
			defined, p.Warnings = append(defined, w), append(p.Warnings, w.strayAddresses()...)
		} else if w.Optional {
			p.Warnings = append(p.Warnings, fmt.Sprintf("skipping optional network %q on %s: %v", w.Name, w.Interface, err))
		} else {
			return nil, fmt.Errorf("network %q on %s: %w", w.Name, w.Interface, err)
		}
	}
	if a, b, twice := two(defined, isCilium); twice {
		return nil, fmt.Errorf("networks %q and %q both use Cilium, which allows one attachment in a namespace; keep one", a.Name, b.Name)
	}
	if err := refuseRepeats(defined); err != nil {
		return nil, err
	}
	if in.Workload == nil && in.Config.Cilium.Labels != config.LabelsOff && slices.ContainsFunc(defined, isCilium) {
		return nil, ErrNeedWorkload
	}
	if _, wanted := in.Args.Get(proxyArg); wanted {
		return defined, addProxy(defined)
	}
	return defined, nil
}

func (in Input) definition(e config.Entry) (network config.Network, err error) {
	if e.Plugins != nil {
		network = config.Network{Name: e.Name, CNIVersion: cmp.Or(e.CNIVersion, in.Config.CNIVersion, "0.1.0"), Plugins: e.Plugins}
	} else if network, err = in.Find(e.Name); err != nil {
		return network, err
	}
	return network, network.ValidateChild()
}

// strayAddresses warns of static addresses that host-local will refuse. It is
// no error, as a runtime can hand the plugin further ranges.
func (w wish) strayAddresses() (warnings []string) {
	if len(w.IPs) == 0 || !slices.ContainsFunc(w.network.Plugins, func(p config.Plugin) bool { return p.IPAM == "host-local" }) {
		return nil
	}
	subnets := w.network.Subnets()
	for _, ip := range w.IPs {
		address := text.Address(ip)
		if len(subnets) > 0 && !slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Contains(address) }) {
			warnings = append(warnings, fmt.Sprintf("network %q: the address %s is outside %v, so host-local will refuse it", w.Name, ip, subnets))
		}
	}
	return warnings
}

// refuseRepeats catches a network attached twice whose plugins cannot do that.
// Some name what they make for the network and container alone, so that one
// DEL would undo both. Others need a device, VLAN id or route that the first took.
func refuseRepeats(wishes []wish) error {
	seen := map[string]bool{}
	for _, w := range wishes {
		i := slices.IndexFunc(w.network.Plugins, func(p config.Plugin) bool {
			return p.Masquerades || slices.Contains([]string{"bandwidth", "host-device", "ptp", "vlan"}, p.Type)
		})
		if i >= 0 && seen[w.network.Name] {
			plugin := w.network.Plugins[i].Type
			if w.network.Plugins[i].Masquerades {
				plugin += " with ipMasq"
			}
			return fmt.Errorf("network %q cannot be attached twice: plugin %s does not support that; attach it once, or define a second network", w.Name, plugin)
		}
		seen[w.network.Name] = true
	}
	return nil
}

// addProxy makes sure that some network redirects traffic for the transparent
// proxy. Without that, the job would run with its traffic outside the mesh.
func addProxy(wishes []wish) error {
	if slices.ContainsFunc(wishes, func(w wish) bool { return w.network.Has(proxyPlugin) && !w.Optional }) {
		return nil
	}
	i := slices.IndexFunc(wishes, func(w wish) bool { return w.Name == config.NomadBridge && !w.Optional })
	if i < 0 {
		return fmt.Errorf("the job asks for a transparent proxy, but none of its networks would set one up; add %q, or %s to a network that is not optional",
			config.NomadBridge, proxyPlugin)
	}
	var plugin config.Plugin
	err := json.Unmarshal([]byte(`{"type": "consul-cni", "log_level": "debug"}`), &plugin)
	wishes[i].network.Plugins = append(slices.Clone(wishes[i].network.Plugins), plugin)
	return err
}
