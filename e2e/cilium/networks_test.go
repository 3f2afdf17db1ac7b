//go:build cilium

package cilium

import (
	"os"

	"github.com/cnimux/cnimux/e2e/rig"
)

func (s *site) twoCiliumNetworks() {
	s.h.Network("second", `{"type": "cilium-cni"}`)
	failed := s.submit(job{name: "greedy", network: "choice", inNetwork: `cni { args = { CNIMUX_NETWORKS = "second" } }`}).Failed()
	s.h.Contains(failed.Events(), `networks "cilium" and "second" both use Cilium`)
	// Up front: the agent never heard of it.
	s.h.Lacks(s.near.newLog(), failed.ID[:8], unlabelled)
}

// ciliumConf has the form of 05-cilium.conf, which older Cilium releases install.
const ciliumConf = `{
  "cniVersion": "0.3.1",
  "name": "cilium",
  "type": "cilium-cni",
  "enable-debug": false,
  "log-file": "/var/run/cilium/cilium-cni.log"
}`

func (s *site) singlePluginConf() {
	h := s.h
	h.Must(os.Remove(rig.ChildDir + "/cilium.conflist"))
	conf := h.Write(rig.ChildDir+"/05-cilium.conf", ciliumConf)
	h.Cleanup(func() {
		h.Must(os.Remove(conf))
		h.CopyExamples(rig.ChildDir, "cilium/cnimux.d/cilium.conflist")
	})
	s.call(s.run(job{name: "db"}).Address(), caller{job{name: "web"}, true}, caller{job{name: "other"}, false})
}

func (s *site) anotherCluster() {
	const keys = `"networks": ["nomad-bridge", "cilium"], "cilium": {"cluster": "prod"}`
	const fix = `set cilium.cluster to "default"`
	a := s.direct("astray", keys)
	s.assertRefused(a, fix)
	a.Stop()

	s.h.Contains(s.h.Sh("cnimuxctl validate %s/policy.conflist", rig.ConfDir), "0 errors, 0 warnings")
	path := s.h.Write(rig.ConfDir+"/astray.conflist", `{"cniVersion": "1.0.0", "name": "astray", "plugins": [{"type": "cnimux", `+keys+`}]}`)
	s.h.Contains(s.h.Sh("cnimuxctl doctor | tr -s ' '; rm %s", path),
		"FAIL Cilium for astray", fix, "ok Cilium for policy cluster default", "ok plugin cilium-cni version unknown")
}
