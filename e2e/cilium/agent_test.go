//go:build cilium

package cilium

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"
)

// agentAPI reads one agent's state over its socket.
type agentAPI struct {
	client *http.Client
}

func newAgentAPI(socket string) agentAPI {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	// A kept connection would not survive the agent's restart.
	transport := &http.Transport{DialContext: dial, DisableKeepAlives: true}
	return agentAPI{&http.Client{Timeout: time.Minute, Transport: transport}}
}

func (a agentAPI) get(path string, into any) error {
	reply, err := a.client.Get("http://localhost/v1" + path)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return fmt.Errorf("GET %s: %s", path, reply.Status)
	}
	return json.NewDecoder(reply.Body).Decode(into)
}

type identity struct {
	ID     int
	Labels []string
}

type endpoint struct {
	Status struct {
		State       string
		Identity    identity
		Identifiers struct {
			Attachment string `json:"cni-attachment-id"`
		} `json:"external-identifiers"`
	}
}

// endpoints returns all endpoints but the node's own.
func (a agentAPI) endpoints() ([]endpoint, error) {
	var all []endpoint
	err := a.get("/endpoint", &all)
	return slices.DeleteFunc(all, func(e endpoint) bool { return e.Status.Identifiers.Attachment == "" }), err
}

// empty returns an error that lists the endpoints and addresses in use, if any.
func (a agentAPI) empty() error {
	endpoints, err := a.endpoints()
	if err != nil {
		return err
	}
	var status struct {
		IPAM struct{ Allocations map[string]string }
	}
	if err := a.get("/healthz", &status); err != nil {
		return err
	}
	// The one that stays is the node's own.
	if addresses := status.IPAM.Allocations; len(endpoints) > 0 || len(addresses) != 1 {
		return fmt.Errorf("endpoints %+v, addresses %v", endpoints, addresses)
	}
	return nil
}

// ready returns an error unless there are so many endpoints, all ready.
func (a agentAPI) ready(count int) error {
	endpoints, err := a.endpoints()
	waiting := slices.ContainsFunc(endpoints, func(e endpoint) bool { return e.Status.State != "ready" })
	if err == nil && (waiting || len(endpoints) != count) {
		err = fmt.Errorf("endpoints %+v", endpoints)
	}
	return err
}

// loaded returns an error unless the agent has rules from a file, or has none, as wanted.
func (a agentAPI) loaded(file string, want bool) error {
	var reply struct{ Policy string }
	err := a.get("/policy", &reply)
	if err == nil && strings.Contains(reply.Policy, file) != want {
		err = fmt.Errorf("it has %s", reply.Policy)
	}
	return err
}
