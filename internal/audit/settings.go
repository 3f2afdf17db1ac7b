package audit

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cnimux/cnimux/internal/catalog"
	"github.com/cnimux/cnimux/pkg/config"
)

// This file checks the reference plugins' settings that operators edit most.
// Any other setting is the plugin's to judge, at ADD.

// spot is a place in a file at which to report.
type spot struct {
	report *Report
	file   *catalog.File
	at     []string
}

func (s spot) to(steps ...any) spot {
	s.at = slices.Clone(s.at)
	for _, step := range steps {
		s.at = append(s.at, fmt.Sprint(step))
	}
	return s
}

func (s spot) add(severity string, err error) { s.report.add(severity, s.file, s.at, err) }

// checkNetwork checks the chain that a file defines, as a list or as one plugin.
func (r *Report) checkNetwork(file *catalog.File, network config.Network) {
	if root := (spot{r, file, nil}); file.IsPlugin() {
		root.checkPlugin(network.Plugins[0], true)
	} else {
		root.checkChain(network.Plugins)
	}
}

func (s spot) checkChain(plugins []config.Plugin) {
	for i, plugin := range plugins {
		s.to("plugins", i).checkPlugin(plugin, i == 0)
	}
}

func (s spot) checkPlugin(plugin config.Plugin, first bool) {
	// Later in a chain, ipvlan takes the interface that was made before it.
	if (plugin.Type == "macvlan" || plugin.Type == "ipvlan" && first) && plugin.Setting("master") == "" {
		s.add(Warning, errors.New(plugin.Type+` has no "master", so it joins the device of the host's default route; name the device that you mean`))
	}
	if plugin.IPAM != "host-local" {
		return
	}
	var conf struct {
		IPAM struct {
			pool
			Ranges [][]pool
		}
	}
	raw, _ := plugin.MarshalJSON()
	if json.Unmarshal(raw, &conf) != nil {
		s.to("ipam").add(Error, errors.New(`host-local takes addresses as strings, and "ranges" as a list of lists, such as [[{"subnet": "10.0.0.0/24"}]]`))
		return
	}
	if conf.IPAM.Subnet != "" {
		s.to("ipam").checkPool(conf.IPAM.pool)
	} else if len(conf.IPAM.Ranges) == 0 && !plugin.Capabilities["ipRanges"] {
		s.to("ipam").add(Error, errors.New(`host-local has no addresses to give; set "subnet" or "ranges"`))
	}
	for i, set := range conf.IPAM.Ranges {
		for k, p := range set {
			s.to("ipam", "ranges", i, k).checkPool(p)
		}
	}
}

// pool is one of host-local's ranges.
type pool struct{ Subnet, Gateway, RangeStart, RangeEnd string }

func (s spot) checkPool(p pool) {
	subnet, err := netip.ParsePrefix(p.Subnet)
	switch {
	case err != nil:
		err = fmt.Errorf(`"subnet" must be a prefix such as "10.0.0.0/24", not %.80q`, p.Subnet)
	case subnet != subnet.Masked():
		err = fmt.Errorf("the subnet %s has host bits set; write %s", subnet, subnet.Masked())
	case subnet.Bits() > subnet.Addr().BitLen()-2:
		err = fmt.Errorf("the subnet %s is too small for host-local; give it at least four addresses", subnet)
	}
	if err != nil {
		s.to("subnet").add(Error, err)
		return
	}
	for _, key := range []struct{ name, value, severity string }{
		{"gateway", p.Gateway, Warning}, // only newer versions refuse it
		{"rangeStart", p.RangeStart, Error},
		{"rangeEnd", p.RangeEnd, Error},
	} {
		if address, _ := netip.ParseAddr(key.value); key.value != "" && !subnet.Contains(address) {
			s.to(key.name).add(key.severity, fmt.Errorf("%q is %.80q; give an address in %s", key.name, key.value, subnet))
		}
	}
}
