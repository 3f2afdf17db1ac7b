//go:build docker

package docker

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

// rescheduled returns a job whose failed allocations are replaced.
func rescheduled(name string) string {
	return strings.Replace(cluster.Spec(name, network(""), quickRestart, server),
		"attempts  = 0", "attempts = 5\ninterval = \"1h\"\ndelay = \"5s\"\ndelay_function = \"constant\"", 1)
}

func TestWithoutLiveRestoreAStrandedTaskIsRescheduled(t *testing.T) {
	onSite(t, cluster.DockerOptions{}, func(h *rig.Host, s *site) {
		before := h.SnapshotNetwork()
		alloc := s.listening(s.Run(rescheduled("web")))
		lease := "/run/cni/nomad/" + alloc.Address()

		s.client.Restart()
		s.await("CHECK to pass", func() bool { return len(h.Seen("CHECK")) == 1 })
		s.isAttached(alloc)

		s.restartDocker()
		s.restarted(alloc)
		h.Equal("links in the new namespace", alloc.Links(), "[]")
		// Nomad still advertises the address, so no other allocation may get it.
		h.Contains(h.Sh("cnimuxctl gc"), "kept", "Docker restarted")
		h.Contains(h.Read(lease), alloc.ID)
		list := h.Sh("cnimuxctl list")
		h.Contains(list, alloc.ID[:8], "half-made")
		h.Lacks(list, "whole")
		h.Contains(h.Sh("cnimuxctl doctor | tr -s ' '"), "FAIL allocation "+alloc.ID+" Docker restarted")

		s.client.Restart()
		s.await("the allocation to fail", func() bool {
			if len(h.Seen("ADD")) > 1 && alloc.Info().ClientStatus == api.AllocClientStatusRunning {
				h.Fatalf("ADD succeeded in a namespace that the task is not in:\n%s", h.Sh("cnimuxctl list"))
			}
			return alloc.Info().ClientStatus == api.AllocClientStatusFailed
		})
		next := s.listening(alloc.Successor())
		s.isAttached(next)

		// With the client down too, as in a reboot, no task is left running in the wrong place.
		s.client.Stop()
		s.docker.Restart()
		s.client.Start()
		s.restarted(next)
		h.Equal("links after both restarts", next.Links(), "[eth0 eth1]")
		h.Equal("source on storage", next.Reach(storagePeer+":9000"), next.Addresses("eth1")[0])
		h.Equal("client of the mapped port", s.client.Outside.Reach(next.Port("app")), cluster.OutsideAddress)

		s.stop(next)
		before.Restored()
	})
}

// gate is a plugin whose DEL waits for a file, and says that it does.
const gate = `#!/bin/sh
if [ "$CNI_COMMAND" = DEL ]; then
	touch ` + rig.Scratch + `/waiting
	until [ -e ` + rig.Scratch + `/open ]; do sleep 0.05; done
fi
exec ` + rig.BinDir + `/fault
`

func TestJobsThatStopWhileDockerRestartsLeaveNoRule(t *testing.T) {
	onSite(t, cluster.DockerOptions{}, func(h *rig.Host, s *site) {
		h.Sh("chmod +x %s", h.Write(rig.BinDir+"/gate", gate))
		h.Network("gated", `{"type": "bridge", "bridge": "gated0", "isGateway": true, "ipMasq": true,
			"ipam": {"type": "host-local", "subnet": "10.50.0.0/24"}}`, `{"type": "firewall"}`, `{"type": "gate"}`)
		before := h.SnapshotNetwork()
		// The tasks wait for a restart, so it is the test that decides when DEL comes.
		const slowRestart = "restart {\nattempts = 1\ndelay = \"20m\"\n}"
		var allocs []*cluster.Alloc
		for i, selection := range []string{"gated", "", "", ""} {
			allocs = append(allocs, s.serve(fmt.Sprint("job", i), network(selection), slowRestart))
		}
		stop := func(alloc *cluster.Alloc) { s.Nomad("job stop -detach %s", alloc.Info().JobID) }
		deleted := func(alloc *cluster.Alloc) {
			h.Helper()
			s.await("DEL of "+alloc.Name, func() bool { return !strings.Contains(h.Sh("cnimuxctl list"), alloc.ID[:8]) })
		}

		// The namespace goes in the middle of one DEL, and while another waits its turn.
		stop(allocs[0])
		s.await("DEL to begin", func() bool { return slices.Contains(strings.Fields(h.Sh("ls %s", rig.Scratch)), "waiting") })
		stop(allocs[1])
		s.docker.Stop()
		h.Write(rig.Scratch+"/open", "")
		deleted(allocs[0])
		deleted(allocs[1])

		// One DEL comes while dockerd is down, and one when its pause container has another namespace.
		stop(allocs[2])
		deleted(allocs[2])
		s.docker.Start()
		stop(allocs[3])
		deleted(allocs[3])
		before.Restored()
	})
}
