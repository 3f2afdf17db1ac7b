//go:build soak

package e2e

import (
	"cmp"
	"os"
	"strconv"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// KILLS gives a number other than 1,000, which the two modes share.
func TestSoakKills(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		kills, err := strconv.Atoi(cmp.Or(os.Getenv("KILLS"), "1000"))
		h.Must(err)
		sweepKills(h, config, kills/2)
	})
}
