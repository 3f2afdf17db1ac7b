package e2e

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestPolicyValidateNeedsNoNomadAndReportsEveryFile(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		db := h.Example("cilium/policies/db.yaml")
		h.Write(rig.Scratch+"/loose.yaml", strings.Replace(db, "      nomad:namespace: default\n", "", 1))
		h.Write(rig.Scratch+"/api.yaml", strings.Replace(db, "fromEndpoints", "fromEndpoint", 1))
		h.Contains(h.Sh("cnimuxctl policy validate - <%s/loose.yaml", rig.Scratch), "1 file: 0 errors, 1 warning")

		out, err := h.Try("cd %s; cnimuxctl policy validate api.yaml absent.yaml loose.yaml", rig.Scratch)
		h.Equal("it failed", err != nil, true)
		h.Contains(out,
			`error: api.yaml:12:7: spec.ingress[0]: unknown key "fromEndpoint"; did you mean "fromEndpoints"?`,
			"error: open absent.yaml: no such file",
			"warning: loose.yaml:8:5: spec.endpointSelector: it does not pin nomad:namespace",
			"3 files: 2 errors, 1 warning")
	})
}

// A plugin starts for every allocation, and reads no policy.
func TestNoPluginLinksAYAMLLibrary(t *testing.T) {
	list := exec.Command("go", "list", "-deps", "./plugins/...")
	list.Dir = rig.Root()
	out, err := list.CombinedOutput()
	if err != nil || strings.Contains(string(out), "yaml") {
		t.Errorf("%v, in:\n%s", err, out)
	}
}
