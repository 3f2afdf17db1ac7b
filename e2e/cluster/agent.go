package cluster

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"

	"github.com/cnimux/cnimux/e2e/rig"
)

// AgentTokenFile holds a token with the policy cnimux-agent, once SetUp has run.
const AgentTokenFile = "/opt/nomad/agent.token"

// Site is a secure cluster of several nodes that has been set up as the manual says.
type Site struct {
	*Cluster
	Nodes      []*Node
	PluginEnv  []string // for a client: with it the plugins reach Nomad
	adminToken string
}

// NewSite starts the servers and makes the nodes, whose conflist is the example cluster.conflist. It starts no client.
func NewSite(h *rig.Host, options Options, nodes int) *Site {
	h.Helper()
	options.Secure = true
	h.CopyExamples(rig.ConfDir, "cluster/cluster.conflist")
	s := &Site{Cluster: StartSwitched(h, options)}
	h.Sh(Operator + "cnimuxctl setup")
	h.Write(AgentTokenFile, s.TokenOf("cnimux-agent").SecretID)
	s.adminToken = s.TokenOf("cnimux-admin").SecretID
	s.PluginEnv = append(slices.Clip(TLSEnv), "NOMAD_TOKEN="+s.TokenOf("cnimux-node").SecretID)
	s.Nodes = s.AddNodes(nodes)
	return s
}

// StartPlainClient starts a second client beside one that has mTLS. It returns what takes the place of PluginEnv
// for plugins that are to ask this one, under ACLs alone.
func (s *Site) StartPlainClient(prefix []string, address string) (env []string, stop func()) {
	s.host.Helper()
	second := s.StartClient(ClientOptions{
		Name: "second", Prefix: prefix, Interface: Uplink, Address: address, PlainHTTP: true, Config: "ports { http = 4656 }",
	})
	env = []string{"NOMAD_ADDR=http://127.0.0.1:4656", "NOMAD_TOKEN=" + s.TokenOf("cnimux-node").SecretID}
	return env, func() { second.Process.Stop(syscall.SIGTERM) }
}

// TryCtl runs cnimuxctl with the policy cnimux-admin, on a machine that is no node.
func (s *Site) TryCtl(format string, args ...any) (string, error) {
	return s.host.Try(Operator+"NOMAD_TOKEN=%s cnimuxctl --conf-dir /run/none %s", s.adminToken, fmt.Sprintf(format, args...))
}

// Ctl is TryCtl for a command that must succeed.
func (s *Site) Ctl(format string, args ...any) string {
	s.host.Helper()
	out, err := s.TryCtl(format, args...)
	if err != nil {
		s.host.Fatalf("cnimuxctl %s: %v\n%s", fmt.Sprintf(format, args...), err, out)
	}
	return out
}

// Refuses runs a cnimuxctl command that must fail with every one of wanted in its output.
func (s *Site) Refuses(command string, wanted ...string) {
	s.host.Helper()
	out, err := s.TryCtl("%s", command)
	if err == nil {
		s.host.Fatalf("cnimuxctl %s succeeded, want %q:\n%s", command, wanted, out)
	}
	s.host.Contains(out, wanted...)
}

// Follow runs steps of the manual from the top of the checkout, with the policy cnimux-admin for
// cnimuxctl. It repeats each until it prints what the manual shows, as the cluster takes a moment.
func (s *Site) Follow(steps ...rig.Step) {
	s.host.Helper()
	for _, step := range steps {
		script := strings.Replace(step.Script, "cnimuxctl ", "NOMAD_TOKEN="+s.adminToken+" cnimuxctl ", 1)
		s.host.Eventually(step.Script, Patience, func() error {
			out, err := s.host.Try(Operator+"cd %s; export NOMAD_VAR_image=%s; %s", rig.Quote(rig.Root()), Image, script)
			if err != nil || !rig.Shows(step.Output, out) {
				return fmt.Errorf("it printed (%w):\n%s\nthe manual shows:\n%s", err, out, step.Output)
			}
			return nil
		})
	}
}

// Put stores a network's text.
func (s *Site) Put(text string) string {
	s.host.Helper()
	return s.Ctl("network put %s", s.host.Write(rig.Scratch+"/put.conflist", text))
}

// ForcePut is Put for a text that does harm on purpose.
func (s *Site) ForcePut(text string) string {
	s.host.Helper()
	out, err := s.TryPut(s.host.Write(rig.Scratch+"/put.conflist", text), func(string) bool { return true })
	if err != nil {
		s.host.Fatalf("cnimuxctl network put: %v\n%s", err, out)
	}
	return out
}

