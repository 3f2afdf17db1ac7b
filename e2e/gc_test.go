package e2e

import (
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// current is rig.Config in CNI 1.1.0, which brought STATUS and GC.
func current(keys string, args ...any) string {
	return strings.Replace(rig.Config(keys, args...), "1.0.0", "1.1.0", 1)
}

func TestStatusAsksTheChildrenUnlessADelIsOwed(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		a := h.Allocation("alloc", current(`"networks": ["n1", {"name": "n2", "plugins": [%s]}]`, fault(h, "STATUS", refusal(51, "degraded"))))
		h.Equal("code", a.Fails("STATUS", `network "n2": plugin fault: degraded`).Err.Code, 51)
		a.Add()
		a.OK("STATUS")
		a.OK("DEL")
		mend(h)
		a.OK("STATUS")
		h.Sh("rm %s/n1.conflist", rig.ChildDir)
		h.Equal("code", a.Fails("STATUS", `network "n1"`).Err.Code, 50)
	})
}

func TestGCUndoesOnlyThisConflistsUnlistedRecords(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Write(rig.ChildDir+"/file.conflist", `{"cniVersion": "1.1.0", "name": "file", "plugins": [`+bridge(1, masq, pool(1))+`, `+spy+`]}`)
		h.Network("public", spy)
		keys := `"networks": ["file", {"name": "inline", "plugins": [` + bridge(2, pool(2)) + `, ` + spy + `]}, {"name": "public", "plugins": [` + spy + `]}]`
		live := h.Allocation("live", current("%s", keys))
		foreign := h.Allocation("foreign", strings.Replace(live.Config, `"multi"`, `"other"`, 1))
		live.Add()
		foreign.Add()
		before := h.Snapshot()
		dead, torn := h.Allocation("dead", live.Config), h.Allocation("torn", live.Config)
		dead.Add()
		torn.Add()
		torn.Remove()
		h.Sh("truncate -s 10 %s", recordOf(torn))

		gc := &rig.Allocation{Namespace: live.Namespace, Config: live.Config, Env: []string{"CNI_NETNS=", "CNI_IFNAME="}}
		gc.Fails("GC", "container torn")
		h.Equal("links after a GC with no list", dead.Links(), "[eth0 eth1]")

		gc.Config = current(`%s, "cni.dev/valid-attachments": [{"containerID": "live", "ifname": "eth0"}]`, keys)
		gc.OK("GC")
		before.Restored()
		live.OK("CHECK")
		foreign.OK("CHECK")
		h.Equal("children that got GC", order(h, "GC"), "[inline]")
		h.Contains(string(h.Seen("GC")[0].Config),
			`"cni.dev/valid-attachments":[{"containerID":"live","ifname":"eth1"},{"containerID":"foreign","ifname":"eth1"}]`)

		h.Sh("rm %s", recordOf(live))
		h.Contains(gc.OK("GC").Log, "container live has no record")
		h.Equal("children that got GC", order(h, "GC"), "[inline]")
	})
}

func TestGCFinishesAFailedDel(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", bridge(1, masq, pool(1)), fault(h, "DEL", refusal(100, "stuck")))
		a := h.Allocation("alloc", current(`"networks": ["n1"], "cni.dev/valid-attachments": null`))
		before := h.Snapshot()
		a.Add()
		a.Fails("DEL", "stuck")
		a.Fails("GC", "container alloc", "stuck")
		mend(h)
		a.OK("GC")
		before.Restored()
	})
}
