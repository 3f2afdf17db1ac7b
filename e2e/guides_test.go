package e2e

import (
	"regexp"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// guideStep is a script from a page, with the output that the page shows for it.
type guideStep struct{ script, output string }

// guideSteps returns each "sh" block of a page, and each command of its "console" blocks.
func guideSteps(page string) (steps []guideStep) {
	for _, block := range regexp.MustCompile("(?ms)^```(sh|console)\n(.*?)^```$").FindAllStringSubmatch(page, -1) {
		if block[1] == "sh" {
			steps = append(steps, guideStep{script: block[2]})
			continue
		}
		for _, exchange := range strings.Split("\n"+block[2], "\n$ ")[1:] {
			command, output, _ := strings.Cut(exchange, "\n")
			steps = append(steps, guideStep{command, strings.TrimSpace(output)})
		}
	}
	return steps
}

// shows reports whether output is what a page shows, where "…" stands for any
// text, and a run of spaces for any other.
func shows(shown, output string) bool {
	pattern := strings.ReplaceAll(regexp.QuoteMeta(shown), "…", ".*")
	pattern = regexp.MustCompile(` +`).ReplaceAllString(pattern, " +")
	return regexp.MustCompile(`(?s)^` + pattern + `$`).MatchString(output)
}

func TestTheFirstNetworkGuideDoesWhatItShows(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		// There is no Nomad here, so cnitool makes the calls that its client would.
		const id = "c4a2554f"
		const cnitool = "CNI_PATH=" + rig.BinDir + " NETCONFPATH=" + rig.ConfDir +
			" CNI_ARGS='IgnoreUnknown=true;NOMAD_NAMESPACE=default;NOMAD_JOB_ID=first;NOMAD_GROUP_NAME=app' cnitool %s first %s"
		task := h.Namespace(id)
		cnitoolsID := regexp.MustCompile(`cnitool-\w*`)
		var ran []string
		for _, step := range guideSteps(h.Read(rig.Root() + "/docs/first-network.md")) {
			script := strings.ReplaceAll(step.script, "sudo ", "")
			if inTask, isExec := strings.CutPrefix(script, "nomad alloc exec -job first "); isExec {
				script = "ip netns exec " + id + " " + inTask + " | sed 's/ *$//'"
			}
			switch {
			case strings.HasPrefix(script, "nomad job run "):
				h.Contains(h.Read(rig.Scratch+"/"+strings.Fields(script)[3]), `mode = "cni/first"`)
				h.Sh(cnitool, "add", task.Path)
			case strings.HasPrefix(script, "nomad job stop "):
				h.Sh(cnitool, "del", task.Path)
			case strings.HasPrefix(script, "nomad "), strings.HasPrefix(script, "systemctl "):
			default:
				output := cnitoolsID.ReplaceAllString(h.Sh("cd %s; %s", rig.Scratch, script), id)
				// A link's index depends on the devices that the kernel starts with.
				shown := regexp.MustCompile(`@if\d+`).ReplaceAllString(step.output, "@if…")
				if !shows(shown, output) {
					h.Errorf("%s\nprinted:\n%s\nthe guide shows:\n%s", step.script, output, step.output)
				}
				ran = append(ran, script)
			}
		}
		h.Contains(strings.Join(ran, "\n"), "cnimuxctl validate", "cnimuxctl doctor", "ip netns exec", "cnimuxctl list")
	})
}
