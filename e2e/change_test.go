package e2e

import (
	"fmt"
	"math/rand/v2"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

// These tests are of cnimuxctl attach and detach.

// changeable writes the conflist "multi" with the given keys, and the network
// "extra", which leaves every kind of trace.
func changeable(h *rig.Host, keys string) (config string) {
	conflist(h, `{"type": "cnimux", `+keys+`}`)
	h.Network("extra", bridge(9, masq, pool(9)), firewall)
	return rig.Config("%s", keys)
}

// taskFile makes an allocation's folder, as Nomad does, and returns the path of its variables.
func taskFile(h *rig.Host, a *rig.Allocation) string {
	dir := "/opt/nomad/data/alloc/" + a.ID + "/alloc"
	h.Sh("mkdir -p %s", dir)
	return dir + "/cnimux.env"
}

// talking starts a connection from a namespace to the host, and returns a check that it goes on.
func talking(h *rig.Host, ns *rig.Namespace, gateway string) (stillTalks func()) {
	server := h.Start("probe", "serve", gateway+":9000")
	awaitOutput(h, server, "listening")
	client := ns.Start("probe", "hold", gateway+":9000")
	stillTalks = func() {
		h.Helper()
		awaitOutput(h, client, fmt.Sprintf("echo %d\n", strings.Count(h.Read(client.Log), "echo")+2))
	}
	stillTalks()
	return stillTalks
}

func awaitOutput(h *rig.Host, p *rig.Process, wanted string) {
	h.Helper()
	h.Eventually(wanted, time.Minute, func() error {
		if out := h.Read(p.Log); !strings.Contains(out, wanted) {
			return fmt.Errorf("it printed %s", out[max(0, len(out)-300):])
		}
		return nil
	})
}

func TestAttachAndDetach(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		client := routedLAN(h, 2)
		h.Network("lan", macvlan("lan2", dual(2)))
		h.Network("n1", bridge(1, pool(1)))
		h.Network("ports", bridge(3, pool(3)), portmap)
		h.Network("fails", bridge(4, masq, pool(4)), fault(h, "ADD", refusal(100, "no luck")))
		a := h.Allocation("alloc", changeable(h, `"networks": ["n1", "ports", {"name": "fails", "optional": true}], `+ports))
		quickIPv6(h, a.Namespace)
		env := taskFile(h, a)
		a.Serve(80)
		empty := h.SnapshotNetwork()
		a.Add()
		before, routes, variables := h.SnapshotNetwork(), routing(a.Namespace), h.Read(env)
		asItWas := func() {
			h.Helper()
			before.Restored()
			h.Equal("routing", routing(a.Namespace), routes)
			h.Equal("the task's variables", h.Read(env), variables)
			h.Equal("links", a.Links(), "[eth0 eth1]")
		}

		h.Equal("attach", h.Sh("cnimuxctl attach all lan@data0,extra"), "attached  lan    data0  10.2.0.2/24, fd00:2::2/64\nattached  extra  eth4   10.9.0.2/24")
		h.Equal("peers", client.Reach("10.2.0.2:80")+" "+client.Reach("[fd00:2::2]:80"), "10.2.9.2 fd09:2::2")
		h.Equal("default route", a.Via(far4), "eth0")
		h.Contains(h.Read(env), "CNIMUX_IP_lan=10.2.0.2", "CNIMUX_INTERFACE_extra=eth4")
		h.Equal("the state", ctlJSON[listed](h, "inspect alloc").State, "whole")
		a.OK("CHECK")
		h.Sh("cnimuxctl detach alloc data0; cnimuxctl detach alloc eth4")
		asItWas()

		for command, want := range map[string]string{
			"detach alloc eth0":                                     "is the primary",
			"detach alloc eth1":                                     "mapped ports",
			"detach alloc eth9":                                     "it has eth0, eth1, eth2",
			"attach other lan":                                      "no allocation's id starts with",
			"attach alloc lna":                                      `did you mean "lan"?`,
			"attach alloc lan@eth1":                                 "is taken",
			"attach alloc extra,extra":                              "cannot be attached twice",
			"attach alloc ,":                                        "names no network",
			"attach alloc extra,fails@data0":                        `network "fails" on data0: plugin fault: no luck`,
			`attach alloc '[{"name": "lan", "primary": true}]'`:     `"primary" cannot be set`,
			`attach alloc '[{"name": "lan", "ips": ["10.1.0.1"]}]'`: "the node's own",
		} {
			h.Contains(ctlFails(h, "%s", command), want)
			asItWas()
		}

		mend(h)
		h.Contains(h.Sh("cnimuxctl attach alloc fails"), "attached  fails  eth2")
		h.Lacks(h.Sh("cnimuxctl list"), "skipped")
		h.Contains(h.Sh("cnimuxctl events --address 10.2.0.2"), "attach", "detach")
		a.Stop()
		empty.Restored()
	})
}

