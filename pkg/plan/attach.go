package plan

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/cnimux/cnimux/pkg/config"
)

const portMappings = "portMappings"

// attach turns wishes into attachments, each with all that its plugins will be told.
func (in Input) attach(p *Plan, wishes []wish, shared Args) error {
	ports := slices.IndexFunc(wishes, func(w wish) bool {
		return slices.ContainsFunc(w.network.Plugins, func(p config.Plugin) bool { return p.Capabilities[portMappings] })
	})
	var mappings []json.RawMessage
	if json.Unmarshal(in.Config.RuntimeConfig[portMappings], &mappings) == nil && len(mappings) > 0 && ports < 0 {
		p.Warnings = append(p.Warnings, "no network declares the portMappings capability, so only a later plugin in the conflist can map ports")
	}
	for i, w := range wishes {
		a := Attachment{
			Name: w.Name, Interface: w.Interface, Network: w.network,
			DefaultRoute: w.DefaultRoute, Routes: w.Routes, IPs: w.IPs, MAC: w.MAC, Optional: w.Optional,
			Inline: w.Plugins != nil, Ports: i == ports, Cilium: isCilium(w),
			Args: childArgs(shared, w, i == 0, p.Workload),
		}
		if len(a.Args) > maxArgsSize {
			return fmt.Errorf(`%s: its CNI_ARGS would be over the limit of %d KiB; shorten the job's arguments or the meta listed in "nomad"`, a, maxArgsSize>>10)
		}
		a.Network.Plugins = make([]config.Plugin, len(w.network.Plugins))
		for k, plugin := range w.network.Plugins {
			var err error
			if a.Network.Plugins[k], err = configure(plugin, in.capabilities(a, plugin, i == 0, k == 0), cniArgs(a, plugin, p.Workload)); err != nil {
				return fmt.Errorf("%s: plugin %s: %w", a, plugin.Type, err)
			}
		}
		p.Attachments = append(p.Attachments, a)
	}
	return nil
}

func configure(plugin config.Plugin, capabilities, cniArgs map[string]any) (config.Plugin, error) {
	keys := map[string]any{}
	if len(capabilities) > 0 {
		keys["runtimeConfig"] = capabilities
	}
	if len(cniArgs) > 0 {
		keys["args"] = map[string]any{"cni": cniArgs}
	}
	if len(keys) == 0 {
		return plugin, nil
	}
	return plugin.With(keys)
}

// capabilities returns a plugin's runtimeConfig. The plugin that makes the
// interface gets ips and mac even if its file forgot to declare them.
func (in Input) capabilities(a Attachment, plugin config.Plugin, primary, first bool) map[string]any {
	given := map[string]any{}
	for name, value := range in.Config.RuntimeConfig {
		if plugin.Capabilities[name] && (name == portMappings && a.Ports || name != portMappings && primary) {
			given[name] = value
		}
	}
	for name, value := range a.addressing() {
		if first || plugin.Capabilities[name] {
			given[name] = value
		}
	}
	return given
}

func (a Attachment) addressing() map[string]any {
	keys := map[string]any{}
	if len(a.IPs) > 0 {
		keys["ips"] = a.IPs
	}
	if a.MAC != "" {
		keys["mac"] = a.MAC
	}
	return keys
}

// cniArgs returns what a plugin gets in args.cni. Labels from its own file
// stay, unless they claim an identity.
func cniArgs(a Attachment, plugin config.Plugin, w *Workload) map[string]any {
	keys := a.addressing()
	if w == nil {
		return keys
	}
	var own struct {
		Args struct{ CNI struct{ Labels Args } }
	}
	raw, _ := plugin.MarshalJSON()
	_ = json.Unmarshal(raw, &own) // labels of another shape are replaced
	keys["labels"] = append(slices.DeleteFunc(own.Args.CNI.Labels, func(l Arg) bool { return l.Key == "" || isIdentity(l.Key) }), w.identity()...)
	return keys
}
