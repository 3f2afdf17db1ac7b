// Package step is what a feature implements to take part in an allocation's life. The engine has one list of
// steps, and each verb goes through it: ADD, attach, detach and repair call Do, list and doctor Check, and DEL Undo.
package step

import (
	"context"
	"log/slog"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/attach/record"
	"github.com/cnimux/cnimux/internal/linux/sandbox"
	"github.com/cnimux/cnimux/pkg/config"
)

// Step is one part of what an allocation gets.
type Step interface {
	// Do brings the allocation in line with its record, from any state that an earlier call left.
	// If ADD gets a *sandbox.LinkError of an optional network, it skips that network and does the step again.
	Do(context.Context, *Allocation) error
	// Check returns the first thing that the allocation lacks. It changes nothing, and runs no plugin.
	Check(*Allocation) error
	// Undo removes what Do made. Steps are undone in their order, so the interfaces go before what guards them.
	Undo(context.Context, *Allocation) error
}

// PerNetwork is a step that also has work around each network's plugins. Only AfterDel may overlap another call.
type PerNetwork interface {
	// Reserve completes the record before it is saved with new attachments.
	Reserve(*Allocation) error
	BeforeAdd(*Allocation, *record.Attachment) error
	// AfterAdd may change the attachment's progress, which is then noted.
	AfterAdd(*Allocation, *record.Attachment) error
	AfterDel(*Allocation, *record.Attachment) error
}

// Reader is a step that reads a large file in ADD, and can do so while Nomad is asked about the job.
type Reader interface {
	// ReadAhead writes nothing, and returns at once. The step that it returns serves this ADD in the receiver's place.
	ReadAhead(*config.Config) Step
}

// Eager is a step that does a part of ADD while the plugins run.
type Eager interface {
	// Begin comes before the first plugin. It returns nil if the step has nothing to do early.
	Begin(*Allocation) (*Early, error)
}

// Early is the rest of an Eager step's part in ADD.
type Early struct {
	// Meanwhile runs beside the plugins, so it must not touch the record. Finish does whatever it has not managed.
	Meanwhile func(context.Context) error
	// Finish is called in place of Do, once Meanwhile has ended.
	Finish func(context.Context) error
}

// Allocation is what a step works on.
type Allocation struct {
	*record.Record
	Sandbox *sandbox.Sandbox // nil in Undo and AfterDel if the namespace is gone
	Prev    *types100.Result // in ADD, of the plugins before cnimux; else nil
	DNS     *types.DNS       // in ADD, a step may set it to replace the networks' in the result
	Store   record.Store
	Log     *slog.Logger
	// Cautious asks Do and Check to pass over what the task may have changed on purpose.
	Cautious bool
}
