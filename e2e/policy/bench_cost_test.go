//go:build agent && bench

package policy

import (
	"context"
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
	"github.com/cnimux/cnimux/internal/attach/driver/cilium"
	store "github.com/cnimux/cnimux/internal/cluster"
	"github.com/cnimux/cnimux/internal/cluster/endpoints"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
)

// filtered is a job's meta that filters both ways, with the simulated peers in each.
const filtered = `meta = {
"cnimux.ingress" = "job=peer, job=on-client"
"cnimux.egress"  = "job=peer, job=on-server"
}`

// TestBenchPolicy prints what policy adds to ADD and to traffic, and how soon it follows a change. No time can fail it.
func TestBenchPolicy(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("crowd", crowd)
		h.Network("fresh", fresh)
		// The jobs with no policy have nodes of their own, so that they pay for nothing that policy does on a node.
		s := startTwoConflists(h, 4)
		var jobs []*cluster.Job
		for i, name := range []string{"on-server", "on-client", "off-server", "off-client"} {
			conflist, _, _ := strings.Cut(name, "-")
			// Ten apart, as host-local gives db the address after the last one that it gave.
			selection := fmt.Sprintf(`["overlay", {"name": "macvlan", "ips": ["10.20.0.%d", "fd00:20::%[1]d"]}]`, 100+10*i)
			jobs = append(jobs, s.Submit(idleJob(name, s.Nodes[i], conflist, selection, "", map[string]string{"on": filtered}[conflist])))
		}
		db := s.Submit(idleJob("db", s.Nodes[0], "on", "macvlan", ""))
		identity := s.Run(cluster.Spec("identity", onNode(s.Nodes[0]), filtered, cluster.Task("idle", "exec sleep 1800")))
		var ends []*rig.Namespace
		for _, job := range jobs {
			ends = append(ends, job.Running(1)[0].Namespace)
		}
		simulatePeers(h, s, 0, 1000, ends[:2]...)
		timeADD(h, s, identity)
		timeChanges(h, s, db.Running(1)[0])
		simulatePeers(h, s, 1000, 5000, ends[:2]...)
		for i, network := range []string{"the overlay", "macvlan"} {
			link := fmt.Sprint("eth", i)
			flows := []flow{{h, ends[3], ends[2], ends[2].Addresses(link)[0]}, {h, ends[1], ends[0], ends[0].Addresses(link)[0]}}
			const window = 50 * time.Millisecond
			compare := func(measure func(flow) float64) []samples {
				return inTurns(20*h.Setting("ROUNDS", 10), 3, func(i int) float64 {
					if i == 2 {
						defer trackOnly(ends[2:]...)()
					}
					return measure(flows[i%2])
				})
			}
			speeds := compare(func(f flow) float64 { return f.bitsPerSecond(window/5, window) / 1e9 })
			trips := compare(func(f flow) float64 { return f.roundTrip(window) })
			h.Logf("5,000 peers on %s: throughput × %s of %.1f Gbit/s; round trip × %s of %.1f µs", network,
				speeds[1].against(speeds[0], quotient), speeds[0].percentile(50), trips[1].against(trips[0], quotient), trips[0].percentile(50))
			h.Logf("connection tracking alone on %s: throughput × %s; round trip × %s", network,
				speeds[2].against(speeds[0], quotient), trips[2].against(trips[0], quotient))
		}
	})
}

// trackOnly gives sandboxes the least that a filter needs to let replies through.
func trackOnly(sandboxes ...*rig.Namespace) (undo func()) {
	each := func(command string) {
		for _, sandbox := range sandboxes {
			sandbox.Sh("nft '%s'", command)
		}
		time.Sleep(50 * time.Millisecond) // for the kernel to free what is left of the last one
	}
	each("add table inet least { chain in { type filter hook prerouting priority 0; ct direction reply accept; }; }")
	return func() { each("delete table inet least") }
}

// crowd is the network of the simulated peers.
const crowd = `{"type": "macvlan", "master": "` + cluster.LAN + `", "ipam": {"type": "host-local", "subnet": "10.99.0.0/16"}}`

// peerAddress leaves a gap after each, so that no set can hold two as one range.
func peerAddress(i int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, 99, byte(100 + i/100), byte(2 + i%100*2)})
}

