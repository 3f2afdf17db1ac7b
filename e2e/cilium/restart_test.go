//go:build cilium

package cilium

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

const fleetSize = 20

func TestRestartsHarmNoneOfTwentyAllocations(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		s := newSite(h)
		before := h.SnapshotNetwork()
		db, other := s.run(job{name: "db"}), s.run(job{name: "other"})
		fleet := s.track(s.Submit(fleetSpec(db.Address()))).Running(fleetSize)
		identities := s.assertFleet(fleet)
		h.Lacks(s.near.newLog(), unlabelled)

		s.near.agent.Stop(syscall.SIGTERM)
		s.near.client.Restart()
		h.Eventually("Nomad to CHECK every allocation", cluster.Patience, func() error {
			if passed := len(h.Seen("CHECK")); passed < fleetSize {
				return fmt.Errorf("%d have passed", passed)
			}
			return nil
		})
		s.assertDenied(other.Namespace, db.Address())
		s.assertConnected(fleet)

		s.near.startAgent()
		h.Eventually("the agent to restore its endpoints", cluster.Patience, func() error { return s.near.ready(fleetSize + 2) })
		h.Equal("identities", s.assertFleet(fleet), identities)
		s.assertDenied(other.Namespace, db.Address())
		s.assertConnected(fleet)
		h.Equal("ADD calls", len(h.Seen("ADD")), fleetSize)
		s.tidy(before)
	})
}

// fleetSpec is the job "web" with two groups, whose tasks each hold one
// connection to db, and end if it breaks.
func fleetSpec(db string) string {
	var groups string
	for _, name := range []string{"blue", "green"} {
		groups += fmt.Sprintf("group %[1]q {\ncount = %[2]d\nmeta { colour = %[1]q }\nnetwork { mode = \"cni/any-meta\" }\n%[3]s\n}\n",
			name, fleetSize/2, cluster.Task("main", "exec probe hold "+db+":"+port))
	}
	return "job \"web\" {\n" + groups + "}"
}

// assertFleet checks every allocation's labels, and returns each group's identity.
func (s *site) assertFleet(fleet []*cluster.Alloc) map[string]int {
	s.h.Helper()
	identities := map[string]int{}
	for _, alloc := range fleet {
		group := alloc.Info().TaskGroup
		s.assertLabels(alloc.ID, "default", "nomad:namespace=default", "nomad:job=web", "nomad:group="+group, "nomad:meta.colour="+group)
		id := s.identity(alloc.ID).ID
		if first, seen := identities[group]; seen {
			s.h.Equal("the identity of "+alloc.Name, id, first)
		}
		identities[group] = id
	}
	if len(identities) != 2 || identities["blue"] == identities["green"] {
		s.h.Errorf("the groups' identities are %v, want two that differ", identities)
	}
	return identities
}

// assertConnected wants each task's first connection to carry more echoes.
func (s *site) assertConnected(fleet []*cluster.Alloc) {
	s.h.Helper()
	var echoes []int
	for _, alloc := range fleet {
		echoes = append(echoes, strings.Count(alloc.Logs("main"), "echo "))
	}
	for i, alloc := range fleet {
		s.h.Lacks(alloc.AwaitLog("main", fmt.Sprintf("echo %d\n", echoes[i]+1)), "probe:")
		s.h.Equal("restarts of "+alloc.Name, alloc.Info().TaskStates["main"].Restarts, 0)
	}
}
