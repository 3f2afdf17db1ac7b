// Package docker asks Docker's API about an allocation's pause container. That
// container holds the allocation's network namespace, and comes back with a new,
// empty one when dockerd restarts without live-restore.
package docker

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"path/filepath"
	"time"
)

const patience = 3 * time.Second

// Pause is a pause container.
type Pause struct {
	Pid   int    // 0 unless it runs
	Netns string // "" unless it runs
}

// Manages reports whether a namespace's path is one of Docker's: /var/run/docker/netns/ID.
func Manages(netns string) bool {
	dir := filepath.Dir(netns)
	return filepath.Base(dir) == "netns" && filepath.Base(filepath.Dir(dir)) == "docker"
}

// FindPause returns the pause container of the allocation that was given one of
// Docker's namespaces, or nil if Docker has none for it.
func FindPause(ctx context.Context, netns, allocID string) (*Pause, error) {
	socket := filepath.Dir(filepath.Dir(netns)) + ".sock"
	pause, err := inspect(ctx, socket, "nomad_init_"+allocID)
	if err != nil {
		return nil, fmt.Errorf("asking Docker at %s: %w", socket, err)
	}
	return pause, nil
}

func inspect(ctx context.Context, socket, name string) (*Pause, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://docker/containers/"+url.PathEscape(name)+"/json", nil)
	if err != nil {
		return nil, err
	}
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	response, err := (&http.Transport{DisableKeepAlives: true, DialContext: dial}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNotFound {
		return nil, nil
	} else if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("it answered %s", response.Status)
	}
	var container struct {
		State           struct{ Pid int }
		NetworkSettings struct{ SandboxKey string }
	}
	if err = json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&container); err != nil {
		return nil, err
	}
	if container.State.Pid == 0 {
		return &Pause{}, nil
	}
	return &Pause{container.State.Pid, container.NetworkSettings.SandboxKey}, nil
}
