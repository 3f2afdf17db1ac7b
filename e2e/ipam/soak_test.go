//go:build ipam && soak

package ipam

import (
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestSoakTenThousandOperationsUnderFaults(t *testing.T) {
	rig.Run(t, func(h *rig.Host) { runFaults(h, cluster.Current, 10_000, 6) })
}
