//go:build docker

package docker

import (
	"fmt"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestContainersOnTwoNodesMeetOnTheirSecondNetwork(t *testing.T) {
	cluster.RunWithCgroups(t, func(h *rig.Host, cgroups *cluster.Cgroups) {
		c := cluster.StartSwitched(h, cluster.Options{})
		h.Write(rig.ConfDir+"/watched.conflist", watched)
		nodes := c.AddNodes(2)
		daemons := map[string]*cluster.Docker{}
		for i, node := range nodes {
			node.Write(rig.ChildDir+"/storage.conflist", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "storage",
				"type": "macvlan", "master": %q, "ipam": {"type": "static", "addresses": [{"address": "%s%d/24"}]}}`,
				cluster.LAN, onStorage, i+1))
			daemons[node.Name] = cluster.StartDocker(h, cgroups, cluster.DockerOptions{Prefix: node.Prefix})
		}
		c.StartClients(cluster.ClientOptions{Config: cluster.DockerConfig}, nodes...)

		const apart = "count = 2\nconstraint { distinct_hosts = true }"
		allocs := c.Submit(cluster.Spec("pair", apart, network(""), server)).Running(2)
		for _, alloc := range allocs {
			daemons[alloc.Node].Enter(alloc, "serve").AwaitLog("serve", "listening")
		}
		source := allocs[0].Reach(allocs[1].Addresses("eth1")[0] + ":8080")
		h.Equal("source on storage", source, allocs[0].Addresses("eth1")[0])
	})
}
