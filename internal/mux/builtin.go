package mux

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/cnimux/cnimux/internal/cilium"
	"github.com/cnimux/cnimux/internal/host"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
)

// This file has the steps that two networks need around their plugins:
// nomad-bridge and Cilium.

// sharedLock names the lock, if any, that an attachment shares with other allocations.
func (s *session) sharedLock(a plan.Attachment) string {
	switch id := s.rec.ContainerID; {
	case a.Name == config.NomadBridge:
		return a.Name
	case a.Cilium:
		// cilium-cni names a temporary link after the id's first five characters.
		return fmt.Sprintf("cilium-%x", id[:min(5, len(id))])
	}
	return ""
}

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

// throughRelay runs cilium-cni so that its endpoint is born with its identity,
// and fails unless the agent confirms that.
func (s *session) throughRelay(ctx context.Context, a plan.Attachment, run func(context.Context, ...string) error) error {
	agent, labels := cilium.Agent(s.rec.Cilium.Socket), s.rec.Cilium.Labels
	if err := agent.Await(ctx); err != nil {
		return err
	}
	lock, err := s.store.LockShared(ctx, s.sharedLock(a))
	if err != nil {
		return err
	}
	defer lock.Unlock()
	relay, err := agent.Relay(ctx, labels)
	if err != nil {
		return err
	}
	late, stop := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stop(nil)
	defer context.AfterFunc(ctx, func() { time.AfterFunc(cilium.Grace, func() { stop(context.Cause(ctx)) }) })()
	err = run(late, cilium.SocketVariable+"="+relay.Socket)
	if relayErr := relay.Close(); err != nil {
		return cmp.Or(relayErr, err)
	}
	return agent.Verify(ctx, s.rec.ContainerID, a.Interface, labels)
}

// ciliumIsUp spares CHECK the 30 seconds that cilium-cni waits for an agent that is down.
func (s *session) ciliumIsUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	return cilium.Agent(s.rec.Cilium.Socket).Await(ctx)
}
