package e2e

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/e2e/rig"
)

// Each record in testdata is of the allocation that addAsKept makes, in the format
// of its name; one was written by the release 4da24e7. None may ever be changed: an upgrade must be
// able to use what it finds.
var keptRecords = []string{"format-1.record", "format-1-4da24e7.record", "format-2.record"}

// addAsKept makes the allocation that a kept record describes, and puts that record in its own one's place.
func addAsKept(h *rig.Host, file string) *rig.Allocation {
	a := h.Allocation("alloc", rig.Config("%s", guarded(h)))
	a.Args = `CNIMUX_NETWORKS=[{"name": "n4", "interface": "data0", "routes": ["10.99.0.0/16"]}]`
	a.Add()
	path, fresh := rig.Root()+"/e2e/testdata/"+file, h.Read(recordOf(a))
	if os.Getenv("CNIMUX_WRITE_RECORD") == file {
		h.Write(path, fresh)
	}
	// Only what each ADD draws at random, or the kernel gives, is this host's.
	kept := h.Read(path)
	var pairs []string
	for _, key := range []string{"bootID", "cookie", "inode", "mark", "net", "mnt", "pid"} {
		if value := regexp.MustCompile(`"` + key + `":[^,}]+`); value.MatchString(kept) {
			pairs = append(pairs, value.FindString(kept), value.FindString(fresh))
		}
	}
	freshLinks := linksIn(h, fresh)
	for id, links := range linksIn(h, kept) {
		for i, link := range links {
			pairs = append(pairs, link.Name, freshLinks[id][i].Name, link.Mac, freshLinks[id][i].Mac)
		}
	}
	h.Write(recordOf(a), strings.NewReplacer(pairs...).Replace(kept))
	if strings.HasPrefix(file, "format-1") {
		a.Sh(`ip rule flush; ip -6 rule flush; ip -6 rule add pref 32766 lookup main
			ip rule add pref 32766 lookup main; ip rule add pref 32767 lookup default
			for n in 0 1 2 3; do ip rule add pref 100$n from 10.$((n + 1)).0.2 lookup 100$n; done`)
	}
	return a
}

// linksIn returns each attachment's interfaces, by its last result in a record.
func linksIn(h *rig.Host, record string) map[int][]*types100.Interface {
	links := map[int][]*types100.Interface{}
	for line := range strings.Lines(record) {
		var step struct {
			Attachment int
			Progress   struct{ Result *types100.Result }
		}
		h.Must(json.Unmarshal([]byte(line), &step))
		if step.Progress.Result != nil {
			links[step.Attachment] = step.Progress.Result.Interfaces
		}
	}
	return links
}

func TestRecordsOfEveryFormatStillWork(t *testing.T) {
	for _, file := range keptRecords {
		for ending, end := range map[string]func(*rig.Host, *rig.Allocation){
			"DEL": func(h *rig.Host, a *rig.Allocation) {
				a.OK("DEL")
				empty(h, a.Namespace)
			},
			"DEL with no namespace": func(_ *rig.Host, a *rig.Allocation) {
				a.Remove()
				a.OK("DEL")
			},
			"gc": func(h *rig.Host, a *rig.Allocation) {
				h.Contains(h.Sh(inContainer+"cnimuxctl gc'"), "kept")
				a.Remove()
				h.Contains(h.Sh("unshare -n cnimuxctl gc"), "kept")
				h.Contains(h.Sh("cnimuxctl gc"), "undone")
			},
		} {
			t.Run(file+" "+ending, func(t *testing.T) {
				rig.Run(t, func(h *rig.Host) {
					before := h.Snapshot()
					a := addAsKept(h, file)
					h.Sh("rm -r %s", rig.ConfDir)
					a.Config = rig.Config(`"networks": []`)
					h.Equal("CHECK's log", a.OK("CHECK").Log, "")
					shown := ctlJSON[[]listed](h, "list")[0]
					h.Equal("the state", shown.State+shown.Reason, "whole")
					h.Equal("the last attachment", shown.Attachments[3].Addresses, "[10.4.0.2/24]")
					h.Equal("gc", h.Sh("cnimuxctl gc"), "nothing to undo")
					end(h, a)
					before.Restored()
				})
			})
		}
	}
}
