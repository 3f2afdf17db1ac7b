//go:build ipam

package ipam

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/cluster"
)

// proxy stands on a node's loopback before its real agent. It counts requests,
// and makes the faults that a network makes too seldom to wait for.
type proxy struct {
	settings string // the "nomad" key that leads to it
	requests atomic.Int64
	late     sync.WaitGroup
	agent    *http.Client
	// mishap says what happens to a write. Set it before the first request.
	mishap func() (loseReply bool, delay time.Duration)
}

func (s *site) startProxy(node *cluster.Node) *proxy {
	s.h.Helper()
	onNode := func(work func() error) error {
		return ns.WithNetNSPath(node.Net.Path, func(ns.NetNS) error { return work() })
	}
	transport := &http.Transport{DialContext: func(_ context.Context, network, address string) (conn net.Conn, err error) {
		err = onNode(func() (err error) {
			conn, err = net.Dial(network, address)
			return err
		})
		return conn, err
	}}
	transport.TLSClientConfig = new(tls.Config)
	p := &proxy{agent: &http.Client{Transport: transport, Timeout: time.Minute}}
	s.h.Must(api.ConfigureTLS(p.agent, &api.TLSConfig{CACert: cluster.CACert, ClientCert: cluster.ClientCert, ClientKey: cluster.ClientKey}))
	var listener net.Listener
	s.h.Must(onNode(func() (err error) {
		listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	server := &http.Server{Handler: p}
	go func() { _ = server.Serve(listener) }()
	s.h.Cleanup(func() { _ = server.Close() })
	p.settings = fmt.Sprintf(`"nomad": {"address": "http://%s", "tokenFile": %q}`, listener.Addr(), tokenFile)
	return p
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.requests.Add(1)
	body, _ := io.ReadAll(r.Body)
	// It goes on without its sender, as one that is already on the wire does.
	onward, _ := http.NewRequest(r.Method, "https://127.0.0.1:4646"+r.URL.RequestURI(), bytes.NewReader(body))
	onward.Header.Set("X-Nomad-Token", r.Header.Get("X-Nomad-Token"))
	var loseReply bool
	var delay time.Duration
	if p.mishap != nil && r.Method != http.MethodGet {
		loseReply, delay = p.mishap()
	}
	p.late.Add(1)
	defer p.late.Done()
	if delay > 0 {
		p.late.Go(func() {
			time.Sleep(delay)
			if reply, err := p.agent.Do(onward); err == nil {
				_ = reply.Body.Close()
			}
		})
		http.Error(w, "leadership lost while committing log", http.StatusInternalServerError)
		return
	}
	reply, err := p.agent.Do(onward)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	defer reply.Body.Close()
	if loseReply {
		panic(http.ErrAbortHandler)
	}
	maps.Copy(w.Header(), reply.Header)
	w.WriteHeader(reply.StatusCode)
	_, _ = io.Copy(w, reply.Body)
}
