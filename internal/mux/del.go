package mux

import (
	"context"
	"errors"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/record"
)

// del undoes the record, or with no usable one, what the config suggests.
func (c *Call) del(ctx context.Context) error {
	lock, err := c.lockIfAble(ctx)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	rec, err := c.store().Load(c.key())
	if _, unusable := errors.AsType[*record.Unusable](err); err != nil && !unusable {
		return coded(types.ErrIOFailure, err)
	}
	if rec == nil {
		rec = c.rebuild(err)
	}
	return c.undo(ctx, rec, lock)
}
