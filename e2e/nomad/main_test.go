//go:build nomad

// Package nomad tests cnimux under real Nomad and Consul.
package nomad

import (
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestMain(m *testing.M) { rig.Main(m, cluster.Fixtures...) }
