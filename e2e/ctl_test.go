package e2e

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

type listed struct {
	ID, State, Reason string
	Job               struct{ ID string }
	Attachments       []struct {
		Interface, MAC string
		Addresses      []string
	}
}

// onTerminal runs a command line with a terminal for its output.
func onTerminal(h *rig.Host, command string) string {
	h.Helper()
	return h.Sh("TERM=xterm NO_COLOR= SHELL=/bin/sh script -qec %s /dev/null </dev/null", rig.Quote(command))
}

func TestListAndInspectShowEveryAddressAndState(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		address, _ := countingNomad(h, `web\u001b[2J\u009b\n`)
		bridges(h, 2)
		keys := fmt.Sprintf(`"stateDir": "/var/lib/cni/own", "networks": ["n1", {"name": "n2", "interface": "data0"}], "nomad": {"address": %q, "meta": ["team"]}`, address)
		conflist(h, `{"type": "cnimux", `+keys+`}`)
		h.Equal("an empty list", h.Sh("cnimuxctl list --json"), "[]")
		allocations := map[string]*rig.Allocation{}
		for _, id := range []string{"a-whole", "b-cut", "b-gone", "c-torn", "d-unplugged"} {
			allocations[id] = h.Allocation(id, rig.Config("%s", keys))
			allocations[id].Add()
		}
		h.Sh("cd /var/lib/cni/own; sed -i '$d' *b-cut*; truncate -s 9 *c-torn*; ip netns del b-gone; ip -n d-unplugged link del data0")

		var states []string
		for _, alloc := range ctlJSON[[]listed](h, "list") {
			states = append(states, alloc.State)
		}
		h.Equal("states", states, "[whole half-made stale unreadable half-made]")
		one := ctlJSON[listed](h, "inspect a")
		h.Equal("the job", one.Job.ID, "web\x1b[2J\u009b\n")
		h.Equal("the address that Nomad does not see", one.Attachments[1].Addresses, "[10.2.0.2/24]")
		h.Contains(allocations["a-whole"].Sh("ip link show data0"), "link/ether "+one.Attachments[1].MAC+" ")

		text := h.Sh("cnimuxctl list; cnimuxctl inspect a-whole; cnimuxctl inspect a --json; cnimuxctl inspect d; cnimuxctl inspect c")
		h.Contains(text, `a-whole      whole       prod/web\x1b[2J\u009b\n.app  n2       data0      10.2.0.2/24`,
			"n1 (primary)", "team=a;b=c%", "data0: the interface is missing", "is damaged")
		h.Lacks(text, "\x1b", "\u009b")
		h.Contains(ctlFails(h, "inspect b"), "matches 2 records")
		h.Contains(ctlJSON[struct{ Error string }](h, "inspect z").Error, `no allocation's id starts with "z"`)
		h.Equal("another state folder", h.Sh("cnimuxctl --state-dir /run/none list --json"), "[]")
		h.Contains(onTerminal(h, "cnimuxctl list"), "\x1b[32mwhole\x1b[0m")
		h.Lacks(onTerminal(h, "NO_COLOR=1 cnimuxctl list"), "\x1b")
	})
}

func TestCtlGCUndoesOnlyWhatIsAbandoned(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		h.Network("n2", bridge(2, masq, pool(2)), firewall, fault(h, "DEL", refusal(100, "stuck")))
		config := rig.Config(`"networks": ["n1", "n2"]`)
		idle, unmounted := h.Allocation("idle", config), h.Allocation("unmounted", config)
		idle.Add()
		unmounted.Add()
		unmounted.Serve(80)
		unmounted.Remove() // its task keeps it alive
		before := h.Snapshot()
		gone, failed := h.Allocation("gone", config), h.Allocation("failed", config)
		gone.Add()
		gone.Remove()
		failed.Add()
		failed.Fails("DEL", "stuck")
		h.Write(rig.StateDir+"/multi:killed:eth0.draft", "{")

		files := h.Sh("ls %s /var/lib/cni/networks/*", rig.StateDir)
		h.Equal("a dry run", h.Sh("cnimuxctl gc --dry-run"),
			"would-undo  failed  multi  its DEL or rollback has not finished\nwould-undo  gone    multi  its namespace is gone")
		h.Equal("files after it", h.Sh("ls %s /var/lib/cni/networks/*", rig.StateDir), files)
		h.Contains(ctlFails(h, "gc"), "failed  gone", "stuck")
		mend(h)
		h.Contains(onTerminal(h, "cnimuxctl gc"), "[1/4] failed", "undone")
		before.Restored()
		h.Equal("a second run", h.Sh("cnimuxctl gc; cnimuxctl gc --json"), "nothing to undo\n[]")
		idle.OK("CHECK")
		h.Equal("the unmounted task's client", h.Sh("probe dial 10.1.0.3:80"), "10.1.0.1")
	})
}

