package mux

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/pkg/plan"
	"github.com/cnimux/cnimux/pkg/result"
)

// add checks all it can, writes the plan down, and only then makes anything.
// If that fails, it undoes it all.
func (c *Call) add(ctx context.Context) ([]byte, error) {
	if c.invalid != nil {
		return nil, c.invalid
	}
	ctx, cancel := within(ctx, c.Config.Timeout)
	defer cancel()

	ns, err := sandbox.Open(c.Netns)
	if err != nil {
		return nil, coded(types.ErrInvalidNetNS, err)
	}
	defer ns.Close()
	p, err := c.Plan(ctx)
	if err != nil {
		return nil, err
	}
	lock, err := c.lock(ctx, c.key())
	if err != nil {
		return nil, err
	}
	defer lock.Unlock()
	if err = c.undoEarlier(ctx, lock, ns, p); err != nil {
		return nil, err
	}
	s := c.session(c.newRecord(p, ns.ID), lock, ns)
	taken, err := s.begin()
	if err != nil {
		return nil, err
	}

	var out []byte
	if err = guard(func() (err error) {
		out, err = c.build(ctx, s, taken)
		return err
	}); err != nil {
		s.rollback(ctx, err)
		return nil, err
	}
	return out, nil
}

// build carries the plan out: children, routes, result.
func (c *Call) build(ctx context.Context, s *session, taken []string) ([]byte, error) {
	prev, _ := c.prevResult() // Plan has read it once
	if err := s.attachAll(ctx, taken); err != nil {
		return nil, err
	}
	if err := s.ns.RaiseLoopback(); err != nil {
		return nil, err
	}
	if err := s.route(prev); err != nil {
		return nil, err
	}
	out, err := result.Encode(result.Merge(prev, c.Netns, s.parts()...), c.Config.CNIVersion)
	if err != nil {
		return nil, err
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return nil, fmt.Errorf("ADD was stopped: %w", context.Cause(ctx))
	}
	return out, s.rec.Enter(record.Ready)
}

// begin makes the last checks and saves the record. It returns the names of
// the links that were there before.
func (s *session) begin() (taken []string, err error) {
	if taken, err = s.ns.Names(); err != nil {
		return nil, err
	}
	for _, a := range s.rec.Plan.Attachments {
		if slices.Contains(taken, a.Interface) {
			return nil, coded(types.ErrInvalidNetworkConfig,
				fmt.Errorf(`%s: the namespace already has an interface of that name; choose another with "interface"`, a))
		}
	}
	if s.rec.Plan.Routed {
		if s.rec.Slot, err = s.ns.FreeSlot(); err != nil {
			return nil, err
		}
	}
	return taken, coded(types.ErrIOFailure, s.store.Save(s.rec))
}

// undoEarlier clears the way for an ADD that repeats one: after a reboot, a
// kill, or a failed CHECK. In the last case Nomad has made a new namespace, and
// success would leave the running task in the old one with no network.
func (c *Call) undoEarlier(ctx context.Context, lock *record.Lock, ns *sandbox.Sandbox, p *plan.Plan) error {
	earlier, err := c.store().Load(c.key())
	if unusable, ok := errors.AsType[*record.Unusable](err); ok {
		c.Log.Warn("undoing an earlier ADD from the config", "error", err)
		earlier, err = c.newRecord(p, ns.ID), nil
		if unusable.Namespace.Inode != 0 {
			earlier.Namespace = unusable.Namespace
		}
		earlier = c.spare(earlier, true)
	}
	if earlier == nil {
		return coded(types.ErrIOFailure, err)
	}
	if !earlier.Namespace.Same(ns.ID) {
		if pid := earlier.Namespace.Resident(); pid != 0 {
			return fmt.Errorf("process %d still runs in this container's earlier namespace, and a new one would strand it; stop or reschedule the allocation", pid)
		}
	}
	if err = c.undo(ctx, earlier, lock); err != nil {
		return fmt.Errorf("undoing an earlier ADD: %w", err)
	}
	return nil
}
