package enforce

import (
	"context"
	"reflect"
	"runtime/debug"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/attach/record"
	"github.com/cnimux/cnimux/internal/attach/step"
	"github.com/cnimux/cnimux/internal/cni"
	"github.com/cnimux/cnimux/internal/policy/rules"
	"github.com/cnimux/cnimux/pkg/config"
)

// ReadAhead reads the peers, and has the whole process collect garbage less often.
func (s Step) ReadAhead(cfg *config.Config) step.Step {
	if cfg.Policy != nil {
		debug.SetGCPercent(200) // a thousand peers would bring on a collection, which would free next to nothing
		s.ahead = make(chan savedView, 1)
		go func() { s.ahead <- readView(record.Store(cfg.StateDir)) }()
	}
	return s
}

// peers reads them again if the agent has saved others, as Nomad may have taken long to answer.
func (s Step) peers(store record.Store) savedView {
	if s.ahead != nil {
		if read := <-s.ahead; read.current(store) {
			return read
		}
	}
	return readView(store)
}

// Begin puts the rules in, and the peers that they admit follow while the plugins run. The allocation's own addresses
// are not known yet. Nothing from or to those is judged, as it goes by lo, and the agent adds them.
func (s Step) Begin(al *step.Allocation) (*step.Early, error) {
	if al.Policy == nil {
		return nil, nil
	}
	// Whoever still writes for an earlier record must be done, as nothing is read back from here on.
	unlock, err := Lock(context.Background(), al.Store, al.Key)
	if err != nil {
		return nil, err
	}
	defer unlock()
	e := &early{al: al, peers: s.peers(al.Store)}
	if e.cluster, e.in, err = inputOnDisk(al.Store, al.Record, false); err != nil {
		return nil, err
	}
	if e.in.View, err = e.peers.seenBy(al.Store, e.in.Self); err != nil {
		return nil, err
	}
	if e.set, err = rules.Compile(e.in); err != nil {
		return nil, cni.Coded(types.ErrInvalidNetworkConfig, err)
	}
	e.written = &Tables{filter: e.set.Outline()}
	_, err = e.written.Write(al.Sandbox, nil)
	return &step.Early{Meanwhile: e.complete, Finish: e.finish}, err
}

// early is what one ADD has done ahead.
type early struct {
	al      *step.Allocation
	cluster *Cluster
	in      rules.Input
	peers   savedView
	set     *rules.Set
	written *Tables
	done    bool // the sandbox has its peers, and the node its table
}

func (e *early) complete(context.Context) error {
	whole := &Tables{filter: e.set.Table()}
	_, err := whole.Write(e.al.Sandbox, e.written)
	if err == nil {
		e.written = whole
		_, err = e.cluster.ApplyHost()
	}
	e.done = err == nil
	return err
}

// finish adds the check of the links' sources, unless something has changed meanwhile and the rules must follow.
func (e *early) finish(ctx context.Context) error {
	al := e.al
	c, in, err := inputOnDisk(al.Store, al.Record, false)
	if err != nil || !e.done || !e.peers.current(al.Store) ||
		!reflect.DeepEqual(c, e.cluster) || !slices.Equal(in.Host, e.in.Host) || !agentRuns() {
		return install(ctx, al, e.written)
	}
	sources, err := sourcesFor(al.Sandbox, in)
	if err == nil {
		_, err = (&Tables{sources: sources}).Write(al.Sandbox, nil)
	}
	return err
}
