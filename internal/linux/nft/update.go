package nft

import "slices"

// Update is Apply for a caller that knows which table the kernel was last given. Where the two differ only in elements,
// and in chains that were empty, it does not read the kernel's, which takes far longer than writing a few.
func (ns Namespace) Update(last, t Table) (changed bool, err error) {
	d := t.driftOf(&last)
	if d.None() {
		return false, nil
	}
	rewrites := slices.ContainsFunc(last.Chains, func(c Chain) bool {
		return c.Rules != nil && slices.ContainsFunc(d.Chains, c.declaredAs)
	})
	if !d.whole && !rewrites && ns.commit(t.begin().mend(d)) == nil {
		return true, nil
	}
	return ns.Apply(t)
}
