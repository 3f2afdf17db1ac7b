//go:build docker

package docker

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

const (
	asked     = "10.30.0.50"
	selection = `[{"name": "fixed", "ips": ["` + asked + `/24"]}]`
)

// asking returns a version of a job that asks for an address.
func asking(version, canaries int) string {
	return cluster.Spec("web", network(selection), server,
		fmt.Sprintf("meta = { version = %d }", version),
		fmt.Sprintf("update {\ncanary = %d\nmin_healthy_time = \"0s\"\n}", canaries))
}

func TestAnAskedAddressGoesToAReplacementButNotToACanary(t *testing.T) {
	onSite(t, cluster.DockerOptions{}, func(h *rig.Host, s *site) {
		// Unlike host-local, static gives any address to whoever asks.
		h.Network("fixed", `{"type": "macvlan", "master": "lan0", "capabilities": {"ips": true}, "ipam": {"type": "static"}}`)
		before := h.SnapshotNetwork()
		holds := func(alloc *cluster.Alloc) {
			h.Helper()
			h.Equal("address of "+alloc.ID, alloc.Addresses("eth2"), []string{asked})
			s.lan.Sh("ip neighbour flush all")
			h.Equal("client on the LAN", s.lan.Reach(asked+":8080"), lanPeer)
		}

		first := s.listening(s.Run(asking(1, 0)))
		s.Submit(asking(2, 0))
		second := s.listening(first.Successor())
		h.Equal("the first successor", first.Info().NextAllocation, second.ID)
		s.await("the first to be released", func() bool {
			return s.docker.Sh("docker ps --all --quiet --filter name=%s", first.ID) == ""
		})
		holds(second)

		s.Submit(asking(3, 1))
		h.Contains(s.refusedCanary("web"), asked, second.ID)
		holds(second)

		// Nomad only sometimes sends a replacement's ADD between the old task's end and its DEL, so
		// the test does. The pause container still runs then, and must not pass for a task.
		early := h.Allocation("early", rig.Config(`"selectable": [{"name": "fixed", "allow": ["ips"]}]`))
		early.Args = "NOMAD_NAMESPACE=default;NOMAD_JOB_ID=web;CNIMUX_NETWORKS=" + selection
		h.Must(s.client.Process.Signal(syscall.SIGSTOP))
		early.Fails("ADD", asked, second.ID)
		s.docker.Sh("docker stop serve-%s", second.ID)
		early.OK("ADD")
		early.Stop()
		h.Must(s.client.Process.Signal(syscall.SIGCONT))

		s.stop(second)
		before.Restored()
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
