//go:build agent && bench

package agent

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

// TestBenchAgent prints figures. No time can fail it.
func TestBenchAgent(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		s := startSite(h, cluster.Options{}, 2)
		s.Put(`{"cniVersion": "1.0.0", "name": "wide", "type": "macvlan", "master": "storage0",
			"ipam": {"type": "host-local", "subnet": "10.80.0.0/16"}}`)
		h.Step("changes", s.measureChanges)
		h.Step("idle", s.measureIdling)
	})
}

// usage returns an agent's resident MiB, and the seconds of CPU that it and the programs it ran have had.
func (s *site) usage(n *cluster.Node) (mib, seconds float64) {
	_, err := fmt.Sscan(s.h.Sh(`awk '/VmRSS/ {print $2 / 1024}' /proc/%[1]d/status; awk '{print ($14 + $15 + $16 + $17) / 100}' /proc/%[1]d/stat`,
		n.Agent.Pid), &mib, &seconds)
	s.h.Must(err)
	return mib, seconds
}

func (s *site) measureIdling() {
	sizes := []int{250, 2500}
	for i, n := range s.Nodes {
		s.h.Sh("%s", quoted(n.AgentCommand("--once")))
		n.Attach("bridged", "nomad-bridge,wide") // so that there are rules on the host to watch
		for first := 1; first < sizes[i]; first += 250 {
			n.Sh(`export CNI_PATH=%s NETCONFPATH=%s CNI_ARGS=CNIMUX_NETWORKS=wide
				for i in $(seq %d %d); do ip netns add a$i; cnitool add cluster /run/netns/a$i >/dev/null; done`,
				rig.BinDir, rig.ConfDir, first, min(first+249, sizes[i]-1))
		}
	}
	for i, n := range s.Nodes {
		n.StartAgent()
		n.AwaitAgent("/metrics", fmt.Sprintf(`cnimux_allocations{state="whole"} %d`, sizes[i]))
	}
	const window = 2 * time.Minute
	var before [2]float64
	for i, n := range s.Nodes {
		_, before[i] = s.usage(n)
	}
	time.Sleep(window)
	for i, n := range s.Nodes {
		mib, seconds := s.usage(n)
		share := 100 * (seconds - before[i]) / window.Seconds()
		s.h.Logf("idle with %d allocations: %.1f MiB, %.2f%% of a core, %.4f%% for each", sizes[i], mib, share, share/float64(sizes[i]))
	}
}

func (s *site) measureChanges() {
	h, n := s.h, s.Nodes[0]
	proxy := n.StartProxy()
	n.StartAgent("NOMAD_ADDR="+proxy.URL, "--")
	n.AwaitAgent("/healthz", "200 OK")
	const names, changes = 100, 10_000
	change := func(i int) {
		name := fmt.Sprint("n", i%names)
		s.store("networks/"+name, map[string]string{"format": "1", "text": lan(name, fmt.Sprint("nic", i), 100+i%names)})
	}
	settle := func(last int) {
		n.Await(`grep -q '"nic%d"' %s/n%d.conflist`, last, synced, last%names)
		time.Sleep(time.Second)
	}
	for i := range changes {
		if change(i); (i+1)%2000 != 0 {
			continue
		}
		settle(i)
		mib, _ := s.usage(n)
		arrived, _ := strconv.Atoi(h.Sh("grep -c 'has arrived' %s", n.Agent.Log))
		page, _ := n.AskAgent("/metrics")
		_, goroutines, _ := strings.Cut(page, "\ngo_goroutines ")
		h.Logf("after %d changes, of which it saw %d: %.1f MiB, %s goroutines, %s files open",
			i+1, arrived, mib, strings.Fields(goroutines)[0], h.Sh("ls /proc/%d/fd | wc -l", n.Agent.Pid))
	}
	before := proxy.Variables.Load()
	change(changes)
	settle(changes)
	h.Logf("one changed definition among %d: %d requests", names+1, proxy.Variables.Load()-before)
	for i := range names {
		s.Ctl("network delete n%d", i)
	}
}
