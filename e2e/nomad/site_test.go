//go:build nomad

package nomad

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

// How addresses begin on the example networks, and the machines on them.
const (
	onBridge   = "172.26.64."
	onStorage  = "10.20.0."
	onLAN      = "10.30.0."
	onPayments = "10.40.0."

	storagePeer = "10.20.0.254"
	lanPeer     = "10.30.0.1"
)

// tokenFile is where the secured example looks for its token.
const tokenFile = "/opt/nomad/cnimux.token"

// site is a cluster of one client on which the examples are installed.
type site struct {
	*cluster.Cluster
	h            *rig.Host
	client       *cluster.Client
	storage, lan *rig.Namespace // the machines at storagePeer and lanPeer
}

// spy is a plugin that only logs its calls, for Host.Seen.
const spy = `{"type": "fault", "log": "` + rig.FaultLog + `"}`

// onBothVersions runs body once for each version of Nomad, on a host of its own.
func onBothVersions(t *testing.T, body func(h *rig.Host, version string)) {
	for _, version := range []string{cluster.Current, cluster.Old} {
		t.Run(version, func(t *testing.T) {
			rig.Run(t, func(h *rig.Host) { body(h, version) })
		})
	}
}

func startSite(h *rig.Host, options cluster.Options) *site {
	h.Helper()
	s := &site{h: h, Cluster: cluster.Start(h, options)}
	h.CopyExamples(rig.ConfDir, "multi.conflist", "nomad/secured.conflist")
	h.CopyExamples(rig.ChildDir, "cnimux.d/storage.conflist", "cnimux.d/lan.conflist", "cnimux.d/payments.conflist")
	s.storage = h.Peer("storage", "storage0", storagePeer+"/24", "fd00:20::254/64")
	s.lan = h.Peer("lan", "lan0", lanPeer+"/24")
	if s.Secure {
		// As the manual does it.
		s.Nomad("acl policy apply cnimux %s", h.Write(rig.Scratch+"/policy.hcl", h.Example("nomad/cnimux.policy.hcl")))
		s.Nomad("acl token create -name cnimux -policy cnimux -t '{{.SecretID}}' >%s", tokenFile)
	}
	s.client = s.StartClient(cluster.ClientOptions{Config: h.Example("nomad/client.hcl")})
	return s
}

// hasLinks checks all of an allocation's links, given in order of name as
// "name=how its address begins".
func (s *site) hasLinks(alloc *cluster.Alloc, wanted ...string) {
	s.h.Helper()
	var got []string
	for i, link := range alloc.Links() {
		text := link + "=" + strings.Join(alloc.Addresses(link), ",")
		if i < len(wanted) && strings.HasPrefix(text, wanted[i]) {
			text = wanted[i]
		}
		got = append(got, text)
	}
	s.h.Equal("links of "+alloc.Name, got, wanted)
}

// advertises checks that Nomad holds a link's address as the allocation's.
func (s *site) advertises(alloc *cluster.Alloc, link string) {
	s.h.Helper()
	s.h.Equal("address that Nomad advertises", alloc.Address(), alloc.Addresses(link)[0])
}

// outer writes a conflist for mode "cni/<name>": any plugins given, then cnimux.
func outer(h *rig.Host, name, keys string, before ...string) {
	h.Helper()
	plugins := append(slices.Clone(before), `{"type": "cnimux", "capabilities": {"portMappings": true}, `+keys+`}`)
	h.Write(rig.ConfDir+"/"+name+".conflist",
		fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [%s]}`, name, strings.Join(plugins, ", ")))
}

// argsSeen returns, sorted, the CNI_ARGS of the last ADD that a network's spy logged.
func argsSeen(h *rig.Host, network string) []string {
	var args []string
	for _, call := range h.Seen("ADD") {
		if call.Network == network {
			args = strings.Split(call.Args, ";")
		}
	}
	slices.Sort(args)
	return args
}
