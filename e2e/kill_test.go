package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestAKillAtAnyMomentLeavesNothing(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) { sweepKills(h, config, 8) })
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

// sweepKills kills a call at seeded points spread over its length. Every eight
// points cover ADD and DEL, cnimux alone and with its children, and DEL or ADD next.
func sweepKills(h *rig.Host, config configure, points int) {
	h.Peer("lan", "lan0")
	h.Network("lan", macvlan("lan0", pool(2)))
	h.Network("direct", `{"type": "ptp", `+masq+`, `+pool(3)+`}`)
	settings := config(`"networks": ["nomad-bridge", "lan", "direct"], %s`, ports)
	before := h.Snapshot()
	length := map[string]time.Duration{}
	timed := h.Allocation("timed", settings)
	for _, verb := range []string{"ADD", "DEL", "ADD", "DEL"} {
		begun := time.Now()
		timed.OK(verb)
		length[verb] = time.Since(begun)
	}
	random, landed := rand.New(rand.NewPCG(1, 2)), 0
	for point, slot := range random.Perm(points) {
		verb, withChildren, addNext := []string{"ADD", "DEL"}[point%2], point&2 != 0, point&4 != 0
		delay := time.Duration((float64(slot) + random.Float64()) / float64(points) * float64(length[verb]))
		h.Logf("point %d: %s after %s, children too: %v, ADD next: %v", point, verb, delay, withChildren, addNext)
		a := h.Allocation(fmt.Sprint("alloc", point), settings)
		if verb == "DEL" {
			a.Add()
		}
		if killAfter(h, a, verb, delay, withChildren) {
			landed++
		}
		if addNext {
			h.Equal("addresses", len(a.Add().IPs), 3)
			a.OK("CHECK")
		}
		a.Stop()
		before.Restored()
	}
	if landed == 0 {
		h.Error("every call had ended before its kill")
	}
	h.Logf("%d of %d kills landed in a running call", landed, points)
}

// killAfter reports whether the call was still running.
func killAfter(h *rig.Host, a *rig.Allocation, verb string, delay time.Duration, withChildren bool) bool {
	call := a.Command(verb)
	call.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	h.Must(call.Start())
	time.Sleep(delay)
	h.Must(call.Process.Kill())
	for withChildren && killSession(h, call.Process.Pid) {
		time.Sleep(time.Millisecond)
	}
	return call.Wait() != nil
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
