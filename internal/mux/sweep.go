package mux

import (
	"context"
	"fmt"

	"github.com/cnimux/cnimux/internal/host"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
)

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
