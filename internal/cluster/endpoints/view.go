package endpoints

import (
	"cmp"
	"maps"
	"slices"
	"sync"
)

// View is the directory, or some of it, at one moment. It never changes, and nor may what its methods return.
// A nil View is empty, and covers nothing.
type View struct {
	node    string          // whose own endpoints it has, whatever their scope
	covered map[folder]bool // true for one that is stale
	all     []*Endpoint     // in no order

	indexing sync.Once
	byFolder map[folder][]*Endpoint

	sorting sync.Once
	claims  []Claim // by address, and then the newest first
}

// NewView returns a view of some endpoints, which are all that there is in the covered scopes.
func NewView(covered []Scope, all ...Endpoint) *View {
	v := &View{covered: map[folder]bool{}}
	for _, scope := range covered {
		v.covered[scope.folder()] = false
	}
	for _, e := range all {
		v.all = append(v.all, &e)
	}
	return v
}

func (v *View) indexed() *View {
	if v == nil {
		return &View{}
	}
	v.indexing.Do(func() {
		v.byFolder = map[folder][]*Endpoint{}
		for _, e := range slices.SortedFunc(slices.Values(v.all), compareEndpoints) {
			lineage := e.folder().lineage()
			for _, f := range slices.Compact(lineage[:]) {
				v.byFolder[f] = append(v.byFolder[f], e)
			}
		}
	})
	return v
}

func compareEndpoints(a, b *Endpoint) int {
	if order := cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Job, b.Job)); order != 0 {
		return order
	}
	return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Index, b.Index), cmp.Compare(a.Alloc, b.Alloc))
}

func (v *View) coverage(f folder) (covered, stale bool) {
	if v == nil {
		return false, false
	}
	for _, holder := range f.lineage() {
		if stale, found := v.covered[holder]; found && !stale {
			return true, false
		} else if found {
			covered = true
		}
	}
	return covered, covered
}

// Covers reports whether the view has every endpoint of a scope, as of the last time that Nomad answered.
func (v *View) Covers(scope Scope) bool {
	covered, _ := v.coverage(scope.folder())
	return covered
}

// Fresh reports whether the view covers a scope, and Nomad still confirms it. Only then is what it lacks known not to exist.
func (v *View) Fresh(scope Scope) bool {
	covered, stale := v.coverage(scope.folder())
	return covered && !stale
}

// Stale reports whether some of what the view covers cannot be read now, or has only been read from disk.
func (v *View) Stale() bool {
	return v != nil && slices.Contains(slices.Collect(maps.Values(v.covered)), true)
}

// NodeID returns that of the node whose view this is, or "".
func (v *View) NodeID() string {
	if v == nil {
		return ""
	}
	return v.node
}

// Len returns how many endpoints the view has.
func (v *View) Len() int { return len(cmp.Or(v, &View{}).all) }

// All returns every endpoint, by namespace, job, group and index.
func (v *View) All() []*Endpoint { return v.Similar(Scope{}) }

// Select returns the endpoints of a scope, in the order of All.
func (v *View) Select(scope Scope) []*Endpoint {
	return slices.DeleteFunc(slices.Clone(v.Similar(scope)), func(e *Endpoint) bool { return !scope.Contains(e) })
}

// Similar is Select with no regard to letter case, nor to a job's punctuation and what follows a "/" in it.
// A view that covers a scope has all of these too.
func (v *View) Similar(scope Scope) []*Endpoint { return v.indexed().byFolder[scope.folder()] }

// Find returns an allocation's endpoint, or nil.
func (v *View) Find(alloc string) *Endpoint {
	if v == nil {
		return nil
	} else if i := slices.IndexFunc(v.all, func(e *Endpoint) bool { return e.Alloc == alloc }); i >= 0 {
		return v.all[i]
	}
	return nil
}

// With returns the view with one more endpoint, in place of any that the allocation had.
func (v *View) With(e Endpoint) *View {
	v = cmp.Or(v, &View{})
	others := slices.DeleteFunc(slices.Clone(v.all), func(other *Endpoint) bool { return other.Alloc == e.Alloc })
	return &View{node: v.node, covered: v.covered, all: append(others, &e)}
}

// WithNodes returns the view with NodeDown and Ready set by each node's status, which were read after the view.
func (v *View) WithNodes(statuses map[string]string) *View {
	v = cmp.Or(v, &View{})
	marked := &View{node: v.node, covered: v.covered}
	for _, e := range v.all {
		marked.all = append(marked.all, e.on(statuses[e.NodeID]))
	}
	return marked
}

// on returns the endpoint as it is on a node with a status, which is "" if Nomad has forgotten the node.
func (e *Endpoint) on(status string) *Endpoint {
	if status == "ready" || status == "initializing" {
		return e
	}
	down := *e
	down.NodeDown, down.Ready = true, false
	return &down
}
