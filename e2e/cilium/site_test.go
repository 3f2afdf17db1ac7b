//go:build cilium

package cilium

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

// site is etcd and a Nomad server on the test host, which is also the first
// node, and a machine beside it, which addNode makes the second.
type site struct {
	*cluster.Cluster
	h     *rig.Host
	etcd  *rig.Process
	far   *rig.Namespace
	near  *node
	nodes []*node
	jobs  []*cluster.Job // those that tidy is to stop

	policies []string // the examples that the operator has copied to every node
	env      []string // for each Nomad client, and so for cnimux
}

func newSite(h *rig.Host) *site {
	h.Helper()
	return startSite(h, cluster.Options{}, "cilium/policies/db.yaml", "cilium/policies/worker.yaml",
		"cilium/policies/closed.yaml", "cilium/policies/netreap.yaml")
}

func startSite(h *rig.Host, options cluster.Options, policies ...string) *site {
	h.Helper()
	s := &site{h: h, policies: policies, far: h.Peer("far", "uplink0", cluster.OutsideAddress+"/24")}
	h.Sh("ip address add %s/24 dev uplink0", cluster.HostAddress)
	url := "http://" + cluster.HostAddress + ":2379"
	s.etcd = h.Start(rig.Fixture(etcdFixture)+"/etcd", "--data-dir="+rig.Scratch+"/etcd",
		"--listen-client-urls="+url, "--advertise-client-urls="+url)
	h.Install(rig.Fixture(ciliumFixture) + "/cni")
	h.Write(agentConfig, h.Example("cilium/agent.yaml"))
	s.writeNetworks()
	options.Address = cluster.HostAddress
	s.Cluster = cluster.Start(h, options)
	if options.Secure {
		h.Sh(cluster.Operator + "cnimuxctl setup")
		s.env = append(slices.Clip(cluster.TLSEnv), "NOMAD_TOKEN="+s.TokenOf("cnimux-node").SecretID)
	}
	s.near = s.newNode(s.StartClient(cluster.ClientOptions{Name: "near", Interface: "uplink0", Env: s.env}), "")
	s.near.warmUp()
	return s
}

// writeNetworks writes every network now, since Nomad looks for them as it starts.
func (s *site) writeNetworks() {
	s.h.CopyExamples(rig.ChildDir, "cilium/cnimux.d/cilium.conflist")
	s.h.CopyExamples(rig.ConfDir, "cilium/policy.conflist", "cilium/policy-bridge.conflist", "cilium/netreap.conflist")
	for name, keys := range map[string]string{
		"any-meta":               `"networks": ["cilium"], "nomad": {"meta": ["*"]}`,
		"off":                    `"networks": ["cilium"], "cilium": {"labels": "off"}`,
		"choice":                 `"networks": ["cilium"], "selectable": [{"name": "*"}]`,
		"hasty":                  `"networks": ["nomad-bridge", "cilium"], "timeout": "5s"`,
		"bridge-policy":          `"networks": ["nomad-bridge", "cilium"], "nomad": {"meta": ["team"]}`,
		"bridge-policy-parallel": `"networks": ["nomad-bridge", "cilium"], "nomad": {"meta": ["team"]}, "parallel": true`,
		"policy-bridge-parallel": `"networks": ["cilium", "nomad-bridge"], "nomad": {"meta": ["team"]}, "parallel": true`,
	} {
		// The fault plugin only logs the calls that cnimux has passed.
		s.h.Write(rig.ConfDir+"/"+name+".conflist", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [
			{"type": "cnimux", "capabilities": {"portMappings": true}, %s},
			{"type": "fault", "log": %q}]}`, name, keys, rig.FaultLog))
	}
}

func (s *site) addNode() {
	s.h.Helper()
	prefix, root := isolate(s.h, s.far)
	client := s.StartClient(cluster.ClientOptions{Name: "far", Prefix: prefix, Interface: "eth0", Env: s.env})
	s.newNode(client, root, "--ipv4-range=10.201.1.0/24").warmUp()
}

// step runs body as a subtest, which must leave nothing once its jobs stop.
func (s *site) step(name string, body func()) {
	s.h.Step(name, func() {
		defer s.tidy(s.h.SnapshotNetwork())
		body()
	})
}

func (s *site) tidy(before *rig.Snapshot) {
	s.h.Helper()
	jobs := s.jobs
	s.jobs = nil
	for _, job := range jobs {
		job.Stop()
	}
	for _, n := range s.nodes {
		n.assertClean()
	}
	before.Restored()
}

// endpoint returns the one endpoint of a container, on whichever node it is.
func (s *site) endpoint(container string) endpoint {
	s.h.Helper()
	var found []endpoint
	for _, n := range s.nodes {
		endpoints, err := n.endpoints()
		s.h.Must(err)
		for _, e := range endpoints {
			if strings.HasPrefix(e.Status.Identifiers.Attachment, container+":") {
				found = append(found, e)
			}
		}
	}
	if len(found) != 1 {
		s.h.Fatalf("%s has the endpoints %+v, want one", container, found)
	}
	return found[0]
}

// addPolicy loads a policy for the rest of the step.
func (s *site) addPolicy(name, policy string) {
	s.h.Helper()
	path := filepath.Join(policyDir, name)
	// The agent stops if it reads half a file.
	s.h.Must(os.Rename(s.h.Write(path+".new", policy), path))
	s.h.Cleanup(func() { s.h.Must(os.Remove(path)) })
	s.h.Eventually("the agent to load "+name, cluster.Patience, func() error { return s.near.loaded(name, true) })
}
