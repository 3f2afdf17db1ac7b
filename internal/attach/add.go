package attach

import (
	"cmp"
	"context"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/attach/engine"
	"github.com/cnimux/cnimux/internal/attach/planner"
	"github.com/cnimux/cnimux/internal/attach/record"
	"github.com/cnimux/cnimux/internal/attach/step"
	"github.com/cnimux/cnimux/internal/cni"
	"github.com/cnimux/cnimux/internal/linux/sandbox"
	"github.com/cnimux/cnimux/pkg/plan"
)

// add plans, undoes an earlier ADD of the container if there was one, and attaches.
func (c *call) add(ctx context.Context) (_ []byte, err error) {
	var rec *record.Record
	defer func() { c.report(engine.Add, rec, err) }()
	prev, err := c.prevResult()
	if err = cmp.Or(c.invalid, err); err != nil {
		return nil, err
	}
	ns, err := sandbox.Open(c.Netns)
	if err != nil {
		return nil, cni.Coded(types.ErrInvalidNetNS, err)
	}
	defer ns.Close()
	for i, s := range c.engine.Steps {
		if reader, ok := s.(step.Reader); ok {
			c.engine.Steps[i] = reader.ReadAhead(c.config)
		}
	}
	op, err := c.engine.Begin(ctx, c.key, c.config.Timeout)
	if err != nil {
		return nil, err
	}
	defer op.End()
	earlier, err := c.load()
	if err != nil {
		return nil, err
	}
	taken, err := engine.Survey(ns, earlier)
	if err != nil {
		return nil, err
	}
	request := planner.Request{
		Interface: c.Interface, Args: c.Args, Prev: prev, Links: taken, Workload: c.workload(ctx, op, earlier),
	}
	p, err := c.planner.Plan(request)
	if err != nil {
		return nil, err
	}
	rec = p.Record(c.key)
	if earlier != nil {
		if err = op.Supersede(ctx, earlier, rec, c.Netns); err != nil {
			return nil, err
		}
	}
	return op.Add(ctx, rec, ns, prev, c.CNIVersion)
}

func (c *call) workload(ctx context.Context, op *engine.Operation, earlier *record.Record) func() (*plan.Workload, error) {
	return func() (*plan.Workload, error) {
		ctx, cancel := op.Required(ctx)
		defer cancel()
		return c.planner.Workload(ctx, c.ContainerID, earlier)
	}
}
