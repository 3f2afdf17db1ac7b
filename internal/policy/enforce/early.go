package enforce

import (
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/attach/step"
	"github.com/cnimux/cnimux/internal/cluster/endpoints"
	"github.com/cnimux/cnimux/internal/cni"
	"github.com/cnimux/cnimux/internal/policy/rules"
)

// Begin puts the rules in. They leave out the allocation's own addresses, which are not known yet.
// Nothing from or to those is judged, as it goes by lo, and the agent adds them.
func (Step) Begin(al *step.Allocation) (*step.Early, error) {
	if al.Policy == nil {
		return nil, nil
	}
	// Whoever still writes for an earlier record must be done, as nothing is read back from here on.
	unlock, err := Lock(context.Background(), al.Store, al.Key)
	if err != nil {
		return nil, err
	}
	defer unlock()
	e := &early{al: al, peersOf: endpoints.Saved(string(al.Store))}
	if e.cluster, e.in, err = inputOnDisk(al.Store, al.Record, true); err != nil {
		return nil, err
	}
	set, err := rules.Compile(e.in)
	if err != nil {
		return nil, cni.Coded(types.ErrInvalidNetworkConfig, err)
	}
	_, err = (&Tables{filter: set.Table()}).Write(al.Sandbox, nil)
	return &step.Early{Meanwhile: e.applyHost, Finish: e.finish}, err
}

// early is what one ADD has done ahead.
type early struct {
	al      *step.Allocation
	cluster *Cluster
	in      rules.Input
	peersOf time.Time // when the view was saved whose peers the sandbox has
	onHost  bool      // the node has its table
}

func (e *early) applyHost(context.Context) error {
	_, err := e.cluster.ApplyHost()
	e.onHost = err == nil
	return err
}

// finish adds the check of the links' sources, unless something has changed meanwhile and all must be done again.
func (e *early) finish(ctx context.Context) error {
	al := e.al
	c, in, err := inputOnDisk(al.Store, al.Record, false)
	if err != nil || !e.onHost || !e.peersOf.Equal(endpoints.Saved(string(al.Store))) ||
		!reflect.DeepEqual(c, e.cluster) || !slices.Equal(in.Host, e.in.Host) || !agentRuns() {
		return install(ctx, al)
	}
	sources, err := sourcesFor(al.Sandbox, in)
	if err == nil {
		_, err = (&Tables{sources: sources}).Write(al.Sandbox, nil)
	}
	return err
}
