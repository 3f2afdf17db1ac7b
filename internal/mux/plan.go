package mux

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/catalog"
	"github.com/cnimux/cnimux/internal/cilium"
	"github.com/cnimux/cnimux/internal/nomad"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
	"github.com/cnimux/cnimux/pkg/result"
)

// Plan decides what the call's allocation gets, reading it from Nomad if a
// decision needs that, and checks that this host can carry the plan out. It
// changes nothing.
func (c *Call) Plan(ctx context.Context) (*plan.Plan, error) {
	return c.PlanWith(func() (*plan.Workload, error) {
		client, err := nomad.Connect(c.Config.Nomad)
		if err != nil {
			return nil, err
		}
		defer client.Close()
		return client.Workload(ctx, c.ContainerID)
	})
}

// PlanWith is Plan with another source for the workload.
func (c *Call) PlanWith(lookUp func() (*plan.Workload, error)) (*plan.Plan, error) {
	args, err := plan.ParseArgs(c.Args)
	if err != nil {
		return nil, coded(types.ErrInvalidEnvironmentVariables, err)
	}
	prev, err := c.prevResult()
	if err != nil {
		return nil, coded(types.ErrDecodingFailure, err)
	}
	in := plan.Input{Config: c.Config, Interface: c.Interface, Args: args, Inherited: sandboxLinks(prev), Find: c.Catalog().Find}
	p, err := plan.Build(in)
	if errors.Is(err, plan.ErrNeedWorkload) {
		if in.Workload, err = lookUp(); err == nil {
			p, err = plan.Build(in)
		}
	}
	if err == nil {
		err = c.keepPossible(p)
	}
	if err != nil {
		return nil, coded(types.ErrInvalidNetworkConfig, err)
	}
	for _, warning := range p.Warnings {
		c.Log.Warn(warning)
	}
	return p, nil
}

// PlanOf is the plan of the given entries for no allocation in particular.
func (c *Call) PlanOf(entries []config.Entry) (*plan.Plan, error) {
	if len(entries) == 0 {
		return &plan.Plan{}, nil
	}
	bare := &Call{Config: c.offline(), Interface: "eth0", Path: c.Path, Environ: c.Environ, Log: c.Log, catalog: c.Catalog()}
	bare.Config.Networks = entries
	return bare.PlanWith(nil)
}

// Catalog returns the networks that the call's config can name.
func (c *Call) Catalog() *catalog.Catalog {
	if c.catalog == nil {
		c.catalog = &catalog.Catalog{
			Dirs:   catalog.Dirs(c.Config.ConfDir, getenv(c.Environ, "NETCONFPATH")),
			Bridge: catalog.Bridge{Bridge: c.Config.Bridge, RecentNomad: strings.Contains(";"+c.Args, ";NOMAD_ALLOC_ID=")},
			Log:    c.Log,
		}
	}
	return c.catalog
}

// keepPossible refuses a plan that this host cannot carry out, or drops the
// attachment at fault if it is optional.
func (c *Call) keepPossible(p *plan.Plan) error {
	var kept []plan.Attachment
	for _, a := range p.Attachments {
		switch err := c.Possible(a.Name, a.Network); {
		case err == nil:
			kept = append(kept, a)
		case a.Optional:
			p.Warnings = append(p.Warnings, fmt.Sprintf("skipping optional %s: %v", a, err))
		default:
			return fmt.Errorf("%s: %w", a, err)
		}
	}
	p.Attachments = kept
	return nil
}

// Possible says why this host cannot attach a network, if it cannot.
func (c *Call) Possible(name string, network config.Network) error {
	err := cmp.Or(network.ValidateChild(), c.runner().Installed(network))
	if err == nil && name == config.NomadBridge {
		err = c.Catalog().Bridge.Verify()
	}
	return err
}

// prevResult returns the result of the plugins before cnimux, or nil.
func (c *Call) prevResult() (*types100.Result, error) {
	if c.Config.PrevResult == nil {
		return nil, nil
	}
	prev, err := result.Decode(c.Config.PrevResult)
	if err != nil {
		return nil, fmt.Errorf("prevResult: %w", err)
	}
	// Before CNI 0.3.0 a result names no interface, and means the runtime's.
	if len(prev.Interfaces) == 0 {
		prev = result.Merge(nil, c.Netns, result.Part{Interface: c.Interface, Result: prev})
	}
	return prev, nil
}

// sandboxLinks returns the links that a result made in the sandbox. The
// loopback plugin gives lo the runtime's interface name, but its MAC shows.
func sandboxLinks(r *types100.Result) []string {
	if r == nil {
		return nil
	}
	var names []string
	for _, link := range r.Interfaces {
		if link.Sandbox != "" && link.Name != "lo" && link.Mac != "00:00:00:00:00:00" && !slices.Contains(names, link.Name) {
			names = append(names, link.Name)
		}
	}
	return names
}

// Endpoint returns the plan's Cilium agent and labels, or nil if it has no Cilium network.
func (c *Call) Endpoint(p *plan.Plan) *record.Cilium {
	if !slices.ContainsFunc(p.Attachments, func(a plan.Attachment) bool { return a.Cilium }) {
		return nil
	}
	endpoint := &record.Cilium{Socket: string(cilium.Find(c.Config.Cilium))}
	if p.Workload != nil {
		endpoint.Labels = cilium.Labels(c.Config.Cilium, p.Workload)
	}
	return endpoint
}

func (c *Call) newRecord(p *plan.Plan, ns sandbox.ID) *record.Record {
	rec := record.New(c.key(), *p)
	rec.Namespace, rec.Path, rec.Cilium = ns, c.Path, c.Endpoint(p)
	rec.Timeout, rec.Parallel = c.Config.Timeout, c.Config.Parallel
	return rec
}
