package main

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/pkg/plan"
)

// The states of an allocation.
const (
	whole      = "whole"
	halfMade   = "half-made"
	stale      = "stale"
	unreadable = "unreadable"
)

// allocation is a record as list and inspect show it. Its JSON is promised to
// users, which the record's own is not.
type allocation struct {
	ID          string       `json:"id"`
	Network     string       `json:"network"`
	State       string       `json:"state"`
	Reason      string       `json:"reason,omitempty"`
	Job         *job         `json:"job,omitempty"`
	Netns       string       `json:"netns,omitempty"`
	Created     time.Time    `json:"created,omitzero"`
	Attachments []attachment `json:"attachments"`
	Labels      []string     `json:"labels,omitempty"`
}

type job struct {
	Namespace string            `json:"namespace"`
	ID        string            `json:"id"`
	Group     string            `json:"group"`
	Meta      map[string]string `json:"meta,omitempty"`
	Verified  bool              `json:"verified"` // read from Nomad, not from CNI_ARGS
}

type attachment struct {
	Network   string         `json:"network"`
	Interface string         `json:"interface"`
	Primary   bool           `json:"primary"`
	MAC       string         `json:"mac,omitempty"`
	Addresses []netip.Prefix `json:"addresses"`
	Skipped   string         `json:"skipped,omitempty"`
}

// stored is a key and the folder that has it.
type stored struct {
	record.Key
	store record.Store
}

func keysOf(c *cli.Context) ([]stored, error) {
	var all []stored
	for _, store := range storesOf(c) {
		keys, err := store.Keys()
		if err != nil {
			return nil, err
		}
		for _, key := range keys {
			all = append(all, stored{key, store})
		}
	}
	return all, nil
}

// describeAll leaves out the keys that have no record.
func describeAll(keys []stored) ([]allocation, error) {
	all := []allocation{}
	for _, key := range keys {
		rec, err := key.store.Load(key.Key)
		if _, unusable := errors.AsType[*record.Unusable](err); unusable {
			all = append(all, allocation{ID: key.ContainerID, Network: key.Network, State: unreadable, Reason: err.Error(), Attachments: []attachment{}})
		} else if err != nil {
			return nil, err
		} else if rec != nil {
			all = append(all, describe(rec))
		}
	}
	return all, nil
}

func describe(rec *record.Record) allocation {
	view := allocation{ID: rec.ContainerID, Network: rec.Network, Job: jobOf(&rec.Plan), Netns: rec.Namespace.Path, Created: rec.Created, Attachments: []attachment{}}
	view.State, view.Reason = stateOf(rec)
	if rec.Cilium != nil {
		view.Labels = rec.Cilium.Labels
	}
	for i, a := range rec.Plan.Attachments {
		progress := rec.Progress[i]
		shown := attachment{Network: a.Name, Interface: a.Interface, Primary: i == 0, Addresses: []netip.Prefix{}, Skipped: progress.Skipped}
		if progress.Link != nil && rec.Holds(i) {
			shown.MAC, shown.Addresses = progress.Link.MAC, append(shown.Addresses, progress.Link.Addresses...)
		}
		view.Attachments = append(view.Attachments, shown)
	}
	return view
}

func stateOf(rec *record.Record) (state, reason string) {
	if reason = rec.Abandoned(); reason != "" {
		return stale, reason
	}
	if rec.State != record.Ready {
		return halfMade, "its ADD is running or was killed; the next ADD or DEL undoes it, or gc once its namespace is gone"
	}
	ns := rec.Namespace.Find("")
	defer ns.Close()
	for i, a := range rec.Plan.Attachments {
		if ns != nil && rec.Progress[i].Skipped == "" {
			if err := ns.Verify(a.Interface, rec.Progress[i].Link); err != nil {
				return halfMade, fmt.Sprintf("%s: %v", a, err)
			}
		}
	}
	return whole, ""
}

func jobOf(p *plan.Plan) *job {
	if w := p.Workload; w != nil {
		return &job{Namespace: w.Namespace, ID: w.JobID, Group: w.Group, Meta: w.Meta, Verified: true}
	}
	if len(p.Attachments) == 0 {
		return nil
	}
	args, _ := plan.ParseArgs(p.Attachments[0].Args)
	claimed := &job{}
	claimed.Namespace, _ = args.Get("NOMAD_NAMESPACE")
	claimed.Group, _ = args.Get("NOMAD_GROUP_NAME")
	if claimed.ID, _ = args.Get("NOMAD_JOB_ID"); claimed.ID == "" {
		return nil
	}
	return claimed
}

func (j *job) String() string {
	if j == nil {
		return "-"
	}
	return j.Namespace + "/" + j.ID + "." + j.Group
}

func (a attachment) addresses() string {
	if a.Skipped != "" {
		return "(skipped)"
	}
	var addresses []string
	for _, address := range a.Addresses {
		addresses = append(addresses, address.String())
	}
	return orDash(addresses...)
}
