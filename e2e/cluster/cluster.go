// Package cluster runs real Nomad and Consul agents on a rig.Host, and jobs on
// them. A suite names the programs in rig.Main: see Fixtures.
package cluster

import (
	"fmt"
	"os"
	"strings"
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
var Fixtures = []string{"program nomad " + Current, "program nomad " + Old, ConsulFixture}

// Options describe a cluster. The zero value is an open one on Current.
type Options struct {
	Version string
	Address string // where clients reach the first server; by default loopback
	Secure  bool   // turn on ACLs and mTLS; the certificates are in TLSDir
	Servers int    // by default 1; each further one has the next address
	// Grace is how long a silent client stays ready. By default, one that a test stops never loses its allocations.
	Grace time.Duration
}

// Cluster is Nomad's servers. They and their clients end with the test.
type Cluster struct {
	Options
	API     *api.Client // talks to a server, with every right
	host    *rig.Host
	token   string
	servers []*server
	clients map[string]*Client
	nodes   int
}

const serverDir = rig.Scratch + "/server"

const agentConfig = `
disable_update_check = true
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
`

// Start starts the servers, and puts that version's nomad command on the path.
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
	c.configureServers()
	c.connect(c.servers[0])
	c.StartServer()
	if c.Secure {
		token, _, err := c.API.ACLTokens().Bootstrap(nil)
		h.Must(err)
		c.token = token.SecretID
		c.connect(c.servers[0])
	}
	return c
}

func (c *Cluster) program() string { return rig.Fixture("program nomad "+c.Version) + "/nomad" }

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
func (c *Cluster) connect(s *server) {
	c.host.Helper()
	config := &api.Config{Address: "http://" + s.http, SecretID: c.token, TLSConfig: &api.TLSConfig{}}
	if c.Secure {
		config.Address = "https://" + s.http
		config.TLSConfig = &api.TLSConfig{CACert: CACert, ClientCert: ClientCert, ClientKey: ClientKey}
	}
	c.host.Write(serverDir+"/env", fmt.Sprintf(
		"export NOMAD_ADDR=%s NOMAD_TOKEN=%s NOMAD_CACERT=%s NOMAD_CLIENT_CERT=%s NOMAD_CLIENT_KEY=%s\n",
		config.Address, c.token, config.TLSConfig.CACert, config.TLSConfig.ClientCert, config.TLSConfig.ClientKey))
	var err error
	c.API, err = api.NewClient(config)
	c.host.Must(err)
}

// Operator begins a script on the test host that has Nomad's environment variables, with every right.
const Operator = ". " + serverDir + "/env; "

// Try runs the nomad command, with every right, on arguments formatted as by
// Sprintf and read by the shell.
func (c *Cluster) Try(format string, args ...any) (string, error) {
	return c.host.Try(Operator+"nomad %s", fmt.Sprintf(format, args...))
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
