package cluster

import (
	"fmt"
	"os"
	"strings"

	"github.com/cnimux/cnimux/e2e/rig"
)

// ConsulFixture is the further argument for rig.Main of a suite that starts Consul.
const ConsulFixture = "program consul 1.7.3"

// ConsulSocket serves Consul's API to tasks, whose loopback is not the host's.
const ConsulSocket = "/run/consul.sock"

const consulConfig = `
disable_update_check = true
addresses { http = "127.0.0.1 unix://` + ConsulSocket + `" }
`

// StartConsul starts a Consul agent with Connect on the test host's loopback,
// where Nomad looks for one, and puts the consul command on the path.
func StartConsul(h *rig.Host) {
	h.Helper()
	h.Must(os.Symlink(rig.Fixture(ConsulFixture)+"/consul", rig.ToolDir+"/consul"))
	agent := h.Start("consul", "agent", "-dev", "-log-level=info", "-hcl", consulConfig)
	h.Eventually("Consul", Patience, func() error { return holds(h.Read(agent.Log), "Synced node info") })
}

// AnyConsul is a block that a group with a Consul service needs: without it
// Nomad asks for a newer Consul than the fixture.
const AnyConsul = `constraint {
attribute = "${attr.consul.version}"
operator  = "is_set"
}`

// ConnectService returns a group's blocks for a service in the mesh, with
// Consul's built-in proxy in Envoy's place. The service listens on port.
func ConnectService(name string, port int) string {
	return connect(name, port, fmt.Sprintf("-service-addr 127.0.0.1:%d -listen :$NOMAD_PORT_connect_proxy_%s",
		port, strings.ReplaceAll(name, "-", "_")))
}

// ConnectClient returns a group's blocks for a client in the mesh, which finds
// the service upstream on that port of its loopback.
func ConnectClient(name, upstream string, port int) string {
	return connect(name, port, fmt.Sprintf("-upstream %s:%d", upstream, port))
}

func connect(name string, port int, flags string) string {
	proxy := fmt.Sprintf("exec consul connect proxy -http-addr unix://%s -service %s %s", ConsulSocket, name, flags)
	return fmt.Sprintf(`%s
service {
name = %[2]q
port = "%d"
connect {
sidecar_service {}
}
}
task "proxy" {
kind = "connect-proxy:%[2]s"
%[4]s}`, AnyConsul, name, port, taskBody(proxy))
}
