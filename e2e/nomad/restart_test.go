//go:build nomad

package nomad

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestRestartingTheClientWithNoServerHarmsNoTask(t *testing.T) {
	onBothVersions(t, func(h *rig.Host, version string) {
		// The spy after cnimux sees a CHECK only if cnimux passed it.
		h.Write(rig.ConfDir+"/watched.conflist", `{"cniVersion": "1.0.0", "name": "watched", "plugins": [
			{"type": "cnimux", "networks": ["nomad-bridge"], "selectable": [{"name": "storage"}], "nomad": {}}, `+spy+`]}`)
		s := startSite(h, cluster.Options{Version: version})
		s.storage.Serve(9000)
		s.client.Outside.Serve(9000)
		before := h.SnapshotNetwork()
		alloc := s.Run(cluster.Spec("holder", network("cni/watched"), meta("cnimux.networks", "storage"),
			cluster.Task("bridge", "exec probe hold "+cluster.OutsideAddress+":9000"),
			cluster.Task("storage", "exec probe hold "+storagePeer+":9000")))
		keepsTalking(h, alloc)

		s.StopServer()
		s.client.Restart()
		if version != cluster.Old { // which sends no CHECK
			h.Eventually("CHECK to pass", cluster.Patience, func() error {
				if h.Seen("CHECK") == nil {
					return errors.New("the plugin after cnimux saw none")
				}
				return nil
			})
		}
		keepsTalking(h, alloc)

		s.StartServer()
		keepsTalking(h, alloc)
		s.hasLinks(alloc, "eth0="+onBridge, "eth1="+onStorage)
		alloc.Job.Stop()
		var commands []string
		for _, call := range h.Seen("") {
			commands = append(commands, call.Command)
		}
		h.Equal("what Nomad sent", commands, map[string]string{cluster.Current: "[ADD CHECK DEL]", cluster.Old: "[ADD DEL]"}[version])
		before.Restored()
	})
}

// keepsTalking checks that each task gets more echoes, on its first connection.
func keepsTalking(h *rig.Host, alloc *cluster.Alloc) {
	h.Helper()
	for _, task := range []string{"bridge", "storage"} {
		logs := alloc.AwaitLog(task, fmt.Sprintf("echo %d\n", strings.Count(alloc.Logs(task), "echo")+3))
		h.Equal("connections of task "+task, strings.Count(logs, "echo 1\n"), 1)
	}
}
