//go:build soak

package e2e

import (
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestSoakTwoHundredKillPoints(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) { sweepKills(h, config, 200) })
}
