package config

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/containernetworking/cni/pkg/utils"
	"github.com/containernetworking/cni/pkg/version"
)

// restricted are the entry keys that a job may set only where allow lists them.
var restricted = []string{"ips", "mac", "defaultRoute", "routes", "args", "hostAccess", "ports"}

func (f *faults) checkConfig(c *Config) {
	f.checkEntries(place{"networks"}, c.Networks)
	for i, s := range c.Selectable {
		f.checkSelectable(place{"selectable"}.to(i), s)
	}
	for i, dir := range c.ConfDir {
		f.checkPath(place{"confDir"}.to(i), dir)
	}
	for i, dir := range c.AllocDir {
		f.checkPath(place{"allocDir"}.to(i), dir)
	}
	f.checkGlobs(place{"jobArgs"}, c.JobArgs...)
	f.checkPath(place{"stateDir"}, c.StateDir)
	f.checkPath(place{"logFile"}, c.LogFile)
	f.checkChoice(place{"logLevel"}, c.LogLevel, "debug", "info", "warn", "error")
	f.checkChoice(place{"cilium", "labels"}, c.Cilium.Labels, LabelsNomad, LabelsNetreap, LabelsOff)
	f.checkPath(place{"cilium", "socket"}, c.Cilium.Socket)
	f.checkName(place{"cilium", "cluster"}, c.Cilium.Cluster)
	f.checkBridge(place{"bridge"}, c.Bridge)
	if c.Nomad != nil {
		f.checkNomad(place{"nomad"}, c.Nomad)
	}
	if len(c.Networks)+len(c.Selectable) == 0 && len(*f) == 0 {
		f.add(place{"networks"}, `no network is listed; name at least one here or in "selectable"`)
	}
}

func (f *faults) checkEntries(at place, entries []Entry) {
	claimed := map[string]string{}
	claim := func(at place, what, name string) {
		if other, taken := claimed[what]; taken {
			f.add(at, "%s is claimed by both %q and %q; keep one", what, other, name)
		}
		claimed[what] = name
	}
	for i, e := range entries {
		at := at.to(i)
		f.checkEntry(at, e)
		if e.Primary {
			claim(at.to("primary"), "primary", e.Name)
		}
		if e.DefaultRoute != nil && *e.DefaultRoute {
			claim(at.to("defaultRoute"), "defaultRoute", e.Name)
		}
		if e.Ports {
			claim(at.to("ports"), "ports", e.Name)
		}
		if e.Interface != "" {
			claim(at.to("interface"), "interface "+e.Interface, e.Name)
		}
	}
}

