package nomad

import (
	"encoding/json"
	"fmt"
	"testing"
)

func TestAReplyBecomesAWorkload(t *testing.T) {
	const groups = `"Meta": {"a": "job", "b": "job"}, "TaskGroups": [{"Name": "other", "Meta": {"a": "other"}},
		{"Name": "g[1]", "Meta": {"b": "group", "cnimux.networks": "v${NOMAD_ALLOC_INDEX}"},
		"Networks": [{"Mode": "cni/multi"}, {"Mode": "bridge", "CNI": {"Args": {"IP": "10.0.0.${NOMAD_ALLOC_INDEX}"}}}, {"Mode": "host", "CNI": null}]}]`
	const rest = "g[1] id map[a:job b:group cnimux.networks:v12] [{multi map[]} {nomad-bridge map[IP:10.0.0.12]} { map[]}]} <nil>"
	for ids, want := range map[string]string{
		`"ID": "id", "JobID": "web/dispatch-1", "Job": {"ParentID": "web"`: "&{  web/dispatch-1 web " + rest,
		`"ID": "id", "JobID": "evil", "Job": {"ParentID": "web"`:           "&{  evil  " + rest,
		`"ID": "another", "Job": {"ParentID": ""`:                          "<nil> the reply from Nomad does not describe allocation id and its group; check nomad.address",
	} {
		var reply allocation
		if err := json.Unmarshal([]byte(`{"Name": "web.g[1][12]", "TaskGroup": "g[1]", `+ids+", "+groups+"}}"), &reply); err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(reply.workload("id")); got != want {
			t.Errorf("\n got %s\nwant %s", got, want)
		}
	}
}
