package mux

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/cnimux/cnimux/internal/delegate"
	"github.com/cnimux/cnimux/internal/record"
)

// undo removes all that a record describes. It serves DEL, GC, cnimuxctl gc
// and an ADD that finds an earlier one.
func (c *Call) undo(ctx context.Context, rec *record.Record, lock *record.Lock) error {
	ns := rec.Namespace.Find(c.Netns)
	defer ns.Close()
	return c.session(rec, lock, ns).undo(ctx)
}

// rollback undoes a failed ADD. It sends DEL to networks that ADD never
// reached, too: after a reboot that lost the record they may hold a stale
// lease, and Nomad has too few tries to find those one at a time.
func (s *session) rollback(ctx context.Context, cause error) {
	if delegate.Unfinished(cause) {
		_ = s.lock.Settle() // a descendant may have escaped the kill
		s.runner.Hold = s.lock.Family()
	}
	for i, a := range s.rec.Plan.Attachments {
		if a.Cilium && s.rec.Progress[i].Started == 0 {
			// Its agent keeps no stale lease, and may be why ADD failed.
			for k := range a.Network.Plugins {
				s.rec.Progress[i].Undone = append(s.rec.Progress[i].Undone, k)
			}
		}
		s.note(i)
	}
	if err := guard(func() error { return s.undo(ctx) }); err != nil {
		s.log.Error("the rollback is incomplete; the next DEL or cnimuxctl gc will finish it", "error", err)
	}
}

// undo goes through the attachments in reverse, past errors. What failed stays
// in the record for a later call; otherwise the record goes too.
func (s *session) undo(ctx context.Context) error {
	s.sweep(ctx)
	s.tolerate(s.rec.Enter(record.Deleting))
	// Giving a link its own name back needs that name to be free again.
	renamed := slices.ContainsFunc(s.rec.Progress, func(p record.Progress) bool { return p.OwnName != "" })
	alone, together := s.schedule(s.rec.Parallel && !renamed)
	errs := s.sideBySide(together, func(i int) error { return s.detach(ctx, i, s.rec.Timeout) })
	for _, i := range slices.Backward(alone) {
		errs[i] = s.detach(ctx, i, s.rec.Timeout)
	}
	if s.ns != nil && s.rec.Plan.Routed {
		errs = append(errs, s.router().Clear(len(s.rec.Plan.Inherited) > 0))
	}
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	if len(errs) == 0 {
		return s.store.Remove(s.rec.Key)
	}
	if !s.rec.Saved() {
		errs = append(errs, s.store.Save(s.rec))
	}
	return joinLine(errs)
}

// joinLine joins errors into one line that keeps the first one's code.
func joinLine(errs []error) (all error) {
	for _, err := range errs {
		if all != nil && err != nil {
			all = fmt.Errorf("%w; also %w", all, err)
		}
		all = cmp.Or(all, err)
	}
	return all
}

// detach undoes one attachment, plugin by plugin in reverse. Neither a signal
// nor ADD's deadline stops it, as Nomad would not ask again.
func (s *session) detach(ctx context.Context, i int, limit time.Duration) error {
	if !s.rec.Holds(i) {
		return nil
	}
	a, progress := s.rec.Plan.Attachments[i], &s.rec.Progress[i]
	st := s.setStage(i)
	defer st.clear()
	var errs []error
	for k := range slices.Backward(a.Network.Plugins) {
		if slices.Contains(progress.Undone, k) {
			continue
		}
		if progress.OwnName != "" && k == progress.NamedBy {
			st.rename(progress.OwnName)
		}
		if err := s.delPlugin(context.WithoutCancel(ctx), i, k, st, limit); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", a, err))
			continue
		}
		progress.Undone = append(progress.Undone, k)
		s.note(i)
	}
	if errs == nil {
		_ = st.discard() // every plugin is done with it
	}
	return joinLine(errs)
}

func (s *session) delPlugin(ctx context.Context, i, k int, st *stage, limit time.Duration) error {
	call := s.call("DEL", i, k)
	call.Netns, call.Prev = st.path(), st.prev
	err := runWithin(ctx, s.runner, limit, call)
	if err != nil && st.standIn && !call.Plugin.Masquerades && !delegate.Inconclusive(err) {
		// It saw through the stand-in, as host-device does; tell it the truth.
		call.Netns = ""
		err = runWithin(ctx, s.runner, limit, call)
	}
	// A plugin that never ran, or failed in good order, holds nothing, and its
	// DEL often fails for the reason that its ADD did. Keeping that failure
	// would block every later ADD, long after the cause is mended.
	progress := s.rec.Progress[i]
	refused := k == progress.Started-1 && progress.Refused && !delegate.Unfinished(err)
	if err != nil && (k >= progress.Started || refused) && (k > 0 || st.discard() == nil) {
		s.log.Info("ignoring a failed DEL of a plugin that made nothing", "network", call.Network.Name, "error", err)
		return nil
	}
	return err
}

// note writes progress down where failing to must not stop the work.
func (s *session) note(i int) { s.tolerate(s.rec.Note(i)) }

func (s *session) tolerate(writeErr error) {
	if writeErr != nil {
		s.behind.Do(func() { s.log.Warn("the record is not up to date", "error", writeErr) })
	}
}