func (f *faults) checkEntry(at place, e Entry) {
	f.checkName(at.to("name"), e.Name)
	f.checkInline(at, e)
	if e.Interface != "" {
		f.checkInterface(at.to("interface"), e.Interface)
	}
	if e.Primary && e.Optional {
		f.add(at.to("optional"), "the primary network cannot be optional; drop one of the two keys")
	}
	for i, route := range e.Routes {
		if route.Bits() <= 0 {
			f.add(at.to("routes").to(i), `must be a prefix other than the default route; for that, set "defaultRoute": true`)
		}
	}
	for i, ip := range e.IPs {
		address, err := netip.ParseAddr(ip)
		if _, notPrefix := netip.ParsePrefix(ip); notPrefix != nil && (err != nil || address.Zone() != "") {
			f.add(at.to("ips").to(i), `%.80q is not an address such as "10.0.0.5" or "10.0.0.5/24"`, ip)
		}
	}
	if e.MAC != "" && e.MAC != StableMAC {
		if _, err := ParseMAC(e.MAC); err != nil {
			f.add(at.to("mac"), "%v", err)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(e.Args)) {
		if key == "" || strings.ContainsAny(key, ";=") || strings.ContainsFunc(key, unicode.IsControl) {
			f.add(at.to("args"), `%.80q cannot be a key in CNI_ARGS; leave out ";", "=" and control characters`, key)
		}
	}
}

// ParseMAC reads a MAC address, and refuses one that no interface can have.
func ParseMAC(text string) (net.HardwareAddr, error) {
	mac, err := net.ParseMAC(text)
	switch {
	case err != nil:
		return nil, fmt.Errorf(`%.80q is not a MAC address such as "02:00:00:00:00:01"`, text)
	case len(mac) == 6 && mac[0]&1 == 1:
		return nil, fmt.Errorf(`%s is a multicast MAC address; make its first byte even, as in "02:00:00:00:00:01"`, mac)
	case slices.Max(mac) == 0:
		return nil, fmt.Errorf(`%s is the zero MAC address; give one such as "02:00:00:00:00:01"`, mac)
	}
	return mac, nil
}

func (f *faults) checkInline(at place, e Entry) {
	switch {
	case e.Plugins == nil && e.CNIVersion != "":
		f.add(at.to("cniVersion"), `goes only with "plugins"; a network file gives its own version`)
	case e.Plugins != nil && len(e.Plugins) == 0:
		f.add(at.to("plugins"), "the list is empty; name at least one plugin")
	case e.Plugins != nil && e.Name == NomadBridge:
		f.add(at.to("name"), "%q is built in; give the inline network another name", e.Name)
	case e.CNIVersion != "":
		f.checkChoice(at.to("cniVersion"), e.CNIVersion, version.All.SupportedVersions()...)
	}
	for i, plugin := range e.Plugins {
		if plugin.Type == "" {
			f.add(at.to("plugins").to(i), `a plugin must be an object with a "type"`)
		}
	}
}

func (f *faults) checkName(at place, name string) {
	if name == "" {
		f.add(at, "a name is required")
	} else if utils.ValidateNetworkName(name) != nil {
		f.add(at, `%.80q is not a valid name; start with a letter or digit, and use only those, "_", "." and "-"`, name)
	}
}

// checkInterface is stricter than the kernel, which would expand "%d" and
// accept bytes that mean something to a terminal.
func (f *faults) checkInterface(at place, name string) {
	if len(name) > 15 || utils.ValidateNetworkName(name) != nil || slices.Contains([]string{"lo", "all", "default"}, name) {
		f.add(at, `%.80q is not a usable interface name; `+
			`use up to 15 letters, digits, "_", "." and "-", and not lo, all or default`, name)
	}
}

func (f *faults) checkSelectable(at place, s Selectable) {
	if s.Name == "" {
		f.add(at.to("name"), `a name or a glob such as "vlan*" is required`)
	}
	f.checkGlobs(at.to("name"), s.Name)
	f.checkGlobs(at.to("namespaces"), s.Namespaces...)
	if s.Namespaces != nil && len(s.Namespaces) == 0 {
		f.add(at.to("namespaces"), "the list is empty; name a namespace, or drop the key to allow all")
	}
	f.checkGlobs(at.to("jobs"), s.Jobs...)
	if s.Jobs != nil && len(s.Jobs) == 0 {
		f.add(at.to("jobs"), "the list is empty; name a job, or drop the key to allow all")
	}
	for i, key := range s.Allow {
		// Listing a key that every job may set does no harm.
		if !slices.Contains([]string{"interface", "primary", "optional", "dns"}, key) {
			f.checkChoice(at.to("allow").to(i), key, restricted...)
		}
	}
}

func (f *faults) checkGlobs(at place, globs ...string) {
	for _, glob := range globs {
		if _, err := path.Match(glob, ""); err != nil {
			f.add(at, `%q is not a valid glob; close the "[" or escape it`, glob)
		}
	}
}

func (f *faults) checkNomad(at place, n *Nomad) {
	address, err := url.Parse(n.Address)
	if n.Address != "" && (err != nil || !slices.Contains([]string{"http", "https", "unix"}, address.Scheme)) {
		f.add(at.to("address"), `must be a URL such as "https://127.0.0.1:4646"`)
	}
	f.checkPath(at.to("tokenFile"), n.TokenFile)
	f.checkPath(at.to("caCert"), n.CACert)
	f.checkPath(at.to("clientCert"), n.ClientCert)
	f.checkPath(at.to("clientKey"), n.ClientKey)
	f.checkGlobs(at.to("meta"), n.Meta...)
	foreign := func(r rune) bool {
		return r > unicode.MaxASCII || !unicode.IsLetter(r) && !unicode.IsDigit(r) && r != '-'
	}
	if len(n.VariablesNamespace) > 128 || strings.ContainsFunc(n.VariablesNamespace, foreign) {
		f.add(at.to("variablesNamespace"), `must be the name of a Nomad namespace: up to 128 letters, digits and "-"`)
	}
}

func (f *faults) checkBridge(at place, b Bridge) {
	f.checkInterface(at.to("name"), b.Name)
	f.checkPath(at.to("dataDir"), b.DataDir)
	if !b.Subnet.Addr().Is4() || b.Subnet != b.Subnet.Masked() {
		f.add(at.to("subnet"), `must be an IPv4 subnet such as "172.26.64.0/20", with no host bits set`)
	}
	if b.SubnetIPv6.IsValid() && (!b.SubnetIPv6.Addr().Is6() || b.SubnetIPv6 != b.SubnetIPv6.Masked()) {
		f.add(at.to("subnetIPv6"), `must be an IPv6 subnet such as "fd00:a110::/64", with no host bits set`)
	}
	if b.MTU != 0 && (b.MTU < 68 || b.MTU > 65535) {
		f.add(at.to("mtu"), "must be from 68 to 65535, not %d", b.MTU)
	}
}

// checkPath does not repeat the value, which may be a token in the wrong key.
func (f *faults) checkPath(at place, name string) {
	if name != "" && !path.IsAbs(name) {
		f.add(at, `must be an absolute path, starting with "/"`)
	}
}

func (f *faults) checkChoice(at place, value string, choices ...string) {
	if !slices.Contains(choices, value) {
		f.add(at, "must be one of %s, not %.80q", strings.Join(choices, ", "), value)
	}
}

// Validate checks an entry that did not come from Parse or ParseSelection.
func (e Entry) Validate() error {
	var found faults
	found.checkEntry(nil, e)
	return found.join()
}
