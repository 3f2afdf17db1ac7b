//go:build agent && bench

package names

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
	"github.com/cnimux/cnimux/internal/cluster/endpoints"
)

const peersFixture = "name-servers"

func init() { fixtures = append(fixtures, peersFixture) }

// bench has the agent under test on the test host, as a client of a secure cluster. The jobs that it is asked for are on another.
type bench struct {
	*cluster.Site
	h     *rig.Host
	agent *rig.Process
	asker *rig.Allocation
}

const (
	benchJobs = 30
	onLAN     = `"networks": ["lan"]`
	withNames = onLAN + `, "names": {}`
)

// TestBenchNames prints figures. No time can fail it.
func TestBenchNames(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		b := &bench{Site: cluster.NewSite(h, cluster.Options{}, 1), h: h}
		h.Network("lan", `{"type": "macvlan", "master": "storage0", "ipam": {"type": "host-local", "subnet": "10.80.0.0/16"}}`)
		b.StartClients(cluster.ClientOptions{}, b.Nodes...)
		b.StartClient(cluster.ClientOptions{Interface: cluster.Uplink, Address: cluster.ServerAddress})
		alloc := b.Run(cluster.Spec("real", cluster.OnNode("client"), cluster.Task("wait", "exec sleep 3600")))
		startFront(h, alloc.Info().NodeID, http.NotFoundHandler())
		b.publishJobs()
		b.startAgent()
		b.measureADD(alloc)
		b.agent.Stop(syscall.SIGTERM)
		b.startAgent()
		b.asker = b.madeUp(0)
		awaitName(h, b.asker.Namespace, "db.default"+domain, "10.80.200.0")
		b.measureMemory(h.Setting("SANDBOXES", 500))
		b.measureFirstNames()
		b.measureBesidePeers()
	})
}

func (b *bench) startAgent() {
	b.agent = b.h.Start("env", slices.Concat(cluster.TLSEnv, []string{"cnimux-agent", "--token-file", cluster.AgentTokenFile})...)
	b.h.Eventually("the agent", patience, func() error {
		_, err := b.h.Try("ss -Hxl | grep -q cnimux-names")
		return err
	})
}

// publishJobs writes what the other node's agent would: db has one allocation, and each other job three.
func (b *bench) publishJobs() {
	for job := range benchJobs + 1 {
		for index := range min(1+2*job, 3) {
			e := endpoints.Endpoint{
				Alloc: fmt.Sprintf("%08d-%d", job, index), Namespace: "default", Job: fmt.Sprint("job", job), Group: "main", Index: index,
				NodeID: b.Nodes[0].ID(), Ready: true,
				Addresses: []endpoints.Address{{Network: "lan", Prefix: netip.MustParsePrefix(fmt.Sprintf("10.80.%d.%d/16", 200+job, index))}},
			}
			if job == 0 {
				e.Job = "db"
			}
			items, err := e.Items()
			b.h.Must(err)
			_, _, err = b.API.Variables().Create(&api.Variable{Path: e.Path(), Items: items}, &api.WriteOptions{Namespace: "cnimux"})
			b.h.Must(err)
		}
	}
}

func (b *bench) madeUp(index int) *rig.Allocation {
	a := b.h.Allocation(madeUpID(index), rig.Config(withNames))
	a.Env = []string{"NOMAD_ADDR=http://" + frontAddress}
	a.Add()
	return a
}

func median[T time.Duration | float64](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

func ms(d time.Duration) float64 { return d.Seconds() * 1000 }

// measureADD asks the node's client over mTLS, and a second one beside it that has only ACLs.
func (b *bench) measureADD(alloc *cluster.Alloc) {
	withoutTLS, stop := b.StartPlainClient(nil, cluster.ServerAddress)
	defer stop()
	contenders := []struct {
		name, keys string
		env        []string
	}{
		{"plain", onLAN, b.PluginEnv},
		{"with names, under ACLs", withNames, withoutTLS},
		{"with names, under ACLs and mTLS", withNames, b.PluginEnv},
		{"only reading its job, under ACLs and mTLS", onLAN + `, "nomad": {}`, b.PluginEnv},
	}
	took := make([][]time.Duration, len(contenders))
	for round := range b.h.Setting("ROUNDS", 60) {
		for turn := range contenders {
			i := (round + turn) % len(contenders)
			a := b.h.Allocation(alloc.ID, rig.Config("%s", contenders[i].keys))
			a.Env = contenders[i].env
			begun := time.Now()
			b.h.Lacks(a.OK("ADD").Log, "do not resolve")
			took[i] = append(took[i], time.Since(begun))
			a.Stop()
		}
	}
	for i, c := range contenders[1:] {
		more := slices.Clone(took[i+1])
		for round := range more {
			more[round] -= took[0][round]
		}
		b.h.Logf("median ADD %s: %.1f ms more than %.1f ms", c.name, ms(median(more)), ms(median(took[0])))
	}
}

// usage returns a process's resident MiB, and its seconds of CPU.
func (b *bench) usage(pid int) (mib, seconds float64) {
	_, err := fmt.Sscan(b.h.Sh(`awk '/VmRSS/ {print $2 / 1024}' /proc/%[1]d/status
		cat /proc/%[1]d/task/*/schedstat | awk '{sum += $1} END {print sum / 1e9}'`, pid), &mib, &seconds)
	b.h.Must(err)
	return mib, seconds
}

func (b *bench) measureMemory(sandboxes int) {
	const rest = 5 * time.Second
	time.Sleep(rest)
	before, _ := b.usage(b.agent.Pid)
	for i := range sandboxes {
		b.h.Equal("a new sandbox's first answer", resolve(b.madeUp(i+1).Namespace, "db.default"+domain), "10.80.200.0")
	}
	time.Sleep(rest)
	_, begun := b.usage(b.agent.Pid)
	time.Sleep(rest)
	after, ended := b.usage(b.agent.Pid)
	b.h.Logf("%d sandboxes that have each asked: the agent grows from %.1f to %.1f MiB, by %.1f, and idles at %.1f%% of a core",
		sandboxes, before, after, after-before, 100*(ended-begun)/rest.Seconds())
}

func (b *bench) measureFirstNames() {
	var took []time.Duration
	for job := 1; job <= benchJobs; job++ {
		begun := time.Now()
		answer := resolve(b.asker.Namespace, "job"+strconv.Itoa(job)+".default"+domain)
		took = append(took, time.Since(begun))
		b.h.Equal("a first answer's addresses", strings.Count(answer, "10.80."), 3)
		time.Sleep(100 * time.Millisecond)
	}
	b.h.Logf("a name asked for the first time: median %.1f ms, slowest of %d %.1f ms", ms(median(took)), benchJobs, ms(slices.Max(took)))
}
