package enforce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sync/errgroup"

	"github.com/cnimux/cnimux/internal/attach/record"
	"github.com/cnimux/cnimux/internal/attach/step"
	"github.com/cnimux/cnimux/internal/cni"
	"github.com/cnimux/cnimux/internal/linux/host"
	"github.com/cnimux/cnimux/internal/linux/nft"
	"github.com/cnimux/cnimux/internal/linux/sandbox"
	"github.com/cnimux/cnimux/internal/linux/wait"
	"github.com/cnimux/cnimux/internal/policy/rules"
)

// Step is the engine's. The rules name no interface that they filter, so they go in before the first is made.
type Step struct{ ahead chan savedView }

// agentPatience is how long ADD waits for a running agent that has only just been shown the "policy" key.
const agentPatience = 5 * time.Second

// Reserve refuses, before anything is made, what could not be enforced.
func (Step) Reserve(al *step.Allocation) error {
	if al.Policy == nil {
		return nil
	}
	for _, a := range al.Attachments {
		if a.Cilium && len(al.Policy.Meta) > 0 {
			return fmt.Errorf("the job's own rules would not be enforced on %s, which is Cilium's; choose another network", a)
		}
	}
	if _, err := rules.ParseMeta(al.Policy.Meta); err != nil {
		return cni.Coded(types.ErrInvalidNetworkConfig, err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), min(agentPatience, al.Timeout/4))
	defer cancel()
	var err error
	for range wait.Attempts(ctx, 10*time.Millisecond, 200*time.Millisecond) {
		_, err = Load(string(al.Store))
		if !agentRuns() || !errors.Is(err, ErrNeverSynced) {
			break
		}
	}
	return cni.Coded(types.ErrTryAgainLater, err)
}

// BeforeAdd puts the rules in. In ADD, Begin has.
func (s Step) BeforeAdd(al *step.Allocation, _ *record.Attachment) error {
	if al.State == record.Adding {
		return nil
	}
	return s.Do(context.Background(), al)
}

// AfterAdd does nothing.
func (Step) AfterAdd(*step.Allocation, *record.Attachment) error { return nil }

// AfterDel does nothing.
func (Step) AfterDel(*step.Allocation, *record.Attachment) error { return nil }

// Do gives the sandbox its rules as the node's files have them, whatever the task may have meant by changing them.
func (Step) Do(ctx context.Context, al *step.Allocation) error {
	if al.Policy == nil {
		return nil
	}
	return install(ctx, al, nil)
}

// install takes last, if it is not nil, for what the sandbox has.
func install(ctx context.Context, al *step.Allocation, last *Tables) error {
	unlock, err := Lock(ctx, al.Store, al.Key)
	if err != nil {
		return err
	}
	defer unlock()
	c, in, err := inputOnDisk(al.Store, al.Record, true)
	if err != nil {
		return err
	}
	if _, err = c.ApplyHost(); err != nil {
		return err
	}
	changed, err := write(al.Sandbox, in, last)
	if changed && al.State == record.Ready {
		// The agent sees the record change, and no longer counts on what it wrote itself.
		err = cmp.Or(err, al.Enter(record.Ready))
	}
	if err == nil && al.State == record.Adding && !agentRuns() {
		tellNeighbours(ctx, al, c, in)
	}
	return err
}

func write(ns *sandbox.Sandbox, in rules.Input, last *Tables) (changed bool, err error) {
	set, overLimit := rules.Compile(in)
	tables, err := TablesFor(ns, in, set)
	if err == nil {
		changed, err = tables.Write(ns, last)
	}
	return changed, cmp.Or(err, overLimit)
}

// tellNeighbours does for the node's other sandboxes what the agent would. Else they would not admit the new
// allocation, and would give it the rights of the last one that had its address.
func tellNeighbours(ctx context.Context, al *step.Allocation, c *Cluster, own rules.Input) {
	tell := func(rec *record.Record) error {
		ns := rec.Namespace.Find("", rec.MACs())
		if ns == nil {
			return nil
		}
		defer ns.Close()
		unlock, err := Lock(ctx, al.Store, rec.Key)
		if err != nil {
			return err
		}
		defer unlock()
		if in, _ := c.Input(rec); !agentRuns() { // one that has started meanwhile knows better
			in.View, in.Host = own.View, own.Host
			_, err = write(ns, in, nil)
		}
		return err
	}
	var group errgroup.Group
	group.SetLimit(Writers)
	for rec := range al.Store.Others(al.Key) {
		if rec.Policy != nil && rec.State == record.Ready {
			group.Go(func() error { return tell(rec) })
		}
	}
	if err := group.Wait(); err != nil {
		al.Log.Warn("another allocation's policy rules are not up to date; start cnimux-agent", "error", err)
	}
}

func agentRuns() bool {
	_, runs := host.Agent()
	return runs
}

var errAltered = errors.New("its policy rules are missing or altered; start cnimux-agent, or run cnimuxctl repair")

// Check compares the rules. It passes over their peers, of which the agent may be writing newer ones.
func (Step) Check(al *step.Allocation) error {
	if al.Policy == nil {
		return nil
	}
	c, in, err := inputOnDisk(al.Store, al.Record, false)
	if err != nil {
		return err
	}
	set, overLimit := rules.Compile(in)
	tables, err := TablesFor(al.Sandbox, in, set)
	if err = cmp.Or(err, overLimit); err != nil {
		return err
	}
	kernel := nft.Namespace(al.Sandbox.Fd())
	if !hasRules(kernel, tables.filter) || !hasRules(kernel, tables.sources) || !hasRules(nft.Host, c.HostTable()) {
		return errAltered
	}
	return nil
}

func hasRules(kernel nft.Namespace, table nft.Table) bool {
	drift, _ := kernel.Compare(table) // what cannot be read differs in everything
	return drift.Chains == nil
}

// Undo leaves the rules for as long as any interface does, as after a DEL that failed.
func (Step) Undo(_ context.Context, al *step.Allocation) error {
	if al.Policy == nil || al.Sandbox == nil {
		return nil
	}
	if links, err := al.Sandbox.Links(); err != nil || len(links) > 0 {
		return err
	}
	return Remove(al.Sandbox)
}
