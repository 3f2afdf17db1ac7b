//go:build docker

package docker

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

const quickRestart = "restart {\nattempts = 10\ndelay = \"1s\"\n}"

// restartDocker holds the client still meanwhile: Nomad gives up on a task whose
// restart falls due while dockerd is down, and on a busy machine one would.
func (s *site) restartDocker() {
	s.h.Helper()
	s.h.Must(s.client.Process.Signal(syscall.SIGSTOP))
	s.docker.Restart()
	s.h.Must(s.client.Process.Signal(syscall.SIGCONT))
}

// restarted waits until Nomad has restarted the task that listens, and enters it.
func (s *site) restarted(alloc *cluster.Alloc) {
	s.h.Helper()
	s.await("the task to restart", func() bool {
		task := alloc.Info().TaskStates["serve"]
		return task.Restarts > 0 && task.State == "running"
	})
	s.docker.Enter(alloc, "serve")
	s.await("the task to listen", func() bool { return alloc.Sh("ss -Hlt sport = 8080") != "" })
}

func TestWithLiveRestoreNoRestartTakesANetwork(t *testing.T) {
	onSite(t, cluster.DockerOptions{LiveRestore: true}, func(h *rig.Host, s *site) {
		h.Contains(h.Sh("cnimuxctl doctor | tr -s ' '"), "ok Docker containers outlive a restart")
		before := h.SnapshotNetwork()
		alloc := s.serve("web", network(""), quickRestart)
		addresses := alloc.Sh("ip -brief address show scope global")
		// A connection from the namespace, which does not end with the task.
		held := alloc.Start("probe", "hold", storagePeer+":9000")
		unharmed := func() {
			h.Helper()
			next := fmt.Sprintf("echo %d\n", strings.Count(h.Read(held.Log), "echo")+3)
			s.await("more echoes", func() bool { return strings.Contains(h.Read(held.Log), next) })
			h.Equal("addresses", alloc.Sh("ip -brief address show scope global"), addresses)
			s.isAttached(alloc)
			h.Contains(h.Sh("cnimuxctl list"), "whole")
			h.Equal("gc", h.Sh("cnimuxctl gc"), "nothing to undo")
		}

		s.client.Restart()
		s.await("CHECK to pass", func() bool { return len(h.Seen("CHECK")) == 1 })
		unharmed()
		h.Equal("restarts of the task", alloc.Info().TaskStates["serve"].Restarts, 0)

		s.restartDocker()
		s.restarted(alloc)
		unharmed()

		s.client.Restart()
		s.await("CHECK to pass again", func() bool { return len(h.Seen("CHECK")) == 2 })
		unharmed()

		s.client.Stop()
		s.docker.Restart()
		s.client.Start()
		s.await("CHECK to pass a third time", func() bool { return len(h.Seen("CHECK")) == 3 })
		unharmed()

		held.Stop(syscall.SIGKILL)
		s.stop(alloc)
		h.Equal("what Nomad sent", s.sent(), "[ADD CHECK CHECK CHECK DEL]")
		before.Restored()
	})
}
