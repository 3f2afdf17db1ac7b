package mux

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/delegate"
	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/internal/text"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
	"github.com/cnimux/cnimux/pkg/result"
)

// optionalShare is the part of the deadline that an optional network may use.
const optionalShare = 4

// attach runs one network's chain, and checks that it did what the entry asked.
// Taken names the links that belong to others.
func (s *session) attach(ctx context.Context, i int, taken []string) error {
	a := s.rec.Plan.Attachments[i]
	if a.Optional {
		var cancel context.CancelFunc
		ctx, cancel = within(ctx, s.rec.Timeout/optionalShare)
		defer cancel()
	}
	if a.Name == config.NomadBridge {
		release, err := s.prepareBridge(ctx, a)
		if err != nil {
			return err
		}
		defer release()
	}
	for k := range a.Network.Plugins {
		if err := s.addPlugin(ctx, i, k, taken); err != nil {
			return err
		}
	}
	if err := s.observe(i); err != nil {
		return err
	}
	if err := verifyAddressing(a, s.rec.Progress[i].Link, s.rec.Progress[i].Result); err != nil {
		return err
	}
	if _, err := s.routing(i).Intended(); err != nil {
		return err
	}
	s.log.Debug("attached", "network", a.Name, "interface", a.Interface, "addresses", addressesIn(s.rec.Progress[i].Result))
	return s.rec.Note(i)
}

// addPlugin runs one plugin. The record gets the result so far first, since
// some plugins cannot undo their work without it.
func (s *session) addPlugin(ctx context.Context, i, k int, taken []string) error {
	a, progress := s.rec.Plan.Attachments[i], &s.rec.Progress[i]
	run := func(ctx context.Context, env ...string) error {
		progress.Started = k + 1
		if err := s.rec.Note(i); err != nil {
			return err
		}
		call := s.call("ADD", i, k)
		call.Env = append(call.Env, env...)
		r, err := s.runner.Run(ctx, call)
		if err != nil {
			progress.Refused = !delegate.Unfinished(err)
			return err
		}
		if err = s.adopt(i, k, r, taken); err != nil {
			return err
		}
		if len(r.Interfaces)+len(r.IPs) > 0 {
			progress.Result = nil // else the plugin forgot to pass its prevResult on
		}
		progress.Result = result.Merge(progress.Result, s.ns.ID.Path, result.Part{Interface: a.Interface, Result: r})
		return nil
	}
	if a.Network.Plugins[k].Type == plan.CiliumPlugin {
		return s.throughRelay(ctx, a, run)
	}
	return run(ctx)
}

// adopt renames the interface of a plugin that ignored CNI_IFNAME, in the
// kernel and in its result.
func (s *session) adopt(i, k int, r *types100.Result, taken []string) error {
	want := s.rec.Plan.Attachments[i].Interface
	if s.ns.Has(want) {
		return nil
	}
	own, err := s.madeBy(r, taken)
	if own == "" {
		return err
	}
	s.rec.Progress[i].OwnName, s.rec.Progress[i].NamedBy = own, k
	if err = s.rec.Note(i); err != nil {
		return err
	}
	for _, link := range r.Interfaces {
		if link.Name == own && (link.Sandbox != "" || len(sandboxLinks(r)) == 0) {
			link.Name = want
		}
	}
	return s.ns.Rename(own, want)
}

// madeBy returns the new link that a result names, else the one that has its address.
func (s *session) madeBy(r *types100.Result, taken []string) (string, error) {
	if len(r.Interfaces)+len(r.IPs) == 0 {
		return "", nil
	}
	names, err := s.ns.Names()
	names = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(taken, name) })
	for _, name := range sandboxLinks(r) {
		if slices.Contains(names, name) {
			return name, nil
		}
	}
	for _, name := range names {
		link, _ := s.ns.Link(name) // another child may have removed it since
		if link != nil && slices.ContainsFunc(addressesIn(r), func(p netip.Prefix) bool { return link.Holds(p.Addr()) }) {
			return name, nil
		}
	}
	return "", err
}

// observe records the interface with those of the result's addresses that it
// really has. CHECK asks for no more, so a plugin's loose report harms no task.
func (s *session) observe(i int) error {
	progress := &s.rec.Progress[i]
	link, err := s.ns.Link(s.rec.Plan.Attachments[i].Interface)
	if link != nil {
		progress.Link = &sandbox.Link{
			MAC:       link.MAC,
			Addresses: slices.DeleteFunc(addressesIn(progress.Result), func(p netip.Prefix) bool { return !link.Holds(p.Addr()) }),
		}
	}
	return err
}

func addressesIn(r *types100.Result) []netip.Prefix {
	if r == nil {
		return nil
	}
	var addresses []netip.Prefix
	for _, ip := range r.IPs {
		addresses = append(addresses, sandbox.Prefix(ip.Address))
	}
	return addresses
}

// verifyAddressing fails if the chain ignored ips or mac. With no interface in
// the kernel, the result is all there is to go by.
func verifyAddressing(a plan.Attachment, link *sandbox.Link, r *types100.Result) error {
	if link == nil {
		link = &sandbox.Link{Addresses: addressesIn(r)}
		for _, reported := range r.Interfaces {
			if reported.Name == a.Interface {
				link.MAC = reported.Mac
			}
		}
	}
	for _, ip := range a.IPs {
		if !link.Holds(text.Address(ip)) {
			return fmt.Errorf(`its plugins ignored the address %s and gave %v; use an IPAM that takes "ips", such as host-local or static`, ip, link.Addresses)
		}
	}
	if mac, _ := net.ParseMAC(a.MAC); a.MAC != "" && !strings.EqualFold(mac.String(), link.MAC) {
		return fmt.Errorf(`its plugins ignored the MAC address %s; add the tuning plugin to its chain`, a.MAC)
	}
	return nil
}
