// Package mux is the plugin: ADD, DEL, CHECK, STATUS and GC, each in the file
// of its name. Start with add.go.
//
// Data moves one way: request, config, workload, plan, record, children,
// routes, result. All deciding is done once the plan exists. What follows
// carries it out (attach.go), or undoes it from the record (undo.go).
package mux

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/catalog"
	"github.com/cnimux/cnimux/internal/cilium"
	"github.com/cnimux/cnimux/internal/delegate"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/pkg/config"
)

// Call is one request, from a runtime or from cnimuxctl.
type Call struct {
	Config                              *config.Config
	ContainerID, Netns, Interface, Args string
	Path                                []string // the folders of CNI_PATH
	Environ                             []string
	Log                                 *slog.Logger

	stdin   []byte
	catalog *catalog.Catalog
	invalid error // what is wrong with Config, which DEL and CHECK can do without
}

func (c *Call) key() record.Key {
	return record.Key{Network: c.Config.Name, ContainerID: c.ContainerID, Interface: c.Interface}
}

func (c *Call) store() record.Store { return record.Store(c.Config.StateDir) }

func (c *Call) runner() *delegate.Runner {
	return &delegate.Runner{Path: c.Path, Environ: c.Environ, Log: c.Log}
}

func getenv(environ []string, key string) (value string) {
	for _, pair := range environ {
		if v, ok := strings.CutPrefix(pair, key+"="); ok {
			value = v
		}
	}
	return value
}

func within(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf(`timed out after %s; raise "timeout" if it needs longer`, limit))
}

// bounded gives up on work that takes no context, such as a wait for another
// program's lock.
func bounded(ctx context.Context, limit time.Duration, work func() error) error {
	ctx, cancel := within(ctx, limit)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- guard(work) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// lock waits for a record's lock.
func (c *Call) lock(ctx context.Context, key record.Key) (*record.Lock, error) {
	lock, err := c.store().Lock(ctx, key)
	if errors.Is(err, record.ErrBusy) {
		return nil, coded(types.ErrTryAgainLater, err)
	}
	return lock, coded(types.ErrIOFailure, err)
}

// lockIfAble is lock for DEL and CHECK, which must work even where nothing can
// be written. No ADD can be under way there either.
func (c *Call) lockIfAble(ctx context.Context) (*record.Lock, error) {
	// An ADD in flight may need its deadline, and as long again to roll back.
	ctx, cancel := within(context.WithoutCancel(ctx), 2*c.Config.Timeout+10*time.Second)
	defer cancel()
	lock, err := c.lock(ctx, c.key())
	if codeOf(err, 0) == types.ErrIOFailure {
		c.Log.Warn("going on without a lock", "error", err)
		return nil, nil
	}
	return lock, err
}

// session is work on one record, under its lock.
type session struct {
	rec    *record.Record
	store  record.Store
	lock   *record.Lock     // nil if the state folder is read-only
	ns     *sandbox.Sandbox // nil if the namespace is gone
	runner *delegate.Runner
	log    *slog.Logger
	behind sync.Once // for the warning that the record is not up to date
}

func (c *Call) session(rec *record.Record, lock *record.Lock, ns *sandbox.Sandbox) *session {
	runner := c.runner()
	runner.Hold = lock.Family()
	for _, dir := range rec.Path {
		if !slices.Contains(runner.Path, dir) {
			runner.Path = append(slices.Clip(runner.Path), dir)
		}
	}
	return &session{rec: rec, store: c.store(), lock: lock, ns: ns, runner: runner, log: c.Log}
}

// call returns a command for plugin k of attachment i, in the record's namespace.
func (s *session) call(command string, i, k int) delegate.Call {
	a := s.rec.Plan.Attachments[i]
	call := delegate.Call{
		Command: command, Network: a.Network, Plugin: a.Network.Plugins[k], Prev: s.rec.Progress[i].Result,
		ContainerID: s.rec.ContainerID, Interface: a.Interface, Args: a.Args,
	}
	if s.ns != nil {
		call.Netns = s.ns.ID.Path
	}
	if a.Cilium && s.rec.Cilium != nil {
		call.Env = []string{cilium.SocketVariable + "=" + s.rec.Cilium.Socket}
	}
	return call
}

// runWithin gives a call a deadline of its own, so that a hung plugin cannot
// starve the rest.
func runWithin(ctx context.Context, runner *delegate.Runner, limit time.Duration, call delegate.Call) error {
	ctx, cancel := within(ctx, limit)
	defer cancel()
	_, err := runner.Run(ctx, call)
	return err
}
