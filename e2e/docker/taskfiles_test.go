//go:build docker

package docker

import (
	"fmt"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestTasksOfEveryDriverReadTheirFiles(t *testing.T) {
	onSite(t, cluster.DockerOptions{}, func(h *rig.Host, s *site) {
		s.client.UseDefaultAllocDir()
		victim := h.Write(rig.Scratch+"/victim", "mine")
		// Each task reports, and then leaves traps: in the files' places, and on the disk that its successor gets.
		const script = `cd $NOMAD_ALLOC_DIR; grep -h '"ip6"' cnimux.json; ls data; ` +
			`echo uid $(id -u) has $CNIMUX_IP_nomad_bridge $CNIMUX_INTERFACE_storage $CNIMUX_CIDR_storage; ` +
			`until [ -e go ]; do sleep 0.1; done; for name in cnimux.env cnimux.json .cnimux.draft; do ` +
			`ln -sf ` + rig.Scratch + `/victim $name; ln -sf ` + rig.Scratch + `/victim data/$name; done; echo trapped; exec sleep 1800`
		const nobody = `user = "nobody"`
		spec := func(version int) string {
			return cluster.Spec("told", network(""), "ephemeral_disk { sticky = true }",
				cluster.WithBlocks(cluster.Task("raw", script), cluster.LoadVariables, fmt.Sprintf("env { VERSION = %d }", version)),
				cluster.WithBlocks(cluster.ExecTask("exec", script), cluster.LoadVariables, nobody),
				cluster.WithBlocks(cluster.DockerTask("docker", script), cluster.LoadVariables, `user = "65534"`))
		}
		isTold := func(alloc *cluster.Alloc) {
			h.Helper()
			s.docker.Enter(alloc, "docker")
			bridge, storage := alloc.Addresses("eth0"), alloc.Addresses("eth1")
			for task, uid := range map[string]int{"raw": 0, "exec": 65534, "docker": 65534} {
				h.Contains(alloc.AwaitLog(task, " has "),
					fmt.Sprintf("uid %d has %s eth1 %s/24", uid, bridge[0], storage[0]), fmt.Sprintf(`"ip6": %q`, storage[1]))
			}
		}

		first := s.Run(spec(1))
		isTold(first)
		h.Write(s.client.AllocDir()+"/"+first.ID+"/alloc/go", "")
		first.AwaitLog("raw", "trapped")

		s.Submit(spec(2))
		second := first.Successor()
		isTold(second)
		h.Contains(second.Logs("raw"), "cnimux.env\ncnimux.json\n")
		h.Equal("the file that the links name", h.Read(victim), "mine")
		s.stop(second)
	})
}
