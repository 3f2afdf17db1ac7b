package audit

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"github.com/cnimux/cnimux/internal/catalog"
	"github.com/cnimux/cnimux/internal/text"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
)

// This file warns of what ADD accepts but Nomad, or a job, turns into trouble.

// offered reports whether Nomad would read the file and offer it to jobs.
func offered(file *catalog.File) bool {
	dir, _ := filepath.Abs(filepath.Dir(file.Path))
	return filepath.Base(dir) != catalog.ChildDir
}

func (r *Report) warnOfOffered(file *catalog.File) {
	if why := nomadRefuses(file); why != "" {
		r.add(Warning, file, nil, errors.New("this file would stop the Nomad client from starting: "+why))
	}
	if file.Name != strings.ToLower(file.Name) {
		r.add(Warning, file, []string{"name"}, fmt.Errorf("Nomad cannot use a network with a capital in its name; call it %q", strings.ToLower(file.Name))) //nolint:staticcheck // a proper name
	}
}

// nomadRefuses reads a file as Nomad does: with libcni, and by its extension.
func nomadRefuses(file *catalog.File) string {
	if file.Err != nil {
		return "mend it, or move it out of the folder"
	}
	if file.Lax {
		return "save it as plain UTF-8 JSON, with no byte-order mark, comment or trailing comma"
	}
	_, listErr := libcni.NetworkConfFromFile(file.Path)
	_, pluginErr := libcni.NetworkPluginConfFromBytes(file.Text)
	switch isList := filepath.Ext(file.Path) == ".conflist"; {
	case isList && listErr == nil, !isList && pluginErr == nil:
		return ""
	case listErr == nil:
		return "it holds a list of plugins, so its name must end in .conflist"
	case pluginErr == nil:
		return "it holds one plugin, so its name must end in .conf"
	}
	return listErr.Error()
}

func (r *Report) warnOfUse(u Use, members []member) {
	switch at := []string{"cniVersion"}; u.Outer.CNIVersion {
	case "0.4.0", "1.0.0":
	case "1.1.0":
		r.add(Warning, u.File, at, errors.New(`cniVersion 1.1.0 fails on older Nomad versions, such as 1.6; use "1.0.0"`))
	default:
		r.add(Warning, u.File, at, fmt.Errorf(`cniVersion %s has no CHECK, so Nomad kills the allocations when its client restarts; use "1.0.0"`, u.Outer.CNIVersion))
	}
	if len(u.Config.Selectable) > 0 && u.Config.Nomad == nil {
		r.add(Note, u.File, u.place("selectable"), fmt.Errorf(
			`jobs can select only with %s in cni.args; selecting by meta or by further network blocks needs the "nomad" key`, plan.SelectionArg))
	}
	r.warnOfPorts(u, members)
	r.warnOfOverlaps(u, members)
	for i, rule := range u.Config.Selectable {
		r.warnOfRule(u, rule, u.place("selectable", fmt.Sprint(i)))
	}
}

func mapsPorts(network config.Network) bool {
	return slices.ContainsFunc(network.Plugins, func(p config.Plugin) bool { return p.Type != config.Type && p.Capabilities["portMappings"] })
}

func (r *Report) warnOfPorts(u Use, members []member) {
	declared := u.Config.Capabilities["portMappings"]
	mapped := slices.ContainsFunc(members, func(m member) bool { return m.err != nil || mapsPorts(m.network) })
	switch {
	case mapsPorts(u.Outer):
	case !declared && !mapped:
		r.add(Note, u.File, u.place(), errors.New(
			`portMappings is not declared, here or by a network; if jobs map ports, add "capabilities": {"portMappings": true} and nomad-bridge`))
	case !declared:
		r.add(Warning, u.File, u.place(), errors.New(`portMappings is not declared, so jobs' ports are not mapped; add "capabilities": {"portMappings": true}`))
	case !mapped:
		r.add(Warning, u.File, u.place("capabilities"), errors.New(
			"no network declares portMappings, so jobs' ports are not mapped; add nomad-bridge, or portmap with that capability to a network"))
	}
}

func (r *Report) warnOfOverlaps(u Use, members []member) {
	for i, m := range members {
		for _, earlier := range members[:i] {
			for _, subnet := range m.subnets {
				if k := slices.IndexFunc(earlier.subnets, subnet.Overlaps); k >= 0 && earlier.Name != m.Name {
					r.add(Warning, u.File, u.place(m.at...), fmt.Errorf("the subnet %s of %q overlaps %s of %q; give each network its own",
						subnet, m.Name, earlier.subnets[k], earlier.Name))
				}
			}
		}
	}
}

func (r *Report) warnOfRule(u Use, rule config.Selectable, at []string) {
	if rule.Name != "" && !slices.ContainsFunc(u.Catalog.Names(), func(name string) bool { return text.Matches(name, rule.Name) }) {
		r.add(Note, u.File, at, fmt.Errorf("no network matches %q yet", rule.Name))
	}
	for _, file := range u.Catalog.Files() {
		if file.Err == nil && offered(file) && file.Name != u.Outer.Name && text.Matches(file.Name, rule.Name) {
			r.add(Warning, u.File, at, fmt.Errorf(`any job can reach %q directly as "cni/%[1]s", past this rule; move %s into %s`,
				file.Name, file.Path, filepath.Join(filepath.Dir(file.Path), catalog.ChildDir)))
		}
	}
}
