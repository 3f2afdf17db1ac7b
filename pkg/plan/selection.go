package plan

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cnimux/cnimux/internal/text"
	"github.com/cnimux/cnimux/pkg/config"
)

const (
	// SelectionArg is the key in CNI_ARGS by which a job selects networks.
	SelectionArg = "CNIMUX_NETWORKS"
	// SelectionMeta is the meta key by which a job selects networks.
	SelectionMeta = "cnimux.networks"
)

// gather returns the operator's entries, then the job's, and the arguments
// that all of them share.
func (in Input) gather() ([]wish, Args, error) {
	var wishes []wish
	for _, e := range in.Config.Networks {
		wishes = append(wishes, wish{Entry: e})
	}
	shared, fromBlocks, err := in.splitBlocks()
	if err != nil {
		return nil, nil, err
	}
	selected, err := in.selection(fromBlocks)
	if err != nil {
		return nil, nil, err
	}
	for _, e := range selected {
		w, err := in.authorize(e)
		if err != nil {
			return nil, nil, err
		}
		wishes = append(wishes, w)
	}
	return wishes, shared, nil
}

// selection returns the entries of the first way of selecting that is present.
func (in Input) selection(fromBlocks []config.Entry) ([]config.Entry, error) {
	source := SelectionArg
	selection, present := in.Args.Get(SelectionArg)
	if !present && in.Config.Nomad != nil {
		source = "meta " + SelectionMeta
		selection, present = in.Workload.Meta[SelectionMeta]
	}
	if !present {
		return fromBlocks, nil
	}
	entries, err := config.ParseSelection(selection)
	if err != nil {
		return nil, fmt.Errorf("the job's %s: %w", source, err)
	}
	return entries, nil
}

// authorize checks a job's entry against selectable. Where several rules
// match, the job gets what any of them allows.
func (in Input) authorize(e config.Entry) (wish, error) {
	w := wish{Entry: e, byJob: true}
	var named, admitted bool
	for _, rule := range in.Config.Selectable {
		if !text.Matches(e.Name, rule.Name) {
			continue
		}
		named = true
		if rule.Namespaces != nil && in.Workload == nil {
			return w, ErrNeedWorkload
		}
		if in.admits(rule) {
			admitted, w.allowed = true, append(w.allowed, rule.Allow...)
		}
	}
	switch {
	case !named:
		return w, fmt.Errorf(`network %q is not selectable%s; the operator would have to add {"name": %[1]q} to "selectable"`, e.Name, in.suggest(e.Name))
	case !admitted:
		return w, fmt.Errorf(`network %q is not selectable from namespace %q; the operator would have to add it to "namespaces" in "selectable"`,
			e.Name, in.Workload.Namespace)
	}
	return w, w.authorizeKeys()
}

// admits reports whether a rule is known to be open to the job's namespace.
func (in Input) admits(rule config.Selectable) bool {
	return rule.Namespaces == nil || in.Workload != nil && text.Matches(in.Workload.Namespace, rule.Namespaces...)
}

// suggest names a network that the job may have meant. It gives away none that
// is closed to the job's namespace.
func (in Input) suggest(name string) string {
	var open []string
	for _, rule := range in.Config.Selectable {
		if in.admits(rule) && !strings.ContainsAny(rule.Name, `*?[\`) {
			open = append(open, rule.Name)
		}
	}
	if nearest, near := text.Nearest(name, open); near {
		return fmt.Sprintf(" (did you mean %q?)", nearest)
	}
	return ""
}

func (w wish) authorizeKeys() error {
	for _, key := range []struct {
		name string
		set  bool
	}{{"ips", len(w.IPs) > 0}, {"mac", w.MAC != ""}, {"defaultRoute", w.DefaultRoute != nil}, {"routes", len(w.Routes) > 0}} {
		if key.set && !w.may(key.name) {
			return w.refuse(key.name, key.name)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(w.Args)) {
		if isIdentity(key) || key == proxyArg {
			return fmt.Errorf("network %q: a job cannot set the identity argument %q; remove it", w.Name, key)
		}
		if needed := keyFor(key); !w.may(needed) {
			return w.refuse(fmt.Sprintf("the argument %q", key), needed)
		}
	}
	return nil
}

// authorizeAddressArgs covers IP= and its like, which reach the primary
// without being in its entry.
func authorizeAddressArgs(primary wish, shared Args) error {
	for _, arg := range shared {
		if needed, isAddress := addressArgs[arg.Key]; isAddress && !primary.may(needed) {
			return primary.refuse(fmt.Sprintf("the argument %q", arg.Key), needed)
		}
	}
	return nil
}

// keyFor returns the entry key whose permission covers an argument.
func keyFor(arg string) string {
	if key, isAddress := addressArgs[arg]; isAddress {
		return key
	}
	return "args"
}

func (w wish) refuse(what, key string) error {
	return fmt.Errorf(`network %q: a job may not set %s; the operator would have to add %q to "allow" in "selectable"`, w.Name, what, key)
}
