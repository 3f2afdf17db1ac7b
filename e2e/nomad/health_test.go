//go:build nomad

package nomad

import (
	"fmt"
	"testing"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

const checkedAtItsAddress = `update {
min_healthy_time = "1s"
}
service {
name         = "checked"
port         = "8080"
address_mode = "alloc"
check {
type         = "tcp"
address_mode = "alloc"
interval     = "1s"
timeout      = "1s"
}
}`

func TestAMacvlanPrimaryPassesItsCheckWithHostAccess(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		outer(h, "reachable", `"networks": [{"name": "lan", "hostAccess": true}, "nomad-bridge"]`)
		cluster.StartConsul(h)
		s := startSite(h, cluster.Options{})
		h.Sh("ip address add %s250/24 dev lan0; iptables -P FORWARD DROP; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter", onLAN)
		before := h.SnapshotNetwork()

		alloc := s.serve("checked", network("cni/reachable"), cluster.AnyConsul, checkedAtItsAddress)
		s.isFoundAt("consul", "checked", alloc, "eth0")
		h.Eventually("the deployment to succeed", cluster.Patience, func() error {
			deployment, _, err := s.API.Jobs().LatestDeployment("checked", nil)
			if err == nil && (deployment == nil || deployment.Status != api.DeploymentStatusSuccessful) {
				err = fmt.Errorf("it is %+v", deployment)
			}
			return err
		})
		alloc.Job.Stop()
		before.Restored()
	})
}
