package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// countingNomad stands in for an agent where the test must count requests,
// which a real one does not show. The nomad suite uses the real one.
func countingNomad(h *rig.Host, jobID string) (address string, reads *atomic.Int32) {
	reads = &atomic.Int32{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reads.Add(1)
		_, _ = fmt.Fprintf(w, `{"ID": %q, "Name": "web.app[3]", "Namespace": "prod", "JobID": "%s", "TaskGroup": "app", "Job": {
			"Region": "eu", "Name": "Web", "Meta": {"team": "job", "password": "BODY-SECRET"},
			"TaskGroups": [{"Name": "app", "Meta": {"team": "a;b=c%%"}, "Tasks": [{"Env": {"KEY": "BODY-SECRET"}}]}]}}`, path.Base(r.URL.Path), jobID)
	}))
	h.Cleanup(server.Close)
	return server.URL, reads
}

func TestNomadIsReadOnceAndOnlyWhenNeeded(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		address, reads := countingNomad(h, "web")
		h.Network("n1", spy)
		h.Network("limited", spy)
		const rules = `"networks": ["n1"], "selectable": ["n1", {"name": "limited", "namespaces": ["prod"]}]`
		for _, test := range []struct {
			keys, selection string
			want            int
		}{{rules, "n1", 0}, {rules, "limited,limited", 1}, {rules + `, "nomad": {}`, "", 1}} {
			a := h.Allocation("alloc", rig.Config("%s", test.keys))
			a.Args, a.Env = "CNIMUX_NETWORKS="+test.selection, []string{"NOMAD_ADDR=" + address}
			a.Add()
			a.OK("CHECK")
			a.Stop()
			h.Equal("reads for "+test.selection, reads.Swap(0), test.want)
		}
	})
}

func TestChildrenGetTheIdentityAndNoSecret(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		address, _ := countingNomad(h, "web")
		h.Network("n1", spy)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"], "logLevel": "debug", "nomad": {"address": %q, "meta": ["te*"]}`, address))
		a.Args, a.Env = "NOMAD_NAMESPACE=forged;K8S_POD_NAME=forged;OWN=1", []string{"NOMAD_TOKEN=TOKEN-SECRET"}
		log := a.OK("ADD").Log
		call := h.Seen("ADD")[0]
		h.Equal("arguments", call.Args,
			"IgnoreUnknown=true;OWN=1;NOMAD_REGION=eu;NOMAD_NAMESPACE=prod;NOMAD_JOB_ID=web;NOMAD_GROUP_NAME=app;NOMAD_ALLOC_ID=alloc;"+
				"NOMAD_JOB_NAME=Web;NOMAD_ALLOC_NAME=web.app[3];NOMAD_ALLOC_INDEX=3;NOMAD_META_team=a%3Bb%3Dc%25")
		h.Contains(string(call.Config), `{"key":"NOMAD_JOB_ID","value":"web"}`, `{"key":"NOMAD_META_team","value":"a;b=c%"}`)
		h.Lacks(strings.Join([]string{log, h.Read(rig.FaultLog), h.Read(recordOf(a))}, "\n"), "-SECRET", "forged")
	})
}

func TestAFailedLookUpMakesNothing(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", spy)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"], "timeout": "2s", "nomad": {"address": "http://user:SECRET@127.0.0.1:1"}`))
		before := h.Snapshot()
		reply := a.Fails("ADD", "from Nomad at http://127.0.0.1:1", "connection refused")
		h.Equal("code", reply.Err.Code, 11)
		h.Lacks(reply.Stdout, "SECRET")
		h.Equal("calls of children", order(h, ""), "[]")
		before.Restored()
	})
}
