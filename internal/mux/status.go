package mux

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/cilium"
	"github.com/cnimux/cnimux/internal/delegate"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/pkg/plan"
)

// status says whether the networks that every allocation needs could serve an
// ADD. Nomad skips DEL if STATUS fails, so with anything left to DEL it succeeds.
func (c *Call) status(ctx context.Context) error {
	keys, _ := c.store().Keys()
	if slices.ContainsFunc(keys, func(key record.Key) bool { return key.Network == c.Config.Name }) {
		return nil
	}
	err := c.askChildren(ctx)
	if err != nil && codeOf(err, 0) != types.ErrLimitedConnectivity {
		return types.NewError(types.ErrPluginNotAvailable, err.Error(), "")
	}
	return err
}

func (c *Call) askChildren(ctx context.Context) error {
	if c.invalid != nil {
		return c.invalid
	}
	p, err := c.PlanOf(c.Config.Networks)
	if err != nil {
		return err
	}
	for _, a := range p.Attachments {
		if a.Optional {
			continue
		}
		if err = c.tell(ctx, a, "STATUS", nil); err != nil {
			return err
		}
	}
	return nil
}

// tell sends a command that concerns no one container to each plugin of a
// network that is recent enough for it.
func (c *Call) tell(ctx context.Context, a plan.Attachment, command string, keys map[string]any) error {
	var errs []error
	for _, plugin := range a.Network.Plugins {
		call := delegate.Call{Command: command, Network: a.Network, Plugin: plugin, Keys: keys}
		if a.Cilium {
			call.Env = []string{cilium.SocketVariable + "=" + string(cilium.Find(c.Config.Cilium))}
		}
		err := runWithin(ctx, c.runner(), c.Config.Timeout, call)
		if e, _ := errors.AsType[*delegate.Error](err); err != nil && !e.TooOld {
			errs = append(errs, fmt.Errorf("network %q: %w", a.Name, err))
		}
	}
	return joinLine(errs)
}
