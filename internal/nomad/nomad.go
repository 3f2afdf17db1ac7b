// Package nomad reads an allocation from Nomad's API, and is the only package
// that knows that API.
package nomad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
)

// Client talks to one Nomad agent.
type Client struct {
	api      *api.Client
	address  string // without credentials, for messages
	hasToken bool
}

// Connect reads the token and certificates afresh, so that they can be
// rotated. The config may be nil.
func Connect(cfg *config.Nomad) (*Client, error) {
	cfg = cmp.Or(cfg, &config.Nomad{})
	settings := api.DefaultConfig()
	tls := settings.TLSConfig
	tls.CACert = cmp.Or(cfg.CACert, tls.CACert)
	tls.ClientCert = cmp.Or(cfg.ClientCert, tls.ClientCert)
	tls.ClientKey = cmp.Or(cfg.ClientKey, tls.ClientKey)
	tls.TLSServerName = cmp.Or(cfg.TLSServerName, tls.TLSServerName)
	if os.Getenv("NOMAD_ADDR") == "" && tls.CACert+tls.CAPath+tls.ClientCert != "" {
		settings.Address = strings.Replace(settings.Address, "http:", "https:", 1)
	}
	settings.Address = cmp.Or(cfg.Address, settings.Address)
	address, err := url.Parse(settings.Address)
	if err != nil || address.Scheme == "" {
		return nil, errors.New(`NOMAD_ADDR is not a URL; correct it, or set nomad.address to one such as "https://127.0.0.1:4646"`)
	}
	if cfg.TokenFile != "" {
		if settings.SecretID, err = readToken(cfg.TokenFile); err != nil {
			return nil, err
		}
	}
	client, err := api.NewClient(settings)
	if err != nil {
		return nil, fmt.Errorf("setting up TLS for Nomad: %w; check nomad.caCert, nomad.clientCert and nomad.clientKey", err)
	}
	address.User = nil
	return &Client{api: client, address: address.String(), hasToken: settings.SecretID != ""}, nil
}

func readToken(path string) (string, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return "", fmt.Errorf("reading the Nomad token: %w; put a token there, or correct nomad.tokenFile", err)
	}
	words := strings.Fields(strings.TrimPrefix(string(content), "\uFEFF"))
	if len(words) != 1 {
		return "", fmt.Errorf("the Nomad token file %s is empty or holds more than a token; put only the token's secret ID in it", path)
	}
	return words[0], nil
}

// Close drops the connection.
func (c *Client) Close() { c.api.Close() }

// Workload reads an allocation, trying again through an outage until ctx ends.
// Any server may answer, as a leader is not needed to know who a job is. But
// one that lags may know neither allocation nor token, so only the leader may refuse.
func (c *Client) Workload(ctx context.Context, id string) (*plan.Workload, error) {
	query := (&api.QueryOptions{AllowStale: true}).WithContext(ctx)
	var last *failure
	refusals := 0 // in a row
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		var alloc allocation
		_, err := c.api.Raw().Query("/v1/allocation/"+url.PathEscape(id), &alloc, query)
		if err == nil {
			return alloc.workload(id)
		}
		if last == nil || ctx.Err() == nil {
			last = c.diagnose(err)
		}
		// A restarting server checks the token before it waits to be leader,
		// so even the leader's refusal counts only when it is repeated.
		if !last.refused {
			refusals = 0
		} else if refusals++; refusals < 3 {
			query.AllowStale = false
			continue
		}
		if !last.passing || !sleep(ctx, pause) {
			return nil, fmt.Errorf("reading allocation %s from Nomad at %s: %w", id, c.address, last.cni())
		}
	}
}

func sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(pause):
		return true
	}
}
