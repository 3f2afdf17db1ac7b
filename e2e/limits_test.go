package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// The hung plugins outlast the test's own limit, so a call that waited for one would fail it.
func TestHungOptionalNetworksHarmNoOther(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Network("n1", bridge(1, pool(1)))
		h.Network("n2", bridge(2, pool(2)))
		h.Network("hangs", fault(h, "ADD", "exec sleep 9999", "DEL", "exec sleep 9999"))
		before := h.Snapshot()
		for _, hung := range []int{2, 62} {
			h.Write(broken, "")
			a := h.Allocation("alloc", config(`"timeout": "4s", "networks": ["n1", %s "n2"]`, strings.Repeat(`{"name": "hangs", "optional": true}, `, hung)))
			for range 2 {
				h.Equal("addresses", len(a.Add().IPs), 2)
			}
			a.OK("CHECK")
			h.Contains(a.OK("DEL").Log, "leaving a skipped optional network to cnimuxctl gc")
			empty(h, a.Namespace)
			h.Equal("what is left", before.Diff(), []string{"+ " + recordOf(a)})
			a.Remove()
			mend(h)
			h.Contains(h.Sh("cnimuxctl gc"), "undone")
			before.Restored()
		}
	})
}

func TestManyHungDelsLeaveTimeForTheHealthyNetworks(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", bridge(1, pool(1)), fault(h, "DEL", "exec sleep 9999"))
		h.Network("hangs", fault(h, "DEL", "exec sleep 9999"))
		a := h.Allocation("alloc", rig.Config(`"timeout": "6s", "networks": ["n1"%s]`, strings.Repeat(`, "hangs"`, 20)))
		before := h.Snapshot()
		a.Add()
		del := a.Command("DEL")
		// At six seconds each, the primary's turn would come after two minutes.
		del.Path, del.Args = "/usr/bin/timeout", []string{"timeout", "--signal=KILL", "60", del.Path}
		h.Equal("DEL's exit", del.Run(), "exit status 1")
		h.Equal("what is left", before.Diff(), []string{"+ " + recordOf(a)})
	})
}

func TestAnOptionalNetworkWhoseNameIsTakenIsSkipped(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 2)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1", {"name": "n2", "optional": true}]`))
		a.Sh("ip link add eth1 type bridge")
		h.Contains(a.OK("ADD").Log, "already has an interface of that name")
		a.OK("DEL")
		h.Equal("links", a.Links(), "[eth1]")
	})
}

// withinMemory makes a call, which may fail, and checks that it stayed under 100 MB.
func withinMemory(h *rig.Host, a *rig.Allocation, verb string) (stdout string) {
	h.Helper()
	call := a.Command(verb)
	out, _ := call.Output()
	peak := call.ProcessState.SysUsage().(*syscall.Rusage).Maxrss >> 10
	if h.Logf("%s peaked at %d MiB", verb, peak); peak > 95 {
		h.Errorf("%s used %d MiB", verb, peak)
	}
	return string(out)
}

func TestMemoryAndTheRecordStaySmallWithMuchMeta(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		nomad := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = fmt.Fprintf(w, `{"ID": "alloc", "TaskGroup": "app", "Job": {"TaskGroups": [{"Name": "app", "Meta": {"big": %q}}]}}`,
				strings.Repeat("<meta> ", 110000/7))
		}))
		defer nomad.Close()
		h.Network("n1", `{"type": "fault"}`, `{"type": "fault"}`, `{"type": "fault"}`)
		a := h.Allocation("alloc", config(`"networks": ["n1"], "selectable": ["n1"], "nomad": {"address": %q, "meta": ["*"]}`, nomad.URL))
		a.Args = "CNIMUX_NETWORKS=" + strings.Repeat("n1,", 63)
		h.Lacks(withinMemory(h, a, "ADD"), "msg")
		record, err := os.Stat(recordOf(a))
		h.Must(err)
		h.Equal(fmt.Sprint("a record of ", record.Size(), " bytes is under 1 MB"), record.Size() < 1e6, true)
		h.Equal("DEL's error", withinMemory(h, a, "DEL"), "")
	})
}

func TestMemoryStaysSmallWithAHugeResult(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		list := func(key, item string, n int) string {
			items := make([]string, n)
			for i := range items {
				items[i] = strings.ReplaceAll(item, "N", fmt.Sprint(i))
			}
			return `{"` + key + `": [` + strings.Join(items, ",") + `]}`
		}
		h.Network("n1", bridge(1, masq, pool(1)), fault(h, "ADD", "cat "+rig.Scratch+"/result"), `{"type": "fault"}`)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		before := h.Snapshot()
		for reply, want := range map[string]string{
			list("interfaces", "{}", 1300000):                            "over the limit of 20000",
			`{"dns": ` + list("search", `"N"`, 400000) + "}":             "over the limit of 20000",
			`{"dns": {"domain": "` + strings.Repeat("x", 3<<20) + `"}}`:  "over the limit of 2 MiB",
			`{"dns": ` + list("search", `"N"`, 150000) + "}":             `"149999"`,
			list("interfaces", `{"name": "xN", "sandbox": "/x"}`, 19000): "x18999",
		} {
			h.Write(rig.Scratch+"/result", reply)
			h.Equal(want, strings.Contains(withinMemory(h, a, "ADD"), want), true)
			h.Equal("DEL's error", withinMemory(h, a, "DEL"), "")
			before.Restored()
		}
	})
}

func TestDelTakesAResultOnTopOfTheLargestConfig(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		keys := fmt.Sprintf(`"stateDir": "/var/lib/cni/own", "networks": [{"name": "n1", "plugins": [%s]}]`,
			bridge(1, pool(1), `"padding": "`+strings.Repeat("x", 4<<20-1000)+`"`))
		a := h.Allocation("alloc", rig.Config("%s", keys))
		before := h.Snapshot()
		a.Add()
		a.Config = rig.Config(`%s, "prevResult": {"dns": {"domain": %q}}`, keys, strings.Repeat("x", 2<<20))
		a.OK("CHECK")
		a.Stop()
		before.Restored()
	})
}
