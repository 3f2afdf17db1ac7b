package mux

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/cnimux/cnimux/internal/delegate"
)

// attachAll runs every network, and returns the first failure in the plan's
// order that is not an optional network's.
func (s *session) attachAll(ctx context.Context, taken []string) error {
	if err := s.demoteInherited(); err != nil {
		return err
	}
	alone, together := s.schedule(s.rec.Parallel)
	for _, i := range alone {
		if err := s.settle(ctx, i, s.attach(ctx, i, taken), &taken); err != nil {
			return err
		}
	}
	failures := s.sideBySide(together, func(i int) error { return s.attach(ctx, i, taken) })
	var clashed []int
	for _, i := range together {
		if clash(failures[i]) {
			clashed = append(clashed, i)
		} else if err := s.settle(ctx, i, failures[i], &taken); err != nil {
			return err
		}
	}
	for _, i := range clashed {
		if err := s.settle(ctx, i, s.attachAgain(ctx, i, taken), &taken); err != nil {
			return err
		}
	}
	return nil
}

// schedule splits the attachments into those that run one at a time and those
// that then run side by side. Cilium must find no other default route being added.
func (s *session) schedule(parallel bool) (alone, together []int) {
	for i, a := range s.rec.Plan.Attachments {
		if parallel && !a.Cilium {
			together = append(together, i)
		} else {
			alone = append(alone, i)
		}
	}
	return alone, together
}

// sideBySide runs work for each of the given attachments, and returns the
// errors by attachment. It lets all finish: a plugin cut short leaves more mess.
func (s *session) sideBySide(attachments []int, work func(int) error) []error {
	errs := make([]error, len(s.rec.Progress))
	var group sync.WaitGroup
	for _, i := range attachments {
		group.Go(func() { errs[i] = guard(func() error { return work(i) }) })
	}
	group.Wait()
	return errs
}

// clash reports whether a plugin tripped over what another had just made,
// such as its default route. Plugins have no code for that, only these words.
func clash(err error) bool {
	return err != nil && !delegate.Unfinished(err) && strings.Contains(strings.ToLower(err.Error()), "exists")
}

// attachAgain gives a network that clashed a second try, alone.
func (s *session) attachAgain(ctx context.Context, i int, taken []string) error {
	s.log.Info("attaching a network again, alone", "network", s.rec.Plan.Attachments[i].Name)
	if err := s.detach(ctx, i, s.rec.Timeout); err != nil {
		return err
	}
	s.rec.Reset(i)
	return s.attach(ctx, i, taken)
}

// settle deals with how an attachment went, before the next one starts.
func (s *session) settle(ctx context.Context, i int, err error, taken *[]string) error {
	a := s.rec.Plan.Attachments[i]
	if err == nil {
		*taken = append(slices.Clip(*taken), a.Interface)
		err = s.demote(i)
	}
	if err == nil {
		return nil
	}
	if !a.Optional {
		return fmt.Errorf("%s: %w", a, err)
	}
	s.log.Warn("skipping an optional network", "network", a.Name, "interface", a.Interface, "error", err)
	s.rec.Progress[i].Skipped = err.Error()
	if err = s.detach(ctx, i, s.rec.Timeout/optionalShare); err != nil {
		// What is left waits for DEL, but must carry no traffic until then.
		s.log.Warn("an optional network is not fully undone", "error", errors.Join(err, s.ns.Discard(a.Interface)))
	}
	return s.rec.Note(i)
}
