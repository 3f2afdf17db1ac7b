package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

// eventsOf returns "command id outcome" for each event that the flags select.
func eventsOf(h *rig.Host, flags string) string {
	h.Helper()
	var all []string
	for _, e := range ctlJSON[[]struct{ Command, ID, Outcome string }](h, "events "+flags) {
		all = append(all, fmt.Sprint(e.Command, " ", e.ID, " ", e.Outcome))
	}
	return strings.Join(all, ", ")
}

func TestEventsSayWhoHadAnAddress(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Equal("at first", h.Sh("cnimuxctl events; cnimuxctl events --json"), "the journal is empty\n[]")
		bridges(h, 1)
		config := rig.Config(`"networks": [{"name": "n1", "ips": ["10.1.0.9/24"]}]`)
		first, second, refused := h.Allocation("first", config), h.Allocation("second", config), h.Allocation("refused", config)
		second.Args = "NOMAD_NAMESPACE=prod;NOMAD_JOB_ID=db\x1b[2J;NOMAD_GROUP_NAME=main"
		refused.Args = "NOMAD_NAMESPACE=dev;NOMAD_JOB_ID=nosy;NOMAD_GROUP_NAME=g;CNIMUX_NETWORKS=secret"
		first.OK("ADD")
		first.Stop()
		second.OK("ADD")
		second.OK("CHECK")
		since := " --since " + time.Now().Format(time.RFC3339Nano)
		refused.Fails("ADD", "secret")

		h.Equal("all", eventsOf(h, ""), "ADD first ok, DEL first ok, ADD second ok, ADD refused failed")
		h.Equal("since", eventsOf(h, since), "ADD refused failed")
		h.Equal("of one", eventsOf(h, "--alloc fir --since 1h"), "ADD first ok, DEL first ok")
		h.Equal("holder", eventsOf(h, "--address 10.1.0.9"+since), "ADD second ok")
		h.Contains(h.Sh("cnimuxctl events"), `prod/db\x1b[2J.main`, "n1@eth0=10.1.0.9/24", "dev/nosy.g", "secret")
		h.Contains(h.Sh("cnimuxctl events --address 10.1.0.90"), "no event matches; the journal begins at")
		h.Contains(ctlFails(h, "events --address db"), "no IP address")
		h.Contains(ctlFails(h, "events --since yesterday"), "such as 90m")

		h.Sh("rm -r %s/journal", rig.StateDir)
		h.Contains(h.Sh("cnimuxctl events --address 10.1.0.9/24 %s", since), "second", "(from its record)")
		second.Remove()
		h.Eventually("gc", time.Minute, func() error {
			_, err := h.Try("cnimuxctl gc | grep undone")
			return err
		})
		h.Equal("after gc", eventsOf(h, "--address 10.1.0.9"), "gc second ok")
	})
}

func TestAJournalThatCannotBeWrittenFailsNothing(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"], "logLevel": "info"`))
		for _, spoil := range []string{
			"touch journal",
			"rm journal; mkdir journal; mount -t tmpfs -o ro tmpfs journal",
			"mount -t tmpfs -o size=4k tmpfs journal; cat /dev/zero >journal/filler 2>/dev/null || true",
		} {
			h.Sh("mkdir -p %[1]s; cd %[1]s; %s", rig.StateDir, spoil)
			added := a.OK("ADD").Log
			line := "alloc n1@eth0=" + a.Addresses("eth0")[0] + "/24 ok in "
			h.Contains(added, `level=INFO msg="ADD `+line, "the journal misses an event")
			h.Contains(a.OK("DEL").Log, `level=INFO msg="DEL `+line)
		}
		h.Sh("rm %s/journal/filler", rig.StateDir)
		a.Config = rig.Config(`"networks": ["n1"]`)
		h.Equal("the log at the default level", a.OK("ADD").Log, "")
		h.Equal("events, once there is room", eventsOf(h, ""), "ADD alloc ok")
	})
}
