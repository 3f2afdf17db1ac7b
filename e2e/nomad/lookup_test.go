//go:build nomad

package nomad

import (
	"fmt"
	"os"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

// lookup calls cnimux directly, for an allocation that real Nomad knows but
// gave no network, so that each failure is seen once and not retried by Nomad.
type lookup struct {
	*site
	*rig.Allocation
}

const (
	agent       = `"address": "https://127.0.0.1:4646"`
	token       = `"tokenFile": "` + tokenFile + `"`
	authority   = `"caCert": "` + cluster.CACert + `"`
	certificate = `"clientCert": "` + cluster.ClientCert + `", "clientKey": "` + cluster.ClientKey + `"`
	complete    = agent + ", " + token + ", " + authority + ", " + certificate

	unknownID = "00000000-0000-4000-8000-000000000000"
)

// with returns a call that has the given keys under "nomad", and a deadline.
func (l lookup) with(keys, timeout string) *rig.Allocation {
	call := *l.Allocation
	call.Config = rig.Config(`"selectable": [{"name": "storage"}], "timeout": %q, "nomad": {%s}`, timeout, keys)
	return &call
}

// works checks that the call finds the job's meta, which alone names storage.
func (l lookup) works(call *rig.Allocation) {
	l.h.Helper()
	call.OK("ADD")
	l.h.Equal("links", call.Links(), []string{"eth0"})
	call.OK("DEL")
}

func TestLookUpOnASecuredCluster(t *testing.T) {
	onBothVersions(t, func(h *rig.Host, version string) {
		s := startSite(h, cluster.Options{Version: version, Secure: true})
		alloc := s.Run(serving("known", meta("cnimux.networks", "storage")))
		l := lookup{s, h.Allocation(alloc.ID, "")}
		before := h.SnapshotNetwork()
		s.h.Step("the example policy is enough", func() { l.works(l.with(complete, "60s")) })
		s.h.Step("Nomad's environment variables", l.readsTheEnvironment)
		s.h.Step("a rotated token", l.followsRotation)
		l.namesEachFailure()
		s.h.Step("no leader", l.namesAMissingLeader)
		s.h.Step("a short outage", l.ridesOutAnOutage)
		s.h.Step("nothing is left", before.Restored)
	})
}

func (l lookup) readsTheEnvironment() {
	call := l.with("", "60s")
	call.Env = []string{
		"NOMAD_ADDR=https://127.0.0.1:4646", "NOMAD_TOKEN=" + l.h.Sh("cat %s", tokenFile), "NOMAD_CACERT=" + cluster.CACert,
		"NOMAD_CLIENT_CERT=" + cluster.ClientCert, "NOMAD_CLIENT_KEY=" + cluster.ClientKey,
		"NOMAD_TLS_SERVER_NAME=client.global.nomad",
	}
	l.works(call)
}

func (l lookup) followsRotation() {
	l.h.Write(tokenFile, l.Token("weak", `node { policy = "read" }`).SecretID)
	l.with(complete, "60s").Fails("ADD", "the token may not read this job")
	l.h.Write(tokenFile, l.Token("cnimux", l.h.Example("nomad/cnimux.policy.hcl")).SecretID)
	l.works(l.with(complete, "60s"))
}

func (l lookup) namesEachFailure() {
	h := l.h
	h.Must(os.Mkdir(rig.Scratch+"/other", 0o755))
	h.Sh("cd %s/other; nomad tls ca create", rig.Scratch)
	holding := func(name, secret string) string {
		return fmt.Sprintf(`%s, %s, %s, "tokenFile": %q`, agent, authority, certificate, h.Write(rig.Scratch+"/"+name, secret))
	}
	weak := l.Token("lister", `namespace "*" { capabilities = ["list-jobs"] }`).SecretID
	elsewhere := l.Token("elsewhere", `namespace "prod" { capabilities = ["read-job"] }`).SecretID
	for _, c := range []struct{ name, keys, id, wanted string }{
		{"no token", agent + ", " + authority + ", " + certificate, l.ID, "no token is set"},
		{"too weak a token", holding("weak", weak), l.ID, "the token may not read this job"},
		{"a token for another namespace", holding("elsewhere", elsewhere), l.ID, "the token may not read this job"},
		{"a token that does not exist", holding("unknown", unknownID), l.ID, "the token was rejected"},
		{"the wrong CA", agent + ", " + token + ", " + certificate + `, "caCert": "` + rig.Scratch + `/other/nomad-agent-ca.pem"`, l.ID, "its certificate is not trusted"},
		{"no client certificate", agent + ", " + token + ", " + authority, l.ID, "it demands a client certificate"},
		{"plain HTTP", token, l.ID, "it expects TLS"},
		{"an unknown allocation", complete, unknownID, "Nomad has no such allocation"},
	} {
		l.h.Step(c.name, func() {
			call := l.with(c.keys, "60s")
			call.ID = c.id
			reply := call.Fails("ADD", c.wanted)
			h.Lacks(reply.Stdout+reply.Log, weak, elsewhere, h.Sh("cat %s", tokenFile))
		})
	}
}

func (l lookup) namesAMissingLeader() {
	l.with(fmt.Sprintf(`"address": %q`, l.StartLeaderless()), "12s").Fails("ADD", "the cluster has no leader")
}

func (l lookup) ridesOutAnOutage() {
	l.StopServer()
	l.with(complete, "8s").Fails("ADD", "the agent got no answer from a server")

	// The agent is away as well when ADD begins.
	l.client.Stop()
	call := l.with(complete, "3m")
	replies := make(chan rig.Reply, 1)
	go func() { replies <- call.Call("ADD") }()
	l.client.Start()
	l.StartServer()
	if reply := <-replies; reply.Err != nil {
		l.h.Fatalf("ADD: %v\n%s", reply.Err, reply.Log)
	}
	l.h.Equal("links", call.Links(), []string{"eth0"})
	call.OK("DEL")
}
