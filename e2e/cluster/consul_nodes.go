package cluster

import (
	"slices"

	"github.com/cnimux/cnimux/e2e/rig"
)

// StartConsulOn starts a Consul server on the test host of a switched cluster, and
// on each node an agent that has joined it, and that runs the checks of that node.
func StartConsulOn(h *rig.Host, nodes ...*Node) {
	h.Helper()
	// By default a check's output reaches the server minutes late, unless its status has changed too.
	const config = "disable_update_check = true\ncheck_update_interval = \"0s\""
	agent := []string{rig.Fixture(ConsulFixture) + "/consul", "agent", "-hcl", config}
	server := h.Start(agent[0], append(agent[1:], "-dev", "-log-level=info", "-bind", ServerAddress)...)
	h.Eventually("Consul", Patience, func() error { return holds(h.Read(server.Log), "Synced node info") })
	var agents []*rig.Process
	for _, n := range nodes {
		argv := slices.Concat(agent, []string{
			"-data-dir", "/var/lib/consul", "-disable-host-node-id", "-bind", n.Address, "-join", ServerAddress,
		})
		agents = append(agents, n.Start(argv...))
	}
	for i, started := range agents {
		h.Eventually("Consul on "+nodes[i].Name, Patience, func() error { return holds(h.Read(started.Log), "Synced node info") })
	}
}
