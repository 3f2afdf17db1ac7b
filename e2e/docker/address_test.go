//go:build docker

package docker

import (
	"fmt"
	"testing"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

const asked = "10.30.0.50"

// asking returns a version of a job that asks for one address on a network.
func asking(name, on string, version, canaries int) string {
	return cluster.Spec(name, network(fmt.Sprintf(`[{"name": %q, "ips": ["%s/24"]}]`, on, asked)), server,
		fmt.Sprintf("meta = { version = %d }", version),
		fmt.Sprintf("update {\ncanary = %d\nmin_healthy_time = \"0s\"\n}", canaries))
}

// A pause container outlives its tasks, so a process in the namespace does not show that one runs.
func TestAnAskedAddressGoesToAReplacementButNotToACanary(t *testing.T) {
	onSite(t, cluster.DockerOptions{}, func(h *rig.Host, s *site) {
		// Unlike lan's host-local, static gives any address to whoever asks.
		h.Network("fixed", `{"type": "macvlan", "master": "lan0", "capabilities": {"ips": true}, "ipam": {"type": "static"}}`)
		before := h.SnapshotNetwork()
		for _, on := range []string{"fixed", "lan"} {
			h.Step(on, func() {
				holds := func(alloc *cluster.Alloc) {
					h.Helper()
					h.Equal("address of "+alloc.ID, alloc.Addresses("eth2"), []string{asked})
					s.lan.Sh("ip neighbour flush all")
					h.Equal("client on the LAN", s.lan.Reach(asked+":8080"), lanPeer)
				}
				first := s.listening(s.Run(asking(on, on, 1, 0)))
				s.Submit(asking(on, on, 2, 0))
				second := s.listening(first.Successor())
				h.Equal("the first successor", first.Info().NextAllocation, second.ID)
				s.await("the first to be released", func() bool {
					return s.docker.Sh("docker ps --all --quiet --filter name=%s", first.ID) == ""
				})
				holds(second)

				s.Submit(asking(on, on, 3, 1))
				h.Contains(s.refusedCanary(on), asked, second.ID[:8])
				holds(second)
				s.stop(second)
				before.Restored()
			})
		}
	})
}

// refusedCanary waits for a job's canary to fail, and returns why it did.
func (s *site) refusedCanary(job string) (why string) {
	s.h.Helper()
	s.await("the canary to fail", func() bool {
		stubs, _, err := s.API.Jobs().Allocations(job, false, nil)
		s.h.Must(err)
		for _, stub := range stubs {
			if stub.DeploymentStatus == nil || !stub.DeploymentStatus.Canary {
				continue
			}
			if stub.ClientStatus == api.AllocClientStatusRunning {
				s.h.Fatal("the canary runs")
			}
			if stub.ClientStatus == api.AllocClientStatusFailed {
				for _, event := range stub.TaskStates["serve"].Events {
					why += event.DisplayMessage + "\n"
				}
				return true
			}
		}
		return false
	})
	return why
}
