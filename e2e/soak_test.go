//go:build soak

package e2e

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// KILLS gives a number other than 1,000. Each seed lands a hundred, half in each mode.
func TestSoakKills(t *testing.T) {
	kills, err := strconv.ParseUint(cmp.Or(os.Getenv("KILLS"), "1000"), 10, 0)
	if err != nil || kills < 100 {
		t.Fatal("KILLS must be a number from 100 up")
	}
	for seed := range kills / 100 {
		t.Run(fmt.Sprint("seed ", seed+1), func(t *testing.T) {
			inBothModes(t, func(h *rig.Host, config configure) { sweepKills(h, config, 50, seed+1) })
		})
	}
}
