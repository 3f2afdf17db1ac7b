package mux

import (
	"context"
	"fmt"

	"github.com/cnimux/cnimux/internal/host"
	"github.com/cnimux/cnimux/pkg/plan"
)

// prepareBridge does what Nomad does around its own bridge's plugins. Until
// the bridge has its address it also keeps other calls out, as the plugins race
// when they make the bridge and their shared chains.
func (s *session) prepareBridge(ctx context.Context, a plan.Attachment) (release func(), err error) {
	bridge := a.Network.Plugins[0].Setting("bridge")
	lock, err := s.store.LockShared(ctx, s.sharedLock(a))
	if err != nil {
		return nil, err
	}
	for _, subnet := range a.Network.Subnets() {
		if err = bounded(ctx, s.rec.Timeout, func() error { return host.AdmitBridge(bridge, subnet) }); err != nil {
			lock.Unlock()
			return nil, fmt.Errorf("adding the rule to %s: %w", host.AdminChain, err)
		}
	}
	if held, _ := host.Addresses(bridge); len(held) == 0 {
		return lock.Unlock, nil
	}
	lock.Unlock()
	return func() {}, nil
}
