package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/cnimux/cnimux/internal/mux"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/internal/text"
	"github.com/cnimux/cnimux/pkg/config"
)

// What gc did with a record.
const (
	undone    = "undone"
	wouldUndo = "would-undo"
	failed    = "failed"
	kept      = "kept"
)

type collected struct {
	ID      string `json:"id"`
	Network string `json:"network"`
	Outcome string `json:"outcome"`
	Reason  string `json:"reason"`
	Error   string `json:"error,omitempty"`
}

func gcCommand() *cli.Command {
	return &cli.Command{
		Name:  "gc",
		Usage: "undo failed DELs and attachments whose namespace is gone",
		Description: "It never touches a live allocation, so it is safe at any time.\n\n" + examples(
			"sudo cnimuxctl gc --dry-run", "see what it would undo",
			"sudo cnimuxctl gc", "undo it"),
		Flags:  []cli.Flag{&cli.BoolFlag{Name: "dry-run", Usage: "change nothing", DisableDefaultText: true}},
		Before: arguments(0),
		Action: gc,
	}
}

func gc(c *cli.Context) error {
	keys, err := keysOf(c)
	if err != nil {
		return err
	}
	report := []collected{}
	for i, key := range keys {
		if c.Err() != nil {
			break
		}
		progress(fmt.Sprintf("[%d/%d] %s", i+1, len(keys), text.Escape(shortID(key.ContainerID))))
		if one := collect(c, key); one.Outcome != "" {
			report = append(report, one)
		}
	}
	progress("")
	err = show(c, report, func(p *page) {
		var rows [][]string
		for _, one := range report {
			rows = append(rows, []string{one.Outcome, shortID(one.ID), one.Network, cmp.Or(one.Error, one.Reason)})
		}
		if p.table(rows, 0); rows == nil {
			p.line("nothing to undo")
		}
	})
	if err == nil && slices.ContainsFunc(report, func(one collected) bool { return one.Outcome == failed }) {
		return errReported
	}
	return cmp.Or(err, context.Cause(c.Context))
}

// progress replaces the line that it wrote last.
func progress(line string) {
	if isTerminal(os.Stderr) {
		fmt.Fprint(os.Stderr, "\r\x1b[K", line)
	}
}

// collect gives no outcome for a record that is in use.
func collect(c *cli.Context, key stored) collected {
	one := collected{ID: key.ContainerID, Network: key.Network}
	abandoned := func(rec *record.Record) bool {
		one.Reason = rec.Abandoned()
		return one.Reason != ""
	}
	// A first look without the lock keeps gc out of live allocations' way.
	rec, err := key.store.Load(key.Key)
	switch _, unusable := errors.AsType[*record.Unusable](err); {
	case unusable:
		one.Outcome, one.Reason = kept, err.Error()
		return one
	case err != nil:
	case rec != nil && !abandoned(rec), rec == nil && c.Bool("dry-run"):
		return one
	case c.Bool("dry-run"):
		one.Outcome = wouldUndo
	default:
		site := siteOf(c)
		call := &mux.Call{Config: &config.Config{StateDir: string(key.store)}, Environ: os.Environ(), Log: site.Log}
		if c.IsSet("cni-path") {
			call.Path = site.Path // else the record's own
		}
		var tried bool
		if tried, err = call.Reap(c.Context, key.Key, abandoned); tried {
			one.Outcome = undone
		}
	}
	if err != nil {
		one.Outcome, one.Error = failed, text.Line(err.Error(), 2000)
	}
	return one
}