// simulatePeers publishes endpoints of the job "peer", as other nodes' agents would, and waits until sandboxes' rules have them all.
func simulatePeers(h *rig.Host, s *cluster.Site, from, to int, sandboxes ...*rig.Namespace) {
	labels := cilium.Labels(config.Cilium{Cluster: "default", Labels: config.LabelsNomad},
		&plan.Workload{Namespace: "default", JobID: "peer", Group: "peer"})
	h.Must(store.InParallel(h.Context(), to-from, func(_ context.Context, i int) error {
		i += from
		e := endpoints.Endpoint{
			Alloc: fmt.Sprintf("00000000-0000-0000-0000-%012d", i), Namespace: "default", Job: "peer", Group: "peer", Index: i,
			NodeID: fmt.Sprintf("11111111-0000-0000-0000-%012d", i/100), Node: fmt.Sprint("simulated", i/100), Labels: labels, Ready: true,
			Addresses: []endpoints.Address{{Network: "crowd", Prefix: netip.PrefixFrom(peerAddress(i), 16), Since: time.Now()}},
		}
		items, err := e.Items()
		if err == nil {
			_, _, err = s.API.Variables().Create(&api.Variable{Path: e.Path(), Items: items}, &api.WriteOptions{Namespace: "cnimux"})
		}
		return err
	}))
	for _, sandbox := range sandboxes {
		h.Eventually("the peers to be in the rules", newsPatience, func() error { return holdsPeers(sandbox, to) })
	}
}

func holdsPeers(sandbox *rig.Namespace, count int) error {
	held := sandbox.Sh(`nft list ruleset | grep -oE '10\.99\.1[0-4][0-9]\.[0-9]+' | sort -u | wc -l`)
	if held != fmt.Sprint(count) {
		return fmt.Errorf("its rules have %s peers, not %d", held, count)
	}
	return nil
}

// timeADD calls the plugin as Nomad would, for an allocation that has no network of its own. With policy off it does not ask Nomad.
// With policy on it asks the node's client over mTLS, or a second one beside it that has only ACLs.
func timeADD(h *rig.Host, s *cluster.Site, identity *cluster.Alloc) {
	n := s.Nodes[0]
	withoutTLS, stop := s.StartPlainClient(n.Prefix, n.Address)
	defer stop()
	conflists := []struct {
		name, keys, under string
		env               []string
	}{
		{"off", "", "", s.PluginEnv},
		{"on", `"policy": {},`, "ACLs", withoutTLS},
		{"on", `"policy": {},`, "ACLs and mTLS", s.PluginEnv},
	}
	call := func(verb string, i int) (milliseconds float64) {
		cmd := exec.Command(n.Prefix[0], append(slices.Clone(n.Prefix[1:]), rig.BinDir+"/cnimux")...)
		cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "type": "cnimux", %s "selectable": ["*"]}`,
			conflists[i].name, conflists[i].keys))
		cmd.Env = append(append(cmd.Environ(), conflists[i].env...), "CNI_COMMAND="+verb, "CNI_CONTAINERID="+identity.ID,
			"CNI_NETNS=/run/netns/timed", "CNI_IFNAME=eth0", "CNI_PATH="+rig.BinDir, "CNI_ARGS=CNIMUX_NETWORKS=overlay")
		begun := time.Now()
		if out, err := cmd.CombinedOutput(); err != nil {
			h.Fatalf("%s: %v: %s", verb, err, out)
		}
		return time.Since(begun).Seconds() * 1000
	}
	timed, checked := h.Existing("timed"), false
	timed.Path = n.Root + timed.Path
	times := inTurns(15*h.Setting("ROUNDS", 10), len(conflists), func(i int) float64 {
		n.Sh("ip netns add timed")
		time.Sleep(100 * time.Millisecond) // the agent and the kernel are still busy with the last one
		took := call("ADD", i)
		if conflists[i].name == "on" && !checked {
			h.Must(holdsPeers(timed, 1000))
			checked = true
		}
		call("DEL", i)
		n.Sh("ip netns del timed")
		return took
	})
	for i, on := range conflists[1:] {
		h.Logf("ADD with 1,000 peers, under %s: %s ms more than %.1f ms", on.under,
			times[i+1].against(times[0], difference), times[0].percentile(50))
	}
}
