package plan

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// name gives every network an interface, counting up from the runtime's name.
func (in Input) name(p *Plan, requested []requestedNetwork) ([]requestedNetwork, error) {
	if err := in.protectPrimary(requested); err != nil {
		return nil, err
	}
	reserved := slices.Clone(in.Inherited)
	for _, n := range requested {
		if n.Interface != "" {
			reserved = append(reserved, n.Interface)
		}
	}
	position := 0
	for i, n := range requested {
		if n.Interface != "" {
			position = in.nextFree(position, in.Inherited) + 1
			continue
		}
		position = in.nextFree(position, reserved)
		if requested[i].Interface = countUp(in.Interface, position); len(requested[i].Interface) > 15 {
			return nil, errors.New(`the runtime's interface name is too long to count up from; set "interface" on each network`)
		}
		position++
	}
	var named []string
	return p.keep(requested, func(n *requestedNetwork) error {
		switch {
		case slices.Contains(in.Inherited, n.Interface), slices.Contains(named, n.Interface):
			return fmt.Errorf(`interface %s is taken by another network; choose another "interface"`, n.Interface)
		case slices.Contains(in.Links, n.Interface):
			return errors.New(`the namespace already has an interface of that name; choose another with "interface"`)
		}
		named = append(named, n.Interface)
		return nil
	})
}

// protectPrimary keeps a job from taking the name that is the primary's due:
// later plugins in the conflist, such as a rate limit, work on that interface.
func (in Input) protectPrimary(requested []requestedNetwork) error {
	due := countUp(in.Interface, in.nextFree(0, in.Inherited))
	for _, n := range requested[1:] {
		if n.byJob && n.Interface == due && !requested[0].byJob {
			return fmt.Errorf(`network %q: interface %s is kept for the primary network, %q; choose another "interface"`,
				n.Name, due, requested[0].Name)
		}
	}
	return nil
}

func (in Input) nextFree(position int, taken []string) int {
	for slices.Contains(taken, countUp(in.Interface, position)) {
		position++
	}
	return position
}

func countUp(first string, by int) string {
	if by == 0 {
		return first
	}
	stem := strings.TrimRight(first, "0123456789")
	start, _ := strconv.Atoi(first[len(stem):]) // a name without a number counts from 0
	return stem + strconv.Itoa(start+by)
}
