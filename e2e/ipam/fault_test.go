//go:build ipam

package ipam

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestFaultsNeverGiveAnAddressTwiceOrLoseOne(t *testing.T) {
	onBothVersions(t, func(h *rig.Host, version string) { runFaults(h, version, 400, 1) })
}

// The pool has 29 addresses for up to 27 holders, so each is given again and again.
const (
	stormPool      = `"pool": "storm", "subnet": "10.10.0.0/27", "probe": "0s", "keepFor": "0s", `
	workersPerNode = 3
	slotsPerWorker = 3
	seed           = 12
	overtime       = 5000 // operations, for a machine so quick that the collectors have not had a turn
)

// storm is a run of calls on every node while things break. The seed fixes the
// choices; how they interleave is up to the machine.
type storm struct {
	*site
	left     atomic.Int64 // operations
	operator atomic.Pointer[api.Client]
	finished atomic.Pointer[string] // an allocation whose tasks have ended

	mutex   sync.Mutex
	history []event
	counts  map[string]int
}

// event is a container starting to use an address, once ADD has returned, or ceasing to, before DEL is called.
type event struct {
	holder, address string
	starts          bool
}

func (s *storm) record(holder string, addresses []string, starts bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for _, address := range addresses {
		s.history = append(s.history, event{holder, address, starts})
	}
}

func (s *storm) count(what string, n int) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.counts[what] += n
}

// runFaults kills the leader and cuts off a client as many times each as there are rounds.
func runFaults(h *rig.Host, version string, operations, rounds int64) {
	h.Write(rig.ConfDir+"/storm.conflist", `{"cniVersion": "1.0.0", "name": "storm", "plugins": [`+macvlan("cnimux-ipam", stormPool+reaching(tokenFile))+`]}`)
	s := &storm{site: startSite(h, cluster.Options{Version: version, Servers: 3}), counts: map[string]int{}}
	s.setUp()
	s.Nomad("job run %s", h.Write(rig.Scratch+"/brief.hcl",
		"job \"brief\" {\ntype = \"batch\"\nparameterized {}\ngroup \"brief\" {\n"+cluster.Task("end", "true")+"\n}\n}"))
	s.operator.Store(s.API)
	s.left.Store(operations)
	workers, proxies := s.hire()

	ctx, stop := context.WithCancel(h.Context())
	var working, collecting sync.WaitGroup
	defer func() { s.left.Store(-overtime); stop(); working.Wait(); collecting.Wait() }()
	collecting.Go(func() { s.collect(ctx) })
	h.Eventually("an allocation to finish", cluster.Patience, func() error { return contains(fmt.Sprint(s.finished.Load() != nil), "true") })
	for _, w := range workers {
		working.Go(w.work)
	}
	s.breakThings(operations, rounds)
	working.Wait()
	stop()
	collecting.Wait()

	s.checkHolders(workers)
	for _, w := range workers {
		for i := range w.slots {
			w.slots[i].end(s)
		}
	}
	for _, p := range proxies {
		p.Late.Wait()
	}
	s.checkHistory()
	s.checkNothingIsLost()
	h.Logf("%d operations, %d events: %v", operations, len(s.history), s.counts)
	h.Equal("what never happened", s.missing(), []string{})
}

// missing returns what a run must have had to count.
func (s *storm) missing() []string {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	needed := []string{"leased", "plugin killed", "reply lost", "write delayed", "ipam gc", "system gc", "late DEL"}
	return slices.DeleteFunc(needed, func(what string) bool { return s.counts[what] > 0 })
}

// worker makes one call at a time for the containers in its slots.
type worker struct {
	*storm
	random *rand.Rand
	slots  []slot
}

// slot is one attachment after another.
type slot struct {
	call
	carrier string   // a running allocation
	holds   []string // while a task would be using them
	owesDel bool
}

