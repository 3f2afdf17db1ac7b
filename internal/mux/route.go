package mux

import (
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/pkg/result"
)

func (s *session) router() sandbox.Router { return sandbox.Router{Sandbox: s.ns, Slot: s.rec.Slot} }

// routing returns what the router needs to know of an attachment.
func (s *session) routing(i int) sandbox.Network {
	a, progress := s.rec.Plan.Attachments[i], s.rec.Progress[i]
	n := sandbox.Network{Interface: a.Interface, Result: progress.Result, Rank: a.Rank, DefaultRoute: a.DefaultRoute, Routes: a.Routes}
	if progress.Link != nil {
		n.Addresses = progress.Link.Addresses
	}
	return n
}

// demote takes an attachment's default routes out of the next child's way.
func (s *session) demote(i int) error {
	n := s.routing(i)
	if !s.rec.Plan.Routed || !slices.ContainsFunc(n.Result.Routes, func(r *types.Route) bool { return sandbox.Prefix(r.Dst).Bits() == 0 }) {
		return nil
	}
	return s.router().Demote(n.Interface, n.Rank)
}

func (s *session) demoteInherited() error {
	for _, a := range s.rec.Plan.Inherited {
		if err := s.router().Demote(a.Interface, a.Rank); err != nil {
			return fmt.Errorf("moving the default route of %s: %w", a.Interface, err)
		}
	}
	return nil
}

// route arranges the routes of every interface that was made.
func (s *session) route(prev *types100.Result) error {
	if !s.rec.Plan.Routed {
		return nil
	}
	var networks []sandbox.Network
	for i, progress := range s.rec.Progress {
		if progress.Link != nil && progress.Skipped == "" {
			networks = append(networks, s.routing(i))
		}
	}
	for _, a := range s.rec.Plan.Inherited {
		link, err := s.ns.Link(a.Interface)
		if err != nil {
			return err
		} else if link == nil {
			continue
		}
		own := &types100.Result{IPs: slices.DeleteFunc(slices.Clone(prev.IPs), func(ip *types100.IPConfig) bool {
			return !link.Holds(sandbox.Prefix(ip.Address).Addr())
		})}
		networks = append(networks, sandbox.Network{Interface: a.Interface, Rank: a.Rank, Addresses: addressesIn(own), Result: own})
	}
	return s.router().Arrange(networks)
}

// parts returns each attachment's result, with its routes as arranged.
func (s *session) parts() []result.Part {
	var parts []result.Part
	for i, progress := range s.rec.Progress {
		if progress.Skipped == "" {
			n, arranged := s.routing(i), *progress.Result
			arranged.Routes, _ = n.Intended() // attach has seen it succeed
			parts = append(parts, result.Part{Interface: n.Interface, Result: &arranged})
		}
	}
	return parts
}