// TryPut stores a file, and forces a refusal that is expected. It waits to be offered the flag, which e76bd5a lacks.
func (s *Site) TryPut(file string, expected func(refusal string) bool) (string, error) {
	out, err := s.TryCtl("network put %s", file)
	if err != nil && strings.Contains(out, "add --force") && expected(out) {
		return s.TryCtl("network put --force %s", file)
	}
	return out, err
}

// AgentCommand returns the command line of cnimux-agent on the node. Words before "--" are further variables.
func (n *Node) AgentCommand(words ...string) []string {
	var env []string
	if i := slices.Index(words, "--"); i >= 0 {
		env, words = words[:i], words[i+1:]
	}
	return slices.Concat(n.Prefix, []string{"env"}, TLSEnv, env, []string{"cnimux-agent", "--token-file", AgentTokenFile}, words)
}

// StartAgent runs AgentCommand as the node's Agent, until the test or step ends.
func (n *Node) StartAgent(words ...string) {
	n.cluster.host.Helper()
	argv := n.AgentCommand(words...)
	n.Agent = n.cluster.host.Start(argv[0], argv[1:]...)
}

// AskAgent returns the status and body of a page of the node's cnimux-agent.
func (n *Node) AskAgent(path string) (string, error) {
	client := n.httpClient()
	defer client.CloseIdleConnections()
	reply, err := client.Get("http://127.0.0.1:9646" + path)
	if err != nil {
		return "", err
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	return reply.Status + "\n" + string(body), err
}

// AwaitAgent waits until a page of the node's cnimux-agent holds every one of wanted.
func (n *Node) AwaitAgent(path string, wanted ...string) {
	n.cluster.host.Helper()
	n.cluster.host.Eventually(path+" on "+n.Name, Patience, func() error {
		page, err := n.AskAgent(path)
		own := slices.DeleteFunc(strings.Split(page, "\n"), func(line string) bool {
			return strings.HasPrefix(line, "go_") || strings.HasPrefix(line, "#") || strings.Contains(line, "_bucket{")
		})
		for _, want := range wanted {
			if page = strings.Join(own, "\n"); err == nil && !strings.Contains(page, want) {
				err = fmt.Errorf("no %q in:\n%s", want, page)
			}
		}
		return err
	})
}

// AwaitOffer waits until the agents of the nodes offer a network.
func AwaitOffer(network string, nodes ...*Node) {
	for _, n := range nodes {
		n.cluster.host.Helper()
		n.AwaitAgent("/metrics", fmt.Sprintf(`cnimux_network_offered{network=%q} 1`, network))
	}
}

// Await waits until a script succeeds on the node.
func (n *Node) Await(format string, args ...any) {
	n.cluster.host.Helper()
	n.cluster.host.Eventually(fmt.Sprintf(format, args...)+" on "+n.Name, Patience, func() error {
		if out, err := n.Try(format, args...); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	})
}

// Container is a namespace on a node that has networks, with no job around it.
type Container struct {
	*rig.Namespace
	Node *Node
	call string // of cnitool, without its verb
}

// Container makes a namespace for the named conflist, which is told to select the networks, if any.
func (n *Node) Container(name, conflist, selection string) *Container {
	n.cluster.host.Helper()
	n.Sh("ip netns add %s", name)
	c := &Container{Namespace: n.cluster.host.Existing(name), Node: n}
	c.call = fmt.Sprintf("CNI_PATH=%s NETCONFPATH=%s cnitool %%s %s %s", rig.BinDir, rig.ConfDir, conflist, c.Path)
	if c.Path = n.Root + c.Path; selection != "" {
		c.call = "CNI_ARGS=" + rig.Quote("CNIMUX_NETWORKS="+selection) + " " + c.call
	}
	return c
}

// Attach makes a Container that has selected networks of the conflist "cluster".
func (n *Node) Attach(name, selection string) *Container {
	n.cluster.host.Helper()
	c := n.Container(name, "cluster", selection)
	c.OK("add")
	return c
}

// Call runs "add", "check" or "del".
func (c *Container) Call(verb string) (string, error) { return c.Node.Try(c.call, verb) }

// OK is Call for one that must succeed.
func (c *Container) OK(verb string) {
	c.Node.cluster.host.Helper()
	c.Node.Sh(c.call, verb)
}

// Stop is DEL, and the end of the namespace.
func (c *Container) Stop() {
	c.Node.cluster.host.Helper()
	c.OK("del")
	c.Node.Sh("ip netns del %s", c.Name)
}
