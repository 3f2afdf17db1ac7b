//go:build cilium

package cilium

import (
	"fmt"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

// layout is an outer network of Cilium and nomad-bridge, and their interfaces.
type layout struct{ network, cilium, bridge string }

var layouts = []layout{
	{"policy-bridge", "eth0", "eth1"},
	{"bridge-policy", "eth1", "eth0"},
	{"policy-bridge-parallel", "eth0", "eth1"},
	{"bridge-policy-parallel", "eth1", "eth0"},
}

// besideBridge runs "worker", whose egress policies/worker.yaml limits, and
// "db", whose ingress db.yaml limits, each with both networks.
func (s *site) besideBridge(l layout) {
	h := s.h
	const mapped = `port "main" { to = ` + port + ` }`
	s.far.Serve(5432)
	db := s.run(job{name: "db", network: l.network, inNetwork: mapped, inGroup: cluster.ConnectService("db", 5432)})
	worker := s.call(cluster.OutsideAddress, caller{job{
		name: "worker", network: l.network, meta: map[string]string{"team": "data"},
		inNetwork: mapped, inGroup: cluster.ConnectClient("worker", "db", 9000),
	}, false})[0]

	h.Equal("links", worker.Links(), "[eth0 eth1]")
	h.Equal("the advertised address", worker.Address(), worker.Addresses("eth0")[0])
	h.Equal("the default route", worker.Via(cluster.OutsideAddress), l.cilium)
	h.Equal("a job with no egress policy, outside", db.Reach(cluster.OutsideAddress+":"+port), cluster.HostAddress)
	h.Equal("worker at db, over Cilium", worker.Reach(db.Addresses(l.cilium)[0]+":"+port), worker.Addresses(l.cilium)[0])
	h.Equal("the mapped port", s.far.Reach(worker.Port("main")), cluster.OutsideAddress)
	h.Eventually("Connect traffic", cluster.Patience, func() error {
		_, err := worker.Try("probe dial 127.0.0.1:9000")
		return err
	})
	// Nomad would send this as it restarts, and end the allocation if it failed.
	check := rig.Allocation{Namespace: worker.Namespace, ID: worker.ID,
		Config: fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "type": "cnimux"}`, l.network)}
	h.Equal("CHECK's warnings", check.OK("CHECK").Log, "")

	// The limits that the guide warns of: the bridge is outside Cilium's policy.
	h.Equal("db's mapped port", s.far.Reach(db.Port("main")), cluster.OutsideAddress)
	h.Equal("worker at db, over the bridge", worker.Reach(db.Addresses(l.bridge)[0]+":"+port), worker.Addresses(l.bridge)[0])
	bound := worker.Sh("socat -t 30 - TCP:%s:%s,bind=%s </dev/null", cluster.OutsideAddress, port, worker.Addresses(l.bridge)[0])
	h.Equal("worker outside, from its bridge address", bound, cluster.HostAddress)
}