func (s *storm) hire() (workers []*worker, proxies []*cluster.Proxy) {
	var carriers []*cluster.Job
	for _, node := range s.nodes {
		carriers = append(carriers, s.Submit(cluster.Spec(node.Name, pinned(node), cluster.Task("wait", "exec sleep 1800"))))
	}
	for i, node := range s.nodes {
		p, carrier := node.StartProxy(), carriers[i].Running(1)[0]
		p.Mishap = s.mishaps(rand.New(rand.NewPCG(seed, uint64(100+i))))
		proxies = append(proxies, p)
		for k := range workersPerNode {
			w := &worker{storm: s, random: rand.New(rand.NewPCG(seed, uint64(len(workers))))}
			keys := fmt.Sprintf(`%s"sticky": %t, %s`, stormPool, k == 0, through(p))
			for n := range slotsPerWorker {
				c := bare(node, "", fmt.Sprint("net", len(workers)), keys)
				c.ifName = fmt.Sprint("eth", n)
				w.slots = append(w.slots, slot{call: c, carrier: carrier.ID})
			}
			workers = append(workers, w)
		}
	}
	return workers, proxies
}

func (s *storm) mishaps(random *rand.Rand) func() (bool, time.Duration) {
	var mutex sync.Mutex
	return func() (loseReply bool, delay time.Duration) {
		mutex.Lock()
		defer mutex.Unlock()
		switch random.IntN(12) {
		case 0:
			s.count("reply lost", 1)
			return true, 0
		case 1:
			s.count("write delayed", 1)
			return false, time.Duration(1+random.IntN(2000)) * time.Millisecond
		}
		return false, 0
	}
}

func (w *worker) work() {
	for w.left.Add(-1) >= 0 || len(w.missing()) > 0 && w.left.Load() > -overtime {
		one, chance := &w.slots[w.random.IntN(len(w.slots))], w.random.IntN(10)
		switch {
		case !one.owesDel:
			w.begin(one, chance)
		case chance < 2 && one.name() != "":
			w.add(one) // again, as after a failure or a reboot
		default:
			if one.name() == "" {
				w.count("late DEL", 1)
			}
			w.record(one.name(), one.holds, false)
			_, err := w.run(one.call, "DEL")
			one.holds, one.owesDel = nil, err != nil
		}
	}
}

// name is "" for an allocation that has finished: no task uses its address, and gc may free it.
func (one *slot) name() string {
	if one.id != one.carrier && one.id != "container" {
		return ""
	}
	return fmt.Sprint(one.node.Name, one.id, one.ifName, one.config[:50])
}

func (w *worker) begin(one *slot, chance int) {
	switch one.id, one.args = one.carrier, ""; {
	case chance < 2:
		one.id = *w.finished.Load()
	case chance < 4:
		one.id = "container"
	}
	if w.random.IntN(6) == 0 {
		one.args = fmt.Sprint("IP=10.10.0.", 2+w.random.IntN(29))
	}
	one.owesDel = true
	w.add(one)
}

func (w *worker) add(one *slot) {
	addresses, err := w.run(one.call, "ADD")
	switch {
	case err != nil:
		w.count("ADD failed", 1)
	case one.holds != nil && !slices.Equal(addresses, one.holds):
		w.h.Errorf("%s had %v, and a repeated ADD gave it %v", one.name(), one.holds, addresses)
	case one.holds == nil && one.name() != "":
		w.count("leased", 1)
		w.record(one.name(), addresses, true)
		one.holds = addresses
	}
}

// run kills one call in five, at a moment that is often in the middle of it.
func (w *worker) run(c call, verb string) ([]string, error) {
	var out bytes.Buffer
	cmd := c.command(verb)
	cmd.Stdout = &out
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	if delay := time.Duration(w.random.IntN(60_000)) * time.Microsecond; w.random.IntN(5) == 0 {
		defer time.AfterFunc(delay, func() { _ = cmd.Process.Kill() }).Stop()
	}
	err := cmd.Wait()
	if !cmd.ProcessState.Exited() {
		w.count("plugin killed", 1)
		return nil, err
	}
	if strings.Contains(out.String(), "has a bug") {
		w.h.Error(out.String())
	}
	return outcome(out.Bytes(), err)
}

