//go:build cilium

package cilium

import (
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// The test itself is in e2e/tools/cilium, the one module that may import Cilium.
func TestPutAcceptsOnlyWhatCiliumLoads(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		out := h.Sh("%s/differential -test.v", rig.Fixture(differentialFixture))
		h.Contains(out, "--- PASS: TestCiliumLoadsWhateverIsAccepted")
		h.Log(out)
	})
}
