package e2e

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestAMisbehavingChildLeavesNothing(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		bridges(h, 1)
		a := h.Allocation("alloc", "")
		before := h.Snapshot()
		for _, test := range []struct {
			script string
			code   uint
			want   string
		}{
			{`echo why >&2; echo '{"code": 117, "msg": "no", "details": "two\nlines"}' | sed -z 's/\n/\\n/'; exit 1`, 117, "no; two lines (stderr: why)"},
			{"echo waiting >&2; sleep 100", 11, `timed out after 3s; raise "timeout" if it needs longer (stderr: waiting)`},
			{"sleep 100 & sleep 100 & wait", 11, "timed out"},
			{"setsid sleep 100 & sleep 100", 11, "timed out"},
			{"sleep 100 & exit 1", 999, "exit status 1"},
			{"echo boom >&2; kill -SEGV $$", 999, "segmentation fault (stderr: boom)"},
			{`printf 'Usage: \033[2J'`, 6, `it printed "Usage: \\x1b[2J", which is no result`},
			{`echo '{"ips": [null]}'`, 6, "which is no result"},
			{`echo '{"code": 11, "msg": "oops"}'`, 6, "oops"},
			{"echo null", 6, "which is no result"},
			{"true", 6, "it printed no result"},
			{"yes", 6, "more than the limit of 4 MiB"},
			{refusal(999, "failed to create vlan: operation not supported"), 999, "kernel module"},
			{refusal(999, "Unknown device type"), 999, "kernel module"},
		} {
			h.Network("bad", bridge(2, masq, pool(2)), firewall, fault(h, "ADD", test.script))
			timeout := map[bool]string{true: "3s", false: "60s"}[test.code == 11]
			a.Config = config(`"timeout": %q, "networks": ["n1", "bad"]`, timeout)
			h.Equal("the code for "+test.script, a.Fails("ADD", `network "bad" on eth1: plugin fault: `, test.want).Err.Code, test.code)
			empty(h, a.Namespace)
			before.Restored()
		}
	})
}

