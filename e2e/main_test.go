// Package e2e tests the built plugin on real namespaces and the reference plugins.
package e2e

import (
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestMain(m *testing.M) { rig.Main(m, "old-plugins", "debian-plugins") }
