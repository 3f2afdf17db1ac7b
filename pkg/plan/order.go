package plan

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cnimux/cnimux/pkg/config"
)

// order moves the primary to the front. The operator's entries and the job's
// are each sound alone; what remains to check is how they combine.
func order(wishes []wish) ([]wish, error) {
	if len(wishes) == 0 {
		return nil, fmt.Errorf(`no network to attach; select one with %s in the job's cni.args, or have the operator list one in "networks"`, SelectionArg)
	}
	if len(wishes) > config.MaxNetworks {
		return nil, fmt.Errorf("%d networks are over the limit of %d for one allocation; select fewer", len(wishes), config.MaxNetworks)
	}
	if a, b, twice := two(wishes, func(w wish) bool { return w.Primary }); twice {
		return nil, fmt.Errorf(`network %q cannot be primary: the operator made %q primary; drop "primary" from the job`, b.Name, a.Name)
	}
	if a, b, twice := two(wishes, ownsDefault); twice {
		return nil, fmt.Errorf(`network %q cannot have the default route: the operator gave it to %q; drop "defaultRoute" from the job`, b.Name, a.Name)
	}
	if i := slices.IndexFunc(wishes, func(w wish) bool { return w.Primary }); i > 0 {
		wishes = slices.Concat(wishes[i:i+1], wishes[:i], wishes[i+1:])
	}
	if wishes[0].Optional {
		return nil, fmt.Errorf(`network %q is first, so it is the primary, which cannot be optional; move it or drop "optional"`, wishes[0].Name)
	}
	return wishes, nil
}

// two returns the first two wishes that match, if there are as many.
func two(wishes []wish, match func(wish) bool) (a, b wish, found bool) {
	matching := slices.DeleteFunc(slices.Clone(wishes), func(w wish) bool { return !match(w) })
	if len(matching) < 2 {
		return a, b, false
	}
	return matching[0], matching[1], true
}

func ownsDefault(w wish) bool { return w.DefaultRoute != nil && *w.DefaultRoute }

// name gives every wish an interface, counting up from the runtime's name.
func name(wishes []wish, first string, inherited []string) error {
	taken := slices.Clone(inherited)
	for _, w := range wishes {
		if w.Interface == "" {
			continue
		}
		if slices.Contains(taken, w.Interface) {
			return fmt.Errorf(`network %q: interface %s is taken by another network; choose another "interface"`, w.Name, w.Interface)
		}
		taken = append(taken, w.Interface)
	}
	for i, position := 0, 0; i < len(wishes); i, position = i+1, position+1 {
		avoid := taken
		if wishes[i].Interface != "" {
			avoid = inherited
		}
		for slices.Contains(avoid, countUp(first, position)) {
			position++
		}
		if wishes[i].Interface == "" {
			wishes[i].Interface = countUp(first, position)
		}
		if len(wishes[i].Interface) > 15 {
			return errors.New(`the runtime's interface name is too long to count up from; set "interface" on each network`)
		}
	}
	return nil
}

func countUp(first string, by int) string {
	if by == 0 {
		return first
	}
	stem := strings.TrimRight(first, "0123456789")
	start, _ := strconv.Atoi(first[len(stem):]) // a name without a number counts from 0
	return stem + strconv.Itoa(start+by)
}

// rank decides whose default route wins. A job's network comes after the
// operator's even as the primary, unless the job may set defaultRoute:
// otherwise "primary" would be a way around the operator's network.
func rank(p *Plan, wishes []wish, inherited []string) {
	const explicit, cilium, earlier, listed, unprivileged = 0, 1, 2, 3, 4
	var tiers [5][]*Attachment
	p.Inherited = make([]Attachment, len(inherited))
	for i, link := range inherited {
		p.Inherited[i].Interface = link
		tiers[earlier] = append(tiers[earlier], &p.Inherited[i])
	}
	for i, w := range wishes {
		a, tier := &p.Attachments[i], unprivileged
		switch {
		case ownsDefault(w):
			tier = explicit
		case a.Cilium:
			tier = cilium
		case w.may("defaultRoute"):
			tier = listed
		}
		tiers[tier] = append(tiers[tier], a)
		p.Routed = p.Routed || w.DefaultRoute != nil || len(w.Routes) > 0
	}
	for i, a := range slices.Concat(tiers[:]...) {
		a.Rank = i
	}
	p.Routed = p.Routed || len(wishes)+len(inherited) > 1
}
