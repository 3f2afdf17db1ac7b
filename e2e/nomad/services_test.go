//go:build nomad

package nomad

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

// fleet is three nodes with Consul, on which the examples are installed.
type fleet struct {
	*cluster.Cluster
	h     *rig.Host
	nodes []*cluster.Node
}

func TestEveryAddressIsUsableAcrossThreeNodes(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		f := &fleet{h: h, Cluster: cluster.StartSwitched(h, cluster.Options{})}
		h.CopyExamples(rig.ConfDir, "multi.conflist")
		h.Write(rig.ConfDir+"/dhcp.conflist", strings.Replace(h.Example("dhcp/dhcp.conflist"), "lan0", cluster.LAN, 1))
		outer(h, "reachable", `"networks": ["nomad-bridge", {"name": "storage", "hostAccess": true}]`)
		f.nodes = f.AddNodes(3)
		for i, node := range f.nodes {
			own := strings.NewReplacer(`.0.2"`, fmt.Sprintf(`.0.%d0"`, i+1), `.0.63"`, fmt.Sprintf(`.0.%d9"`, i+1),
				`::2"`, fmt.Sprintf(`::%d0"`, i+1))
			node.Write(rig.ChildDir+"/storage.conflist", own.Replace(h.Example("cnimux.d/storage.conflist")))
		}
		cluster.StartConsulOn(h, f.nodes...)
		f.StartClients(cluster.ClientOptions{}, f.nodes...)

		h.Step("doctor compares allocDir with the agent's", f.doctorKnowsAllocDir)
		for _, node := range f.nodes {
			node.Client.UseDefaultAllocDir()
		}
		for _, provider := range []string{"consul", "nomad"} {
			h.Step("a client finds the databases through "+provider, func() { f.databasesAreFound(provider) })
		}
		h.Step("which checks work", f.checksWorkAsDocumented)
		h.Step("a DHCP reservation follows its instance", f.reservationFollows)
	})
}

func (f *fleet) doctorKnowsAllocDir() {
	h, node := f.h, f.nodes[0]
	doctor := func() string { return node.Sh("cnimuxctl doctor | tr -s ' '") }
	fix := fmt.Sprintf(`"allocDir": [%q]`, node.Client.AllocDir())
	h.Contains(doctor(), "warning allocDir of multi the Nomad agent keeps allocations in", fix)
	for keys, want := range map[string]string{`"allocDir": ["/srv/alloc"]`: "FAIL allocDir of own the Nomad agent", fix: "ok allocDir of own /"} {
		node.Write(rig.ConfDir+"/own.conflist",
			`{"cniVersion": "1.0.0", "name": "own", "plugins": [{"type": "cnimux", "networks": ["storage"], `+keys+`}]}`)
		h.Contains(doctor(), want)
	}
}

// becomes waits until a list, in any order, is as wanted.
func (f *fleet) becomes(what string, get func() []string, want ...string) {
	f.h.Helper()
	f.h.Eventually(what, cluster.Patience, func() error {
		if got := get(); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	})
}

func (f *fleet) databasesAreFound(provider string) {
	h := f.h
	job := f.Submit(h.Example("jobs/database.nomad.hcl"), "-var provider="+provider)
	defer job.Stop()
	databases := job.Running(3)
	client := f.Run(h.Example("jobs/database-client.nomad.hcl"), "-var provider="+provider)
	defer client.Job.Stop()

	var backs, fronts, calls []string
	nodes := map[string]bool{}
	for _, db := range databases {
		_, port, _ := strings.Cut(db.Port("db"), ":")
		back := db.Addresses("eth1")[0] + ":" + port
		h.Contains(db.AwaitLog("db", "listening")+db.Sh("ss -Hltn"), onStorage, back)
		backs, fronts, nodes[db.Node] = append(backs, back), append(fronts, db.Port("admin")), true
		calls = append(calls, back+" sees "+client.Addresses("eth1")[0])
	}
	h.Equal("nodes", len(nodes), 3)
	f.becomes("db", func() []string { return f.Catalogue(provider, "db") }, backs...)
	f.becomes("db-admin", func() []string { return f.Catalogue(provider, "db-admin") }, fronts...)
	f.becomes("the client's last calls", func() []string {
		lines := strings.Split(client.Logs("call"), "\n")
		lines = slices.DeleteFunc(lines, func(line string) bool { return !strings.Contains(line, " sees") })
		return slices.Compact(slices.Sorted(slices.Values(lines[max(0, len(lines)-6):])))
	}, calls...)
	f.becomes("the deployment", func() []string {
		deployment, _, err := f.API.Jobs().LatestDeployment("database", nil)
		h.Must(err)
		return []string{fmt.Sprint(deployment.ID == databases[0].Info().DeploymentID, " ", deployment.Status)}
	}, "true successful")
	for _, front := range fronts {
		h.Equal("client of "+front, h.Sh("probe dial %s", front), cluster.ServerAddress)
	}
}

// checked runs a job in a conflist, with a TCP check of its storage address by a provider.
func (f *fleet) checked(conflist, provider string) *cluster.Alloc {
	name := conflist + "-" + provider
	service := fmt.Sprintf(`service {
provider = %q
name     = %q
address  = "${CNIMUX_IP_storage}"
port     = "db"
check {
type     = "tcp"
interval = "1s"
timeout  = "1s"
}
}`, provider, name)
	task := cluster.WithBlocks(cluster.Task("db", "exec probe serve :$NOMAD_PORT_db"), cluster.LoadVariables, cluster.AnyConsul, service)
	return f.Run(cluster.Spec(name, fmt.Sprintf("network {\nmode = \"cni/%s\"\nport \"db\" {}\n}", conflist), task))
}

func (f *fleet) checksWorkAsDocumented() {
	h := f.h
	allocs := []*cluster.Alloc{f.checked("multi", "consul"), f.checked("reachable", "consul"), f.checked("reachable", "nomad")}
	for _, alloc := range allocs {
		defer alloc.Job.Stop()
		alloc.AwaitLog("db", "listening")
	}
	f.becomes("Consul's check with hostAccess", func() []string { return f.consulChecks("reachable-consul", allocs[1]) }, "passing")
	f.becomes("Consul's check without", func() []string { return f.consulChecks("multi-consul", allocs[0]) }, "critical")
	node := f.nodes[slices.IndexFunc(f.nodes, func(n *cluster.Node) bool { return n.Name == allocs[2].Node })]
	h.Eventually("Nomad's check to fail on the variable's name", cluster.Patience, func() error {
		if out, _ := node.Try("nomad alloc checks %s", allocs[2].ID); !strings.Contains(out, "${CNIMUX_IP_storage}") {
			return errors.New(out)
		}
		return nil
	})
}

// consulChecks returns the status of a service's checks that have tried an allocation's storage address.
func (f *fleet) consulChecks(service string, alloc *cluster.Alloc) (statuses []string) {
	response, err := http.Get("http://127.0.0.1:8500/v1/health/checks/" + service)
	f.h.Must(err)
	defer response.Body.Close()
	var checks []struct{ Status, Output string }
	f.h.Must(json.NewDecoder(response.Body).Decode(&checks))
	for _, check := range checks {
		if strings.Contains(check.Output, alloc.Addresses("eth1")[0]+":") {
			statuses = append(statuses, check.Status)
		}
	}
	return statuses
}