func TestADetachWhoseDelFailsIsFinishedByGC(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		h.Network("stuck", wrapped(bridge(2, masq, pool(2)), fault(h, "DEL", refusal(100, "stuck"))))
		a := h.Allocation("alloc", changeable(h, `"networks": ["n1"]`))
		a.Add()
		before := h.Snapshot()
		h.Sh("cnimuxctl attach alloc stuck")
		h.Contains(ctlFails(h, "detach alloc eth1"), "stuck", "gc will try again")
		h.Equal("links", a.Links(), "[eth0]")
		a.OK("CHECK")
		h.Contains(h.Sh("cnimuxctl list"), "half-made")
		mend(h)
		h.Contains(h.Sh("cnimuxctl gc"), "undone", "attach or detach")
		h.Contains(h.Sh("cnimuxctl list"), "whole")
		before.Restored()
	})
}

func TestAttachAndDetachOnARecordOfTheRelease(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		before := h.SnapshotNetwork()
		a := addAsKept(h, "format-1-4da24e7.record")
		changeable(h, guarded(h))
		stillTalks := talking(h, a.Namespace, "10.3.0.1")
		h.Contains(h.Sh("cnimuxctl attach alloc extra"), "eth4", "10.9.0.2")
		h.Sh("cnimuxctl detach alloc eth1")
		h.Equal("links", a.Links(), "[data0 eth0 eth2 eth4]")
		h.Equal("routes", a.Via(far4)+" "+a.Via("10.99.0.1"), "eth0 data0")
		h.Contains(routing(a.Namespace), "from 10.9.0.2 lookup")
		h.Lacks(routing(a.Namespace), "10.2.0.")
		h.Equal("the state", ctlJSON[listed](h, "inspect alloc").State, "whole")
		stillTalks()
		a.OK("CHECK")
		a.OK("DEL")
		empty(h, a.Namespace)
		before.Restored()
	})
}

func TestATransferSurvivesFiftyRoundsOfAttachAndDetachWithKills(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		h.Sh("ip address add %s/32 dev lo", far4)
		a := h.Allocation("alloc", changeable(h, `"networks": ["n1"]`))
		a.Add()
		stillTalks := talking(h, a.Namespace, far4) // by the default route, for which "extra" competes
		before, routes := h.SnapshotNetwork(), routing(a.Namespace)
		commands := [][]string{{"attach", "alloc", "extra"}, {"detach", "alloc", "eth1"}}
		var length [2]time.Duration
		random, landed := rand.New(rand.NewPCG(3, 4)), 0
		for round := range 50 {
			for i, command := range commands {
				begun := time.Now()
				if round%3 != i+1 {
					h.Sh("cnimuxctl %s", strings.Join(command, " "))
					length[i] = time.Since(begun)
					continue
				}
				if killAfter(h, exec.Command("cnimuxctl", command...), time.Duration(random.Float64()*float64(length[i])), round&1 == 0) {
					landed++
				}
				a.OK("CHECK")
				if h.Sh("cnimuxctl gc"); len(a.Links()) > 1 { // the kill came after the attach, or before the detach
					h.Sh("cnimuxctl detach alloc eth1")
				}
				break
			}
			h.Equal(fmt.Sprint("routing after round ", round), routing(a.Namespace), routes)
		}
		h.Equal(fmt.Sprint(landed, " of 33 kills landed, which is enough"), landed >= 10, true)
		stillTalks()
		before.Restored()
	})
}

func TestAttachRacingDelLeaksNothing(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		config := changeable(h, `"networks": ["n1"]`)
		before := h.Snapshot()
		for i := range 8 {
			a := h.Allocation("alloc", config)
			a.Add()
			var group sync.WaitGroup
			group.Go(func() {
				if out, err := h.Try("cnimuxctl attach alloc extra"); err != nil && !strings.Contains(out, "no allocation's id") {
					h.Contains(out, "the allocation has stopped")
				}
			})
			time.Sleep(time.Duration(i*i) * 2 * time.Millisecond)
			a.Stop()
			group.Wait()
			before.Restored()
		}
	})
}
