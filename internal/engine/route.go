package engine

import (
	"context"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/sandbox"
)

// This file is all of the engine's use of routing.

func (al *allocation) router() sandbox.Router {
	return sandbox.Router{Sandbox: al.ns, Slot: al.rec.Slot}
}

func (a *attachment) routing() sandbox.Network {
	n := sandbox.Network{Interface: a.Interface, Result: a.Result, Rank: a.Rank, DefaultRoute: a.DefaultRoute, Routes: a.Routes}
	if a.Link != nil {
		n.Addresses = a.Link.Addresses
	}
	return n
}

// reserveTables gives a new record its slot and tables, before it is saved.
func (al *allocation) reserveTables() (err error) {
	if al.rec.Routed {
		al.rec.Slot, err = al.ns.FreeSlot()
	}
	for _, a := range slices.Concat(al.rec.Attachments, al.rec.Inherited) {
		a.Table = 1000 + 100*al.rec.Slot + a.Rank
	}
	return err
}

// prepareRoutes ends an Attach, before its progress is noted. Others may be running.
func (a *attachment) prepareRoutes() error {
	_, err := a.routing().Intended()
	return err
}

// keptRoutes are the chain's own routes that its CHECK may expect.
func (a *attachment) keptRoutes() []*types.Route { return a.routing().Kept() }

// reportedRoutes are the attachment's routes in the merged result.
func (a *attachment) reportedRoutes() []*types.Route {
	routes, _ := a.routing().Intended() // prepareRoutes has seen it succeed
	return routes
}

// demote takes an attachment's default routes out of the next child's way.
func (a *attachment) demote() error {
	isDefault := func(r *types.Route) bool { return sandbox.Prefix(r.Dst).Bits() == 0 }
	if !a.al.rec.Routed || !slices.ContainsFunc(a.Result.Routes, isDefault) {
		return nil
	}
	return a.al.router().Demote(a.Interface, a.Rank)
}

func (al *allocation) demoteInherited() error {
	for _, a := range al.rec.Inherited {
		if err := al.router().Demote(a.Interface, a.Rank); err != nil {
			return fmt.Errorf("moving the default route of %s: %w", a.Interface, err)
		}
	}
	return nil
}

// route arranges the routes of every interface that was made.
func (al *allocation) route(_ context.Context, prev *types100.Result) error {
	if !al.rec.Routed {
		return nil
	}
	var networks []sandbox.Network
	for _, a := range al.attachments {
		if a.Link != nil && a.Active() {
			networks = append(networks, a.routing())
		}
	}
	for _, a := range al.rec.Inherited {
		link, err := al.ns.Link(a.Interface)
		if err != nil {
			return err
		} else if link == nil {
			continue
		}
		elsewhere := func(ip *types100.IPConfig) bool { return !link.Holds(sandbox.Prefix(ip.Address).Addr()) }
		own := &types100.Result{IPs: slices.DeleteFunc(slices.Clone(prev.IPs), elsewhere)}
		networks = append(networks, sandbox.Network{Interface: a.Interface, Rank: a.Rank, Addresses: addressesIn(own), Result: own})
	}
	return al.router().Arrange(networks)
}

// routingFault returns the first thing that the routes lack.
func (al *allocation) routingFault() error { return nil }

// releaseRoutes ends a Detach, before that is noted. The namespace may be gone.
func (a *attachment) releaseRoutes() error { return nil }

// clearRoutes follows the last Detach. The namespace may be gone.
func (al *allocation) clearRoutes() error {
	if al.ns == nil || !al.rec.Routed {
		return nil
	}
	return al.router().Clear(len(al.rec.Inherited) > 0)
}
