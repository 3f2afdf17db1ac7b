// Package attach is cnimux's five verbs, each in the file of its name. Start with add.go.
//
// Data moves one way: request, config, workload, plan, record, children,
// routes, result. The planner does all the deciding. The engine carries the
// plan out, or undoes it from the record.
package attach

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/attach/engine"
	"github.com/cnimux/cnimux/internal/attach/planner"
	"github.com/cnimux/cnimux/internal/attach/record"
	"github.com/cnimux/cnimux/internal/attach/recovery"
	"github.com/cnimux/cnimux/internal/attach/step"
	"github.com/cnimux/cnimux/internal/cni"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/result"
)

// Plugin returns cnimux, which reports each ADD and DEL to a journal. The steps are the features'.
func Plugin(journal engine.Journal, steps ...step.Step) cni.Plugin {
	begin := func(r *cni.Request) *call {
		c := newCall(r, journal)
		c.engine.Steps = slices.Clone(steps)
		return c
	}
	return cni.Plugin{
		Name:   config.Type,
		Add:    func(ctx context.Context, r *cni.Request) ([]byte, error) { return begin(r).add(ctx) },
		Del:    func(ctx context.Context, r *cni.Request) error { return begin(r).del(ctx) },
		Check:  func(ctx context.Context, r *cni.Request) error { return begin(r).check(ctx) },
		Status: func(ctx context.Context, r *cni.Request) error { return begin(r).status(ctx) },
		GC:     func(ctx context.Context, r *cni.Request) error { return begin(r).gc(ctx) },
	}
}

// call is a request, with what its config makes of cnimux.
type call struct {
	*cni.Request
	begun   time.Time
	key     record.Key
	config  *config.Config
	invalid error // what is wrong with the config, which DEL and CHECK can do without
	planner *planner.Planner
	engine  engine.Engine
}

func newCall(r *cni.Request, journal engine.Journal) *call {
	key := record.Key{Network: r.Name, ContainerID: r.ContainerID, Interface: r.Interface}
	c := &call{Request: r, begun: time.Now(), key: key}
	cfg, err := parse(r.Config)
	if fault, ok := errors.AsType[*config.Error](err); ok { // the first; cnimuxctl validate shows them all
		c.invalid = cni.Coded(types.ErrInvalidNetworkConfig, fmt.Errorf("cnimux config: %w", fault))
	}
	cfg.Name, cfg.CNIVersion = r.Name, r.CNIVersion
	log := newLogger(cfg, r).With("command", r.Command, "container", r.ContainerID)
	c.config, c.planner = cfg, planner.New(cfg, r.Path, r.Getenv("NETCONFPATH"), log)
	c.engine = engine.Engine{Store: record.Store(cfg.StateDir), Path: r.Path, Environ: r.Environ, Log: log, Journal: journal}
	return c
}

// parse leaves out what the runtime has added since ADD, if that takes the config over its limit.
func parse(data []byte) (*config.Config, error) {
	var keys map[string]json.RawMessage
	if len(data) > config.MaxSize && json.Unmarshal(data, &keys) == nil {
		for _, key := range []string{"prevResult", cni.ValidKey, cni.MisprintedValidKey} {
			delete(keys, key)
		}
		data, _ = json.Marshal(keys) // it was JSON a moment ago
	}
	return config.Parse(data)
}

func newLogger(cfg *config.Config, r *cni.Request) *slog.Logger {
	var level slog.Level
	if level.UnmarshalText([]byte(cfg.LogLevel)) != nil {
		level = slog.LevelWarn
	}
	options := &slog.HandlerOptions{Level: level}
	log := slog.New(slog.NewTextHandler(r.Stderr, options))
	if !filepath.IsAbs(cfg.LogFile) {
		return log
	}
	file, err := os.OpenFile(cfg.LogFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		log.Warn("logging to stderr, as logFile cannot be opened", "error", err)
		return log
	}
	return slog.New(slog.NewTextHandler(file, options))
}

// report journals the call. The record may be nil.
func (c *call) report(command engine.Command, rec *record.Record, err error) {
	c.engine.Report(engine.Event{Command: command, Key: c.key, Record: rec, Args: c.Args, Took: time.Since(c.begun), Err: err})
}

// prevResult returns the result that the runtime passed, or nil.
func (c *call) prevResult() (*types100.Result, error) {
	if c.config.PrevResult == nil {
		return nil, nil
	}
	prev, err := result.Decode(c.config.PrevResult)
	if err != nil {
		return nil, cni.Coded(types.ErrDecodingFailure, fmt.Errorf("prevResult: %w", err))
	}
	// Before CNI 0.3.0 a result names no interface, and means the runtime's.
	if len(prev.Interfaces) == 0 {
		prev = result.Follow(nil, c.Netns, result.Part{Interface: c.Interface, Result: prev})
	}
	return prev, nil
}

// load returns the call's record, one rebuilt in the place of a damaged one, or nil.
func (c *call) load() (*record.Record, error) {
	rec, err := c.engine.Store.Load(c.key)
	if _, unusable := errors.AsType[*record.Unusable](err); unusable {
		return c.rebuild(err), nil
	}
	return rec, cni.Coded(types.ErrIOFailure, err)
}

func (c *call) rebuild(loadErr error) *record.Record {
	lost := recovery.Request{
		Key: c.key, Netns: c.Netns, Args: c.Args, Planner: c.planner, Store: c.engine.Store, Log: c.engine.Log,
	}
	if c.Command != "ADD" { // whose prevResult is the earlier plugins' alone
		lost.Cached, _ = c.prevResult()
	}
	return lost.Rebuild(loadErr)
}
