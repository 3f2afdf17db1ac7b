//go:build cilium

package cilium

import (
	"fmt"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

// hasty lists the bridge too, which must not be left attached either.
const hasty = `"networks": ["nomad-bridge", "cilium"], "timeout": "10s"`

func TestOutagesFailClosed(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		s := newSite(h)
		before := h.SnapshotNetwork()
		s.etcdPaused()
		s.tidy(before)
		s.agentDown()
		s.tidy(before)

		s.near.agent.Stop(syscall.SIGTERM)
		s.near.startAgent("--labels=!meta.team",
			"--api-rate-limit=endpoint-create=rate-limit:0.3/s,rate-burst:1,max-wait-duration:1ms,skip-initial:0,auto-adjust:false,log:true")
		s.near.warmUp()
		s.agentDropsALabel()
		s.agentLimitsTheRate()
		s.tidy(before)
		s.doctorSeesEtcdGo()
	})
}

// assertRefused wants ADD to fail and, before any DEL, to have left no network.
func (s *site) assertRefused(a *rig.Allocation, wanted ...string) {
	s.h.Helper()
	a.Fails("ADD", append(wanted, `network "cilium" on eth1`)...)
	s.h.Equal("links", a.Links(), "[]")
	s.h.Equal("leases of the bridge", s.h.Sh("grep -rls %s /run/cni /var/lib/cni/networks || true", a.ID), "")
}

// etcdPaused has an agent that answers, but cannot make a new identity.
func (s *site) etcdPaused() {
	a := s.direct("paused", hasty)
	s.h.Must(s.etcd.Signal(syscall.SIGSTOP))
	s.assertRefused(a, agentSocket, "down or slow")
	s.h.Must(s.etcd.Signal(syscall.SIGCONT))
	s.near.assertClean()

	a.Config = rig.Config(`"networks": ["nomad-bridge", "cilium"]`)
	a.Add()
	s.assertLabels(a.ID, "default", "nomad:namespace=default", "nomad:job=paused", "nomad:group=paused")
	a.Stop()
}

func (s *site) agentDown() {
	h := s.h
	stopping := s.run(job{name: "stopping"})
	refused, patient := s.direct("refused", hasty), s.direct("patient", `"networks": ["cilium"], "timeout": "5m"`)
	s.near.agent.Stop(syscall.SIGKILL)
	waited := make(chan rig.Reply, 1)
	go func() { waited <- patient.Call("ADD") }()

	s.assertRefused(refused, agentSocket, "connection refused")
	refused.Stop()
	failed := s.submit(job{name: "failed", network: "hasty"}).Failed()
	h.Contains(failed.Events(), agentSocket)
	h.Equal("the task's output", failed.Logs("main"), "")
	stopping.Job.Stop() // the agent is to learn of this when it returns

	s.near.startAgent()
	if reply := <-waited; reply.Err != nil {
		h.Fatalf("the ADD that waited for the agent: %v\n%s", reply.Err, reply.Log)
	}
	s.assertLabels(patient.ID, "default", "nomad:namespace=default", "nomad:job=patient", "nomad:group=patient")
	patient.Stop()
}

// agentDropsALabel has an endpoint that is made, but with too wide an identity.
func (s *site) agentDropsALabel() {
	a := s.direct("filtered", `"networks": ["nomad-bridge", "cilium"], "nomad": {"meta": ["team"]}`, `meta { team = "data" }`)
	s.assertRefused(a, "lacks nomad:meta.team=data", "--labels")
	s.near.assertClean()
	a.Stop()
}

// doctorSeesEtcdGo has an agent that still answers, and takes a minute or more to notice.
func (s *site) doctorSeesEtcdGo() {
	s.h.Contains(s.h.Sh("cnimuxctl doctor | tr -s ' '"), "ok Cilium "+agentSocket)
	s.etcd.Stop(syscall.SIGKILL)
	s.h.Eventually("doctor to blame etcd", 5*time.Minute, func() error {
		_, err := s.h.Try("sleep 3; cnimuxctl doctor | grep 'FAIL .*Kvstore service is not ready'")
		return err
	})
}

func (s *site) agentLimitsTheRate() {
	var allocs []*rig.Allocation
	for i := range 3 {
		allocs = append(allocs, s.direct(fmt.Sprint("burst", i), `"networks": ["cilium"], "timeout": "3m"`))
	}
	replies := make([]rig.Reply, len(allocs))
	var calls sync.WaitGroup
	for i, a := range allocs {
		calls.Go(func() { replies[i] = a.Call("ADD") })
	}
	calls.Wait()
	s.h.Contains(s.h.Read(s.near.agent.Log), "Not processing API request")
	for i, a := range allocs {
		if replies[i].Err != nil {
			s.h.Fatalf("ADD %d: %v\n%s", i, replies[i].Err, replies[i].Log)
		}
		s.assertLabels(a.ID, "default", "nomad:namespace=default", fmt.Sprint("nomad:job=burst", i), fmt.Sprint("nomad:group=burst", i))
		a.Stop()
	}
}
