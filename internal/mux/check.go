package mux

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/delegate"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/pkg/result"
)

// check compares the namespace with the record. Nomad answers a failure by
// tearing the allocation down, so it fails only on what is known to be wrong.
func (c *Call) check(ctx context.Context) error {
	lock, err := c.lockIfAble(ctx)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	ns, err := sandbox.Open(c.Netns)
	if err != nil {
		return coded(types.ErrInvalidNetNS, err)
	}
	defer ns.Close()
	rec, err := c.store().Load(c.key())
	switch {
	case rec == nil:
		c.rememberTask(ns, err)
		return coded(types.ErrUnknownContainer, cmp.Or(err, fmt.Errorf("no ADD of this container is recorded in %s", c.store())))
	case rec.State != record.Ready:
		return coded(types.ErrUnknownContainer, errors.New("no finished ADD of this container is recorded"))
	case !rec.Namespace.Same(ns.ID):
		return coded(types.ErrInvalidNetNS, fmt.Errorf("%s is no longer the namespace that the networks were added to", c.Netns))
	}
	s := c.session(rec, lock, ns)
	for i, a := range rec.Plan.Attachments {
		if err = s.checkAttachment(ctx, i); err != nil && !a.Optional {
			return fmt.Errorf("%s: %w", a, err)
		} else if err != nil {
			c.Log.Warn("an optional network fails its check", "network", a.Name, "error", err)
		}
	}
	return nil
}

// rememberTask notes that a task runs in a namespace with no record. Nomad
// will now send ADD for a new namespace, and that ADD must know to refuse.
func (c *Call) rememberTask(ns *sandbox.Sandbox, loadErr error) {
	unusable, _ := errors.AsType[*record.Unusable](loadErr)
	if loadErr != nil && (unusable == nil || unusable.Namespace.Inode != 0) || ns.ID.Resident() == 0 {
		return
	}
	if err := c.store().Save(c.rebuild(nil)); err != nil {
		c.Log.Warn("a running task may be stranded by the next ADD", "error", err)
	}
}

func (s *session) checkAttachment(ctx context.Context, i int) error {
	a, progress := s.rec.Plan.Attachments[i], s.rec.Progress[i]
	if progress.Skipped != "" {
		return nil
	}
	if err := s.ns.Verify(a.Interface, progress.Link); err != nil || a.Network.DisableCheck {
		return err
	}
	if a.Cilium {
		if err := s.ciliumIsUp(ctx); err != nil {
			s.log.Warn("a network cannot be checked", "network", a.Name, "error", err)
			return nil
		}
	}
	prev := s.expectation(i)
	for k := range a.Network.Plugins {
		if progress.OwnName != "" && k == progress.NamedBy {
			continue // it would look for the interface under its own name
		}
		call := s.call("CHECK", i, k)
		call.Prev = prev
		if err := runWithin(ctx, s.runner, s.rec.Timeout, call); delegate.Inconclusive(err) {
			s.log.Warn("a plugin cannot tell", "network", a.Name, "error", err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// expectation is a child's own result, less what has rightly changed since: a
// default route that its entry refuses, and the MAC addresses of the host's
// links. A bridge changes its own as other allocations come and go.
func (s *session) expectation(i int) *types100.Result {
	n := s.routing(i)
	if n.Result == nil {
		return nil
	}
	prev := result.Merge(nil, s.ns.ID.Path, result.Part{Interface: n.Interface, Result: n.Result})
	prev.Routes = n.Kept()
	for _, link := range prev.Interfaces {
		if link.Sandbox == "" {
			link.Mac = ""
		} else {
			link.Sandbox = s.ns.ID.Path
		}
	}
	return prev
}
