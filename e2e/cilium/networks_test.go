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
