package mux

import (
	"cmp"
	"context"
	"time"

	"github.com/cnimux/cnimux/internal/cilium"
	"github.com/cnimux/cnimux/pkg/plan"
)

// throughRelay runs cilium-cni so that its endpoint is born with its identity,
// and fails unless the agent confirms that.
func (s *session) throughRelay(ctx context.Context, a plan.Attachment, run func(context.Context, ...string) error) error {
	agent, labels := cilium.Agent(s.rec.Cilium.Socket), s.rec.Cilium.Labels
	if err := agent.Await(ctx, labels...); err != nil {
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
