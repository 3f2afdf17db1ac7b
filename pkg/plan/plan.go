// Package plan decides what an allocation gets. From a config, a request, a
// workload and the networks' definitions it makes an ordered list of
// attachments, which the rest of cnimux only carries out. It does no I/O.
package plan

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cnimux/cnimux/pkg/config"
)

// ErrNeedWorkload is Build's answer when a decision rests on the workload and
// Input has none: look the allocation up, and call Build again.
var ErrNeedWorkload = errors.New("the allocation must be read from Nomad")

// Input is all that a plan depends on.
type Input struct {
	Config    *config.Config
	Interface string    // the runtime's interface name
	Args      Args      // the runtime's CNI_ARGS
	Inherited []string  // the sandbox interfaces in prevResult
	Workload  *Workload // nil unless it was looked up
	// Find returns the definition of a network that is not inline.
	Find func(name string) (config.Network, error)
}

// Workload is what Nomad says about an allocation.
type Workload struct {
	Region    string            `json:"region"`
	Namespace string            `json:"namespace"`
	JobID     string            `json:"jobID"`
	ParentID  string            `json:"parentID,omitempty"` // of a periodic or dispatched job
	Group     string            `json:"group"`
	AllocID   string            `json:"allocID"`
	Meta      map[string]string `json:"meta,omitempty"` // group over job
	Blocks    []Block           `json:"-"`

	JobName    string `json:"jobName,omitempty"`
	AllocName  string `json:"allocName,omitempty"` // job.group[index]
	Index      int    `json:"index,omitempty"`
	System     bool   `json:"system,omitempty"` // of a system or sysbatch job, whose index is always 0
	Canary     bool   `json:"canary,omitempty"`
	NodeID     string `json:"nodeID,omitempty"`
	PreviousID string `json:"previousID,omitempty"` // the allocation that it replaces
}

// Block is one network block of the workload's group.
type Block struct {
	Network string // "" for a mode that names no network
	Args    map[string]string
}

// Plan is the networks of one allocation. Its JSON is part of the record.
type Plan struct {
	Attachments []Attachment `json:"attachments"` // the primary first
	// Inherited are interfaces that earlier plugins made. They have only a
	// name and a rank, and take part in routing.
	Inherited []Attachment `json:"inherited,omitempty"`
	Routed    bool         `json:"routed,omitempty"`   // whether routes are to be arranged
	Workload  *Workload    `json:"workload,omitempty"` // with listed meta only
	Warnings  []string     `json:"-"`
}

// Attachment is a network on one interface.
type Attachment struct {
	Name      string         `json:"name"`
	Interface string         `json:"interface"`
	Network   config.Network `json:"network"` // with capabilities and args.cni filled in
	Args      string         `json:"args"`    // its CNI_ARGS
	// Rank orders default routes: the lowest that brings one owns it.
	Rank         int            `json:"rank"`
	DefaultRoute *bool          `json:"defaultRoute,omitempty"`
	Routes       []netip.Prefix `json:"routes,omitempty"`
	IPs          []string       `json:"ips,omitempty"`
	MAC          string         `json:"mac,omitempty"`
	Optional     bool           `json:"optional,omitempty"`
	Inline       bool           `json:"inline,omitempty"`
	Ports        bool           `json:"ports,omitempty"` // it gets the port mappings
	Cilium       bool           `json:"cilium,omitempty"`
}

// String names the attachment as errors do.
func (a Attachment) String() string {
	return fmt.Sprintf("network %q on %s", a.Name, a.Interface)
}

// wish is an entry on its way to being an attachment.
type wish struct {
	config.Entry
	byJob   bool
	allowed []string // for a job's entry, the keys that it may set
	network config.Network
}

func (w wish) may(key string) bool { return !w.byJob || slices.Contains(w.allowed, key) }

// Build makes the plan, or says why the allocation cannot have one.
func Build(in Input) (*Plan, error) {
	if in.Config.Nomad != nil && in.Workload == nil {
		return nil, ErrNeedWorkload
	}
	wishes, shared, err := in.gather()
	if err != nil {
		return nil, err
	}
	if wishes, err = order(wishes); err != nil {
		return nil, err
	}
	if err = authorizeAddressArgs(wishes[0], shared); err != nil {
		return nil, err
	}
	if err = name(wishes, in.Interface, in.Inherited); err != nil {
		return nil, err
	}
	p := &Plan{Workload: in.listed(), Warnings: in.Args.misspelt()}
	if wishes, err = in.define(p, wishes); err != nil {
		return nil, err
	}
	if err = in.attach(p, wishes, shared); err != nil {
		return nil, err
	}
	rank(p, wishes, in.Inherited)
	return p, nil
}
