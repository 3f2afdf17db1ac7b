package mux

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/catalog"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/pkg/plan"
)

const validKey = "cni.dev/valid-attachments"

// gc undoes this outer network's records that the runtime does not list.
// Given no list at all, it undoes only those that are plainly abandoned.
func (c *Call) gc(ctx context.Context) error {
	valid, listed, err := c.validAttachments()
	if err != nil {
		return coded(types.ErrDecodingFailure, err)
	}
	keys, err := c.store().Keys()
	errs := []error{err}
	for _, key := range keys {
		if key.Network != c.Config.Name || slices.Contains(valid, types.GCAttachment{ContainerID: key.ContainerID, IfName: key.Interface}) {
			continue
		}
		_, err = c.Reap(ctx, key, func(rec *record.Record) bool { return listed || rec.Abandoned() != "" })
		if _, unusable := errors.AsType[*record.Unusable](err); unusable && listed {
			one := *c
			one.ContainerID, one.Interface = key.ContainerID, key.Interface
			err = one.del(ctx)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("container %s: %w", key.ContainerID, err))
		}
	}
	if listed && c.invalid == nil {
		errs = append(errs, c.gcChildren(ctx, valid))
	}
	return joinLine(errs)
}

func (c *Call) validAttachments() (valid []types.GCAttachment, listed bool, err error) {
	var keys map[string]json.RawMessage
	_ = json.Unmarshal(c.stdin, &keys) // it has been parsed once
	// The second key is what the CNI 1.1.0 specification printed by mistake.
	for _, key := range []string{validKey, "cni.dev/attachments"} {
		if raw, present := keys[key]; present {
			if err = json.Unmarshal(raw, &valid); err != nil {
				return nil, false, fmt.Errorf("%s: %w", key, err)
			}
			return valid, true, nil
		}
	}
	return nil, false, nil
}

// Reap undoes a record if doomed says so under its lock, and reports whether
// it tried. It passes over a record that another call is working on, and
// sweeps up the files of a call that was killed before it had a record.
func (c *Call) Reap(ctx context.Context, key record.Key, doomed func(*record.Record) bool) (bool, error) {
	once, cancel := context.WithCancel(ctx)
	cancel()
	lock, err := c.store().Lock(once, key)
	if errors.Is(err, record.ErrBusy) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer lock.Unlock()
	rec, err := c.store().Load(key)
	switch {
	case err != nil:
		return false, err
	case rec == nil:
		return false, c.store().Remove(key)
	case !doomed(rec):
		return false, nil
	}
	return true, c.undo(ctx, rec, lock)
}

// gcChildren passes GC on to inline networks. A network in a file may have
// users that cnimux cannot see, and so may an inline one of the same name.
func (c *Call) gcChildren(ctx context.Context, valid []types.GCAttachment) error {
	p, err := c.PlanOf(c.Config.Networks)
	if err != nil {
		return err
	}
	public := append(c.Catalog().Names(), catalog.PoolName)
	var errs []error
	for _, a := range p.Attachments {
		if !a.Inline || slices.Contains(public, a.Name) {
			continue
		}
		public = append(public, a.Name) // once is enough
		translated, err := c.translate(a, valid)
		if err != nil {
			c.Log.Warn("not passing GC on, as the network's users are not all known", "network", a.Name, "error", err)
			continue
		}
		errs = append(errs, c.tell(ctx, a, "GC", map[string]any{validKey: translated, "cni.dev/attachments": translated}))
	}
	return joinLine(errs)
}

// translate lists a child network's attachments under the child's interface
// names, for every conflist that keeps its records here.
func (c *Call) translate(child plan.Attachment, valid []types.GCAttachment) ([]types.GCAttachment, error) {
	keys, err := c.store().Keys()
	if err != nil {
		return nil, err
	}
	translated := []types.GCAttachment{}
	for _, v := range valid {
		if !slices.Contains(keys, record.Key{Network: c.Config.Name, ContainerID: v.ContainerID, Interface: v.IfName}) {
			return nil, fmt.Errorf("container %s has no record", v.ContainerID)
		}
	}
	for _, key := range keys {
		rec, err := c.store().Load(key)
		if rec == nil {
			return nil, cmp.Or(err, fmt.Errorf("container %s is being added", key.ContainerID))
		}
		for i, a := range rec.Plan.Attachments {
			if a.Network.Name == child.Network.Name && rec.Holds(i) {
				translated = append(translated, types.GCAttachment{ContainerID: key.ContainerID, IfName: a.Interface})
			}
		}
	}
	return translated, nil
}
