package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/cnimux/cnimux/internal/record"
)

// Collect undoes a record if its allocation is dead, and returns the verdict. It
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

func (e Engine) collect(ctx context.Context, key record.Key, judge func(context.Context, *record.Record) Verdict) (Verdict, error) {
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
	if verdict.Fate != Dead {
		return verdict, nil
	}
	if err = op.Undo(ctx, rec, ""); err != nil {
		return verdict, err
	}
	for _, a := range rec.Attachments {
		if a.AwaitsDel() { // which DEL only logs
			return verdict, fmt.Errorf("%s, which was skipped, still fails its DEL; it failed ADD with: %s", a, a.Skipped)
		}
	}
	return verdict, nil
}
