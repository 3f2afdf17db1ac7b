// Package cluster runs real Nomad and Consul agents on a rig.Host, and jobs on
// them. A suite names the programs in rig.Main: see Fixtures.
package cluster

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/rig"
)

// The versions of Nomad that a cluster can run.
const (
	Current = "1.11.3"
	Old     = "1.6.3"
)

// Patience bounds every wait. It is long because the machine may be busy.
const Patience = 3 * time.Minute

// Fixtures are the arguments for rig.Main.
var Fixtures = []string{"program nomad " + Current, "program nomad " + Old, consulFixture}

// Options describe a cluster. The zero value is an open one on Current.
type Options struct {
	Version string
	Address string // where clients reach the server; by default loopback
	Secure  bool   // turn on ACLs and mTLS; the certificates are in TLSDir
}

// Cluster is a Nomad server. It and its clients end with the test.
type Cluster struct {
	Options
	API     *api.Client // talks to the server, with every right
	host    *rig.Host
	server  *rig.Process
	clients map[string]*Client
}

// The server keeps off port 4646, where cnimux expects the local client.
const (
	serverDir  = rig.Scratch + "/server"
	serverHTTP = "127.0.0.1:5646"
)

const agentConfig = `
disable_update_check = true
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
`

const serverConfig = `
name      = "server"
data_dir  = "` + serverDir + `"
bind_addr = %[1]q
addresses { http = "127.0.0.1" }
ports { http = 5646 }
advertise {
  http = "127.0.0.1"
  rpc  = %[1]q
  serf = %[1]q
}
server {
  enabled          = true
  bootstrap_expect = 1
  # A client that a test stops must not lose its allocations.
  heartbeat_grace = "30m"
}
`

// Start starts a server, and puts that version's nomad command on the path.
func Start(h *rig.Host, options Options) *Cluster {
	h.Helper()
	c := &Cluster{Options: options, host: h, clients: map[string]*Client{}}
	if c.Version == "" {
		c.Version = Current
	}
	if c.Address == "" {
		c.Address = "127.0.0.1"
	}
	h.Must(os.Symlink(c.program(), rig.ToolDir+"/nomad"))
	if c.Secure {
		c.makeCertificates()
	}
	h.Write(serverDir+"/agent.hcl", agentConfig+fmt.Sprintf(serverConfig, c.Address)+c.securityConfig("server"))
	c.connect("")
	c.StartServer()
	if c.Secure {
		token, _, err := c.API.ACLTokens().Bootstrap(nil)
		h.Must(err)
		c.connect(token.SecretID)
	}
	return c
}

func (c *Cluster) program() string { return rig.Fixture("program nomad "+c.Version) + "/nomad" }

// StartServer starts the server again after StopServer, with its old state.
func (c *Cluster) StartServer() {
	c.host.Helper()
	first := c.server == nil
	c.server = c.host.Start(c.program(), "agent", "-config", serverDir+"/agent.hcl")
	// Until it has a keyring, a new server cannot sign an allocation's identity.
	ready := "cluster leadership acquired"
	if first {
		ready = "initialized keyring"
	}
	c.host.Eventually("the Nomad server", Patience, func() error {
		return holds(c.host.Read(c.server.Log), ready)
	})
}

// StopServer ends the server at once, as a crash would.
func (c *Cluster) StopServer() { c.server.Stop(syscall.SIGKILL) }

const leaderlessConfig = `
data_dir  = "` + serverDir + `/leaderless"
bind_addr = "127.0.0.9"
advertise {
  http = "127.0.0.9"
  rpc  = "127.0.0.9"
  serf = "127.0.0.9"
}
acl { enabled = true }
server {
  enabled          = true
  bootstrap_expect = 3
}
`

// StartLeaderless starts a separate server that waits in vain for two others,
// and returns the address of its API.
func (c *Cluster) StartLeaderless() string {
	c.host.Helper()
	server := c.host.Start(c.program(), "agent", "-config", c.host.Write(serverDir+"/leaderless.hcl", agentConfig+leaderlessConfig))
	c.host.Eventually("the server", Patience, func() error { return holds(c.host.Read(server.Log), "agent started") })
	return "http://127.0.0.9:4646"
}

// connect makes API, and the script behind Nomad. The variables stay out of the
// test's own environment, which agents and so cnimux would inherit.
func (c *Cluster) connect(token string) {
	c.host.Helper()
	config := &api.Config{Address: "http://" + serverHTTP, SecretID: token, TLSConfig: &api.TLSConfig{}}
	if c.Secure {
		config.Address = "https://" + serverHTTP
		config.TLSConfig = &api.TLSConfig{CACert: CACert, ClientCert: ClientCert, ClientKey: ClientKey}
	}
	c.host.Write(serverDir+"/env", fmt.Sprintf(
		"export NOMAD_ADDR=%s NOMAD_TOKEN=%s NOMAD_CACERT=%s NOMAD_CLIENT_CERT=%s NOMAD_CLIENT_KEY=%s\n",
		config.Address, token, config.TLSConfig.CACert, config.TLSConfig.ClientCert, config.TLSConfig.ClientKey))
	var err error
	c.API, err = api.NewClient(config)
	c.host.Must(err)
}

// Try runs the nomad command, with every right, on arguments formatted as by
// Sprintf and read by the shell.
func (c *Cluster) Try(format string, args ...any) (string, error) {
	return c.host.Try(". %s/env; nomad %s", serverDir, fmt.Sprintf(format, args...))
}

// Nomad is Try for a command that must succeed.
func (c *Cluster) Nomad(format string, args ...any) string {
	c.host.Helper()
	out, err := c.Try(format, args...)
	if err != nil {
		c.host.Fatalf("nomad %s: %v\n%s", fmt.Sprintf(format, args...), err, out)
	}
	return out
}

func holds(text, wanted string) error {
	if !strings.Contains(text, wanted) {
		return fmt.Errorf("no %q in:\n%s", wanted, text[max(0, len(text)-2000):])
	}
	return nil
}