func TestCtlFindsTheRecordsOfAConflistThatNoLongerParses(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		const keys = `"stateDir": "/var/lib/cni/own", "networks": ["n1"]`
		a := h.Allocation("alloc", rig.Config(keys))
		before := h.Snapshot()
		a.Add()
		a.Remove()
		conflist(h, `{"type": "cnimux" `+keys+`}`)
		h.Contains(h.Sh("cnimuxctl list"), "alloc", "stale")
		h.Contains(h.Sh("cnimuxctl gc"), "undone")
		before.Restored()
	})
}

func TestCtlGCIsSafeWhileAllocationsComeAndGo(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 2)
		before := h.Snapshot()
		var group sync.WaitGroup
		group.Go(func() {
			out, err := h.Try("for i in $(seq 2000); do [ ! -e %s/done ] || break; cnimuxctl gc; sleep 0.01; done | sort -u", rig.Scratch)
			h.Equal("what gc did", fmt.Sprint(out, err), "nothing to undo<nil>")
		})
		for i := range 10 {
			a := h.Allocation(fmt.Sprint("alloc", i), rig.Config(`"networks": ["n1", "n2"]`))
			a.Add()
			a.OK("CHECK")
			a.Stop()
		}
		h.Write(rig.Scratch+"/done", "")
		group.Wait()
		before.Restored()
	})
}

func TestHelpVersionAndCompletion(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		conflist(h, `{"type": "cnimux", "networks": ["nomad-bridge"]}`)
		for _, command := range strings.Fields("validate plan list inspect gc doctor version completion") {
			h.Contains(h.Sh("cnimuxctl %s --help", command), "Examples:", "--json", "--state-dir")
		}
		h.Contains(h.Sh("%s/cnimux", rig.BinDir), " v"+ctlJSON[struct{ Version string }](h, "version").Version+"\n")
		h.Equal("completion in JSON", ctlJSON[struct{ Script string }](h, "completion bash").Script, h.Sh("cnimuxctl completion bash")+"\n")
		for line, want := range map[string]string{"cnimuxctl ins": "inspect", "cnimuxctl gc --d": "--dry-run", "cnimuxctl plan mu": "multi"} {
			script := fmt.Sprintf(`source <(cnimuxctl completion bash); COMP_WORDS=(%s); COMP_CWORD=%d; _cnimuxctl; echo "${COMPREPLY[@]}"`, line, strings.Count(line, " "))
			h.Equal(line, h.Sh("bash -c %s", rig.Quote(script)), want)
		}
		for command, want := range map[string]string{"lsit": `did you mean "list"?`, "list --all": "not defined: -all", "inspect": "usage:", "completion csh": "choose bash"} {
			out := ctlFails(h, "%s", command)
			h.Contains(out, want)
			h.Lacks(out, "\n")
		}
	})
}

func TestInspectShowsAnEntrysRoutingKeys(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 2)
		h.Allocation("alloc", rig.Config(`"networks": ["n1", {"name": "n2", "strictRoutes": true, "routes": ["10.99.0.0/16"]}]`)).Add()
		h.Contains(h.Sh("cnimuxctl inspect alloc"), "strict routes, routes [10.99.0.0/16]")
		h.Contains(h.Sh("cnimuxctl inspect alloc --json | tr -d ' \n'"), `"routes":["10.99.0.0/16"],"strictRoutes":true`)
	})
}
