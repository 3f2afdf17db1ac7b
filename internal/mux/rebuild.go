package mux

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/cnimux/cnimux/internal/catalog"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/internal/text"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
)

// rebuild guesses a lost record from the config and the namespace. loadErr is
// why the record is unusable, or nil if there is none, as after a failed ADD.
func (c *Call) rebuild(loadErr error) *record.Record {
	var id sandbox.ID
	if unusable, ok := errors.AsType[*record.Unusable](loadErr); ok {
		c.Log.Warn("going by the config instead of the record", "error", loadErr)
		id = unusable.Namespace
	}
	ns := id.Find(c.Netns)
	if ns == nil && id.Inode == 0 {
		if ns, _ = sandbox.Open(c.Netns); ns != nil {
			id = ns.ID
		}
	}
	defer ns.Close()
	return c.spare(c.newRecord(c.guess(c.knownLinks(ns)), id), loadErr != nil)
}

// offline returns the config as it would be if no decision needed Nomad.
func (c *Call) offline() *config.Config {
	cfg := *c.Config
	cfg.Nomad, cfg.Cilium.Labels, cfg.Selectable = nil, config.LabelsOff, slices.Clone(cfg.Selectable)
	for i := range cfg.Selectable {
		cfg.Selectable[i].Namespaces = nil
	}
	return &cfg
}

// guess plans as ADD would have, passing over whatever would now make it refuse.
func (c *Call) guess(links map[string][]netip.Prefix) *plan.Plan {
	args, _ := plan.ParseArgs(c.Args)
	networks, cfg := c.Catalog(), c.offline()
	find := func(name string) (config.Network, error) {
		network, _ := networks.Find(name) // with no plugins, it only holds its place
		return network, nil
	}
	_, selected := args.Get(plan.SelectionArg)
	cfg.Networks = place(cfg.Networks, links, find)
	if !selected && len(links) > 0 {
		extra := place(Selectable(cfg, networks), links, find)
		cfg.Networks = append(cfg.Networks, slices.DeleteFunc(extra, func(e config.Entry) bool { return e.Interface == "" })...)
	}
	for _, args := range []plan.Args{args, nil} {
		if p, err := plan.Build(plan.Input{Config: cfg, Interface: c.Interface, Args: args, Find: find}); err == nil {
			p.Attachments = slices.DeleteFunc(p.Attachments, func(a plan.Attachment) bool { return len(a.Network.Plugins) == 0 })
			return p
		}
	}
	return &plan.Plan{}
}

// knownLinks returns the addresses of each link, by the runtime's cached
// result and by the kernel.
func (c *Call) knownLinks(ns *sandbox.Sandbox) map[string][]netip.Prefix {
	links := map[string][]netip.Prefix{}
	if prev, _ := c.prevResult(); prev != nil {
		for _, ip := range prev.IPs {
			if i := ip.Interface; i != nil && *i >= 0 && *i < len(prev.Interfaces) {
				links[prev.Interfaces[*i].Name] = []netip.Prefix{sandbox.Prefix(ip.Address)}
			}
		}
	}
	if ns != nil {
		maps.Copy(links, linksIn(ns))
	}
	return links
}

// place gives each entry the link that has an address in its subnets, and
// takes that link out of links. A job's choices move interfaces about, and
// Nomad does not repeat them at DEL.
func place(entries []config.Entry, links map[string][]netip.Prefix, find func(string) (config.Network, error)) []config.Entry {
	entries = slices.Clone(entries)
	for i, e := range entries {
		entries[i].Optional = false
		network := config.Network{Plugins: e.Plugins}
		if e.Plugins == nil {
			network, _ = find(e.Name)
		}
		for _, name := range slices.Sorted(maps.Keys(links)) {
			if entries[i].Interface == "" && overlap(network.Subnets(), links[name]) {
				entries[i].Interface = name
			}
		}
		delete(links, entries[i].Interface)
	}
	return entries
}

// Selectable returns an entry for each installed network that some job may choose.
func Selectable(cfg *config.Config, networks *catalog.Catalog) []config.Entry {
	var entries []config.Entry
	for _, name := range networks.Names() {
		if slices.ContainsFunc(cfg.Selectable, func(s config.Selectable) bool { return text.Matches(name, s.Name) }) {
			entries = append(entries, config.Entry{Name: name})
		}
	}
	return entries
}
