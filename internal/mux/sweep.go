package mux

import (
	"context"

	"github.com/cnimux/cnimux/internal/host"
	"github.com/cnimux/cnimux/internal/record"
)

// sweep removes what an ADD that was cut off may have left and no plugin's DEL
// knows of: a shared lock's file, and a lease with no owner.
func (s *session) sweep(ctx context.Context) {
	if s.rec.State != record.Adding && !s.rec.Namespace.Rebooted() {
		return
	}
	for _, a := range s.rec.Plan.Attachments {
		if name := s.sharedLock(a); name != "" {
			s.store.SweepShared(name)
		}
		for _, plugin := range a.Network.Plugins {
			if plugin.IPAM != "host-local" {
				continue
			}
			err := bounded(context.WithoutCancel(ctx), s.rec.Timeout, func() error {
				return host.SweepLeases(plugin.Setting("ipam", "dataDir"), a.Network.Name)
			})
			if err != nil {
				s.log.Warn("a lease with no owner may remain", "network", a.Name, "error", err)
			}
		}
	}
}