func (one *slot) end(s *storm) {
	if one.owesDel {
		s.record(one.name(), one.holds, false)
		s.ok(one.call, "DEL")
	}
}

// collect keeps allocations finishing, and both collectors running. Any of it may fail in an outage.
func (s *storm) collect(ctx context.Context) {
	for round := 0; ctx.Err() == nil; round++ {
		operator := s.operator.Load()
		_, _, _ = operator.Jobs().Dispatch("brief", nil, nil, "", nil)
		ended, _, _ := operator.Allocations().List(&api.QueryOptions{Filter: `ClientStatus == "complete"`})
		if len(ended) > 0 {
			s.finished.Store(&ended[round%len(ended)].ID)
		}
		if round%2 == 1 && s.finished.Load() != nil && operator.System().GarbageCollect() == nil {
			s.count("system gc", 1)
		}
		if out, err := s.nodes[round%len(s.nodes)].Try("cnimuxctl ipam gc --grace 0s --json"); err == nil {
			s.count("ipam gc", 1)
			s.count("collected", strings.Count(out, `"action"`))
		}
		time.Sleep(300 * time.Millisecond)
	}
}

func (s *storm) breakThings(operations, rounds int64) {
	step := operations / (4*rounds + 1)
	mark := operations
	// The limit ends a fault that has stopped every worker.
	proceed := func(limit time.Duration) {
		mark -= step
		for deadline := time.Now().Add(limit); s.left.Load() > mark && time.Now().Before(deadline); {
			time.Sleep(20 * time.Millisecond)
		}
	}
	for round := range rounds {
		proceed(cluster.Patience)
		s.KillLeader()
		s.operator.Store(s.API)
		proceed(15 * time.Second)
		s.StartServer()
		proceed(cluster.Patience)
		node := s.nodes[round%3]
		node.Cut(cluster.Uplink)
		proceed(5 * time.Second)
		node.Heal(cluster.Uplink)
	}
}

// checkHolders finds a lease in Nomad for every address that is still in use.
func (s *storm) checkHolders(workers []*worker) {
	var leases []lease
	s.h.Eventually("the cluster to settle", cluster.Patience, func() error {
		out, err := s.tryCtl("ipam list --json")
		if err != nil {
			return fmt.Errorf("%s", out)
		}
		leases = decode[[]lease](s.h, out)
		return nil
	})
	for _, w := range workers {
		for _, one := range w.slots {
			for _, address := range one.holds {
				if !slices.ContainsFunc(leases, func(l lease) bool {
					return l.Address == address && l.Alloc == one.id && l.Node == one.node.Name && l.State != "waiting"
				}) {
					s.h.Errorf("%s uses %s, and has no lease among %+v", one.name(), address, leases)
				}
			}
		}
	}
}

func (s *storm) checkHistory() {
	holders := map[string]string{}
	for i, e := range s.history {
		if other := holders[e.address]; e.starts && other != "" {
			s.h.Errorf("event %d: %s was given %s, which %s was using", i, e.holder, e.address, other)
		}
		if holders[e.address] = ""; e.starts {
			holders[e.address] = e.holder
		}
	}
}

func (s *storm) checkNothingIsLost() {
	s.h.Eventually("every address to come back", cluster.Patience, func() error {
		for _, node := range s.nodes {
			if out, err := node.Try("cnimuxctl ipam gc"); err != nil {
				return fmt.Errorf("%s", out)
			}
		}
		left, _, err := s.API.Variables().PrefixList("ipam/storm/", &api.QueryOptions{Namespace: "cnimux"})
		if err == nil && len(left) > 0 {
			return fmt.Errorf("%d variables are left, such as %s: %+v", len(left), left[0].Path, s.leases("storm"))
		}
		return err
	})
	for _, node := range s.nodes {
		s.h.Equal("notes on "+node.Name, node.Sh("find %s -type f ! -name lock ! -name outage ! -path '*/watched/*'", rig.StateDir), "")
	}
}