func TestAChildThatDropsItsPrevResultLosesNoAddress(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", bridge(1, pool(1)), fault(h, "ADD", `echo '{"dns": {"domain": "example"}}'`), portmap)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"], %s`, ports))
		before := h.Snapshot()
		result := a.Add()
		h.Equal("addresses", addresses(result), "[eth0 10.1.0.2]")
		h.Equal("domain", result.DNS.Domain, "example")
		a.OK("CHECK")
		a.Stop()
		before.Restored()
	})
}

func TestAChattyChildStillSucceeds(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", fault(h, "ADD", "echo careful >&2; yes | head -c 9000000 >&2; sleep 100 & echo {}"))
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		before := h.Snapshot()
		log := a.OK("ADD").Log
		h.Contains(log, "careful")
		h.Equal("the log is short", len(log) < 4096, true)
		a.Stop()
		before.Restored()
	})
}

func TestABrokenPipeStopsNothing(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		// The child does not read its config, and nobody reads cnimux's log.
		h.Sh("chmod +x %s", h.Write(rig.BinDir+"/deaf", "#!/bin/sh\necho {}\n"))
		h.Network("deaf", `{"type": "deaf", "padding": "`+strings.Repeat("x", 1<<20)+`"}`)
		bridges(h, 1)
		a := h.Allocation("alloc", config(`"networks": ["deaf", "n1"], "logLevel": "debug"`))
		read, write, err := os.Pipe()
		h.Must(err)
		h.Must(read.Close())
		add := a.Command("ADD")
		add.Stderr = write
		h.Must(add.Run())
		a.OK("CHECK")
	})
}

func TestADaemonThatAChildStartsIsLeftRunning(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", fault(h, "ADD", "setsid sleep 100 >/dev/null 2>&1 & echo $! >"+rig.Scratch+"/pid; echo {}"))
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		a.Add()
		a.OK("CHECK")
		a.Stop()
		h.Contains(h.Sh("cat /proc/$(cat %s/pid)/status", rig.Scratch), "sleeping")
	})
}

func TestAChildBeingOverwrittenIsWaitedFor(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Network("first", spy)
		h.Network("n1", `{"type": "upgraded"}`)
		binary := h.Read(rig.BinDir + "/fault")
		file, err := os.OpenFile(rig.BinDir+"/upgraded", os.O_WRONLY|os.O_CREATE, 0o755)
		h.Must(err)
		a := h.Allocation("alloc", config(`"networks": ["first", "n1"]`))
		reply := make(chan rig.Reply)
		go func() { reply <- a.Call("ADD") }()
		awaitCalls(h, "ADD", 1)
		time.Sleep(1500 * time.Millisecond)
		_, err = file.WriteString(binary)
		h.Must(err)
		h.Must(file.Close())
		h.Equal("ADD's error", (<-reply).Err == nil, true)
	})
}

func awaitCalls(h *rig.Host, verb string, n int) {
	h.Eventually("the child to be called", time.Minute, func() error {
		if got := len(h.Seen(verb)); got < n {
			return fmt.Errorf("%d calls", got)
		}
		return nil
	})
}

func TestSIGTERMRollsBack(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		bridges(h, 1)
		h.Network("slow", bridge(2, masq, pool(2)), fault(h, "ADD", "sleep 100"))
		a := h.Allocation("alloc", config(`"networks": ["n1", {"name": "slow", "optional": true}]`))
		before := h.Snapshot()
		var out strings.Builder
		add := a.Command("ADD")
		add.Stdout = &out
		h.Must(add.Start())
		awaitCalls(h, "ADD", 1)
		h.Must(add.Process.Signal(syscall.SIGTERM))
		h.Equal("ADD's exit", add.Wait(), "exit status 1")
		h.Contains(out.String(), "terminated signal")
		empty(h, a.Namespace)
		before.Restored()
	})
}

func TestAChildThatOutlivesCnimuxDoesNotRaceTheNextCall(t *testing.T) {
	for name, script := range map[string]string{
		"it finishes first": "sleep 1; exec " + rig.BinDir + "/bridge",
		"it is killed":      "setsid sleep 100 & sleep 100; exec " + rig.BinDir + "/bridge",
	} {
		t.Run(name, func(t *testing.T) {
			rig.Run(t, func(h *rig.Host) {
				h.Network("n1", fmt.Sprintf(`{"type": "fault", "wrap": "bridge", "log": %q, "on": {"ADD": %q}, "isGateway": true, %s, %s}`, rig.FaultLog, script, masq, pool(1)))
				a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
				before := h.Snapshot()
				add := a.Command("ADD")
				h.Must(add.Start())
				awaitCalls(h, "ADD", 1)
				h.Must(add.Process.Kill())
				_ = add.Wait()
				a.OK("DEL")
				before.Restored()
				empty(h, a.Namespace)
			})
		})
	}
}

func TestAFailedDelDoesNotStopTheRest(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		bridges(h, 3)
		before := h.Snapshot()
		for want, script := range map[string]string{"stuck": refusal(100, "stuck"), "timed out": "sleep 100"} {
			h.Network("n2", bridge(2, masq, pool(2)), fault(h, "DEL", script), firewall)
			a := h.Allocation("alloc", config(`"timeout": "6s", "networks": ["n1", "n2", "n3"]`))
			a.Add()
			a.Fails("DEL", `network "n2" on eth1: plugin fault:`, want)
			empty(h, a.Namespace)
			h.Equal("what is left", before.Diff(), []string{"+ " + recordOf(a)})
			a.Fails("CHECK", "no finished ADD")
			a.Remove()
			mend(h)
			a.OK("DEL")
			before.Restored()
		}
	})
}

func TestAFailedRollbackIsFinishedByDel(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Network("n1", bridge(1, masq, pool(1)), fault(h, "DEL", refusal(100, "stuck")))
		h.Network("n2", fault(h, "ADD", refusal(101, "first error"), "DEL", refusal(101, "the same again")))
		a := h.Allocation("alloc", config(`"networks": ["n1", "n2"]`))
		before := h.Snapshot()
		log := a.Fails("ADD", "first error").Log
		h.Contains(log, "rollback is incomplete", "stuck")
		h.Lacks(log, "the same again")
		a.Fails("ADD", "undoing an earlier ADD", "stuck")
		mend(h)
		a.Stop()
		before.Restored()
	})
}

func TestABrokenIPAMSettingLeavesNoRecord(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		before := h.Snapshot()
		for _, kind := range []string{"ptp", "bridge"} {
			h.Network("n1", fmt.Sprintf(`{"type": %q, "ipam": {"type": "host-local", "subnet": "10.1.0.0/33"}}`, kind))
			a.Fails("ADD", "invalid CIDR")
			empty(h, a.Namespace)
			before.Restored()
		}
	})
}

func TestALateDelSparesTheAddressesNewOwner(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", bridge(1, pool(1)), wrapped(firewall, fault(h, "DEL", refusal(100, "stuck"))))
		config := rig.Config(`"networks": [{"name": "n1", "ips": ["10.1.0.7"]}]`)
		old, current := h.Allocation("old", config), h.Allocation("current", config)
		old.Add()
		old.Fails("DEL", "stuck")
		current.Add()
		mend(h)
		old.Stop()
		h.Contains(h.Sh("iptables -S CNI-FORWARD"), "-s 10.1.0.7/32 -j ACCEPT")
	})
}

func TestAHundredAllocationsAtOnce(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", bridge(1, pool(1)))
		before := h.Snapshot()
		allocations := make([]*rig.Allocation, 100)
		for i := range allocations {
			allocations[i] = h.Allocation(fmt.Sprint("alloc", i), rig.Config(`"timeout": "10m", "parallel": %v, "networks": ["nomad-bridge", "n1"]`, i%2 == 0))
		}
		all := func(verb string) {
			var group sync.WaitGroup
			for _, a := range allocations {
				group.Go(func() {
					if reply := a.Call(verb); reply.Err != nil {
						h.Errorf("%s of %s: %v", verb, a.ID, reply.Err)
					}
				})
			}
			group.Wait()
		}
		all("ADD")
		h.Equal("distinct addresses", h.Sh(`ip -all netns exec ip -4 -o address show scope global | awk '/inet/ {print $4}' | sort -u | wc -l`), 200)
		h.Equal("admin rules", h.Sh("iptables -S NOMAD-ADMIN | grep -c ACCEPT"), 1)
		all("DEL")
		before.Restored()
	})
}
