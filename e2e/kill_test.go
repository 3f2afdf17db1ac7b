package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestAKillAtAnyMomentLeavesNothing(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) { sweepKills(h, config, 24, 0) })
}

// The sweep seldom lands between host-local's making a lease and writing its owner.
func TestALeaseWithNoOwnerIsFreed(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		config := rig.Config(`"networks": ["n1"]`)
		h.Allocation("other", config).Add()
		before := h.Snapshot()
		a := h.Allocation("alloc", config)
		a.Add()
		h.Sh(": > /var/lib/cni/networks/n1/10.1.0.3; sed -i '3,$d' %s", recordOf(a))
		a.Stop()
		before.Restored()
	})
}

// Nor between bridge's making its masquerade chain and the jump to it.
func TestAMasqueradeChainThatNothingJumpsToIsRemoved(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", bridge(1, masq, dual(1)))
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		quickIPv6(h, a.Namespace)
		before := h.Snapshot()
		a.Add()
		h.Sh("iptables -t nat -D POSTROUTING 1; ip6tables -t nat -D POSTROUTING 1; sed -i '3,$d' %s", recordOf(a))
		a.Remove()
		a.OK("DEL")
		before.Restored()
	})
}

// Docker unmounts its namespaces when it stops.
func TestANamespaceThatIsUnmountedDuringDelLeavesNoRule(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		bridges(h, 1)
		h.Network("n2", bridge(2, masq, pool(2)), fault(h, "DEL", "ip netns del alloc || true"))
		a := h.Allocation("alloc", config(`"networks": ["n1", "n2"]`))
		before := h.Snapshot()
		a.Add()
		a.OK("DEL")
		before.Restored()
	})
}

// sweepKills kills calls at seeded points spread over their length, until as
// many kills have landed as it is asked for. Every 24 points cover ADD, DEL and
// gc, alone and with their children, and each way of going on.
func sweepKills(h *rig.Host, config configure, kills int, seed uint64) {
	h.Peer("lan", "lan0")
	h.Network("lan", macvlan("lan0", pool(2)))
	h.Network("direct", `{"type": "ptp", `+masq+`, `+pool(3)+`}`, firewall, `{"type": "bandwidth", "ingressRate": 8000000, "ingressBurst": 800000}`)
	settings := config(`"networks": ["nomad-bridge", "lan", "direct"], %s`, ports)
	before := h.Snapshot()
	verbs := []string{"ADD", "DEL", "gc"}
	length := map[string]time.Duration{}
	for _, verb := range append(verbs, verbs...) {
		a := h.Allocation("timed", settings)
		call := callToKill(a, verb)
		begun := time.Now()
		if out, err := call.CombinedOutput(); err != nil {
			h.Fatalf("%s: %v: %s", verb, err, out)
		}
		length[verb] = time.Since(begun)
		goOn(h, a, "DEL")
	}
	random, landed, point := rand.New(rand.NewPCG(1, seed)), 0, 0
	for ; landed < kills; point++ {
		if point > 2*kills {
			h.Fatalf("only %d of %d kills landed in a running call", landed, point)
		}
		verb, withChildren, next := verbs[point%3], point&1 != 0, []string{"DEL", "ADD", "gc", "a late DEL"}[point/6%4]
		delay := time.Duration(random.Float64() * float64(length[verb]))
		h.Logf("point %d: %s after %s, children too: %v, next: %s", point, verb, delay, withChildren, next)
		a := h.Allocation(fmt.Sprint("alloc", point), settings)
		if killAfter(h, callToKill(a, verb), delay, withChildren) {
			landed++
		} else {
			length[verb] = length[verb] * 9 / 10 // the machine is less busy than it was
		}
		goOn(h, a, next)
		before.Restored()
	}
	h.Logf("%d of %d kills landed in a running call", landed, point)
}

// callToKill prepares an allocation for ADD, DEL or gc, and returns that call.
func callToKill(a *rig.Allocation, verb string) *exec.Cmd {
	if verb != "ADD" {
		a.Add()
	}
	if verb != "gc" {
		return a.Command(verb)
	}
	a.Remove()
	return exec.Command("cnimuxctl", "gc")
}

// goOn ends an allocation after a kill, in one of the ways that a node would.
func goOn(h *rig.Host, a *rig.Allocation, next string) {
	const unmount = "[ ! -e /run/netns/%[1]s ] || ip netns del %[1]s"
	switch next {
	case "ADD":
		h.Sh("[ -e /run/netns/%[1]s ] || ip netns add %[1]s", a.Name)
		h.Equal("addresses", len(a.Add().IPs), 3)
		a.OK("CHECK")
	case "a late DEL":
		h.Sh(unmount, a.Name)
	case "gc":
		h.Sh(unmount, a.Name)
		// A child that outlives the kill keeps the namespace alive for a while.
		h.Eventually("gc to find it dead", time.Minute, func() error {
			if out := h.Sh("cnimuxctl gc; cnimuxctl list"); strings.Contains(out, "nomad-bridge") {
				return errors.New(out)
			}
			return nil
		})
		return
	}
	a.OK("DEL")
	h.Sh(unmount, a.Name)
}

// killAfter reports whether the call was still running.
func killAfter(h *rig.Host, call *exec.Cmd, delay time.Duration, withChildren bool) bool {
	call.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	h.Must(call.Start())
	time.Sleep(delay)
	h.Must(call.Process.Kill())
	for withChildren && killSession(h, call.Process.Pid) {
		time.Sleep(time.Millisecond)
	}
	return strings.Contains(fmt.Sprint(call.Wait()), "killed")
}

// killSession kills the call's descendants, and reports whether it found any.
func killSession(h *rig.Host, session int) (found bool) {
	processes, err := os.ReadDir("/proc")
	h.Must(err)
	for _, process := range processes {
		pid, _ := strconv.Atoi(process.Name())
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		_, rest, _ := strings.Cut(string(stat), ") ")
		if fields := strings.Fields(rest); len(fields) > 3 && fields[0] != "Z" && fields[3] == strconv.Itoa(session) {
			_ = syscall.Kill(pid, syscall.SIGKILL)
			found = true
		}
	}
	return found
}
