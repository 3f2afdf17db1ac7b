package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cnimux/cnimux/internal/journal"
	"github.com/cnimux/cnimux/internal/record"
)

// Collect undoes a record if its allocation is dead, or else what a killed attach
// or detach left of it, and returns the verdict. It
// takes a record that another call is working on to be alive, and sweeps up the
// files of a call that was killed before it had a record.
func (e Engine) Collect(ctx context.Context, key record.Key) (Verdict, error) {
	return e.collect(ctx, key, e.Judge)
}

// CollectUnlisted is Collect for a record whose runtime says that it is dead.
func (e Engine) CollectUnlisted(ctx context.Context, key record.Key) (Verdict, error) {
	return e.collect(ctx, key, func(context.Context, *record.Record) Verdict {
		return Verdict{Dead, "the runtime does not list it"}
	})
}

func (e Engine) collect(
	ctx context.Context, key record.Key, judge func(context.Context, *record.Record) Verdict,
) (Verdict, error) {
	op, err := e.Begin(ctx, key, 0)
	if errors.Is(err, record.ErrBusy) {
		return Verdict{}, nil
	} else if err != nil {
		return Verdict{}, err
	}
	defer op.End()
	rec, err := e.Store.Load(key)
	if err != nil {
		return Verdict{}, err
	} else if rec == nil {
		return Verdict{}, e.Store.Remove(key)
	}
	verdict := judge(ctx, rec)
	if !verdict.Collectable() {
		return verdict, nil
	}
	op.budget = e.newBudget(rec.Timeout)
	if verdict.Fate == Dead {
		err = op.undoWhole(ctx, rec)
	} else {
		err = op.finishChange(ctx, rec)
	}
	return verdict, err
}

func (op *Operation) undoWhole(ctx context.Context, rec *record.Record) error {
	err := op.Undo(ctx, rec, "")
	for _, a := range rec.Attachments {
		if err == nil && a.AwaitsDel() { // which DEL only logs
			err = fmt.Errorf("%s, which was skipped, still fails its DEL; it failed ADD with: %s", a, a.Skipped)
		}
	}
	op.Report(journal.New(journal.GC, op.key, rec, time.Since(op.budget.begun), err))
	return err
}

func (op *Operation) finishChange(ctx context.Context, rec *record.Record) error {
	al, err := op.enter(ctx, rec)
	if err != nil {
		return err
	}
	defer al.ns.Close()
	leaving := slices.DeleteFunc(slices.Clone(rec.Attachments), func(a *record.Attachment) bool { return !a.Transient })
	err = al.removeTransient(ctx, op.budget.end())
	op.Report(journal.New(journal.Detach, op.key, rec, time.Since(op.budget.begun), err, leaving...))
	return err
}
