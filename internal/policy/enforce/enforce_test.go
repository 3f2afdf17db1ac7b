package enforce

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/internal/attach/record"
	"github.com/cnimux/cnimux/internal/cluster/endpoints"
	"github.com/cnimux/cnimux/pkg/config"
)

func TestTheRangesThatNetworksHandOut(t *testing.T) {
	const lan = `"subnet": "10.0.0.0/24"`
	for plugin, want := range map[string]string{
		`"type": "cnimux-overlay", "subnet": "10.64.0.0/16", "subnetIPv6": "fd00::/120"`:                                "[10.64.0.0-10.64.255.255 fd00::-fd00::ff]",
		`"type": "bridge", "isGateway": true, "ipam": {` + lan + `}`:                                                    "[10.0.0.0-10.0.0.255]",
		`"type": "macvlan", "ipam": {` + lan + `}`:                                                                      "[10.0.0.0-10.0.0.0 10.0.0.2-10.0.0.255]",
		`"type": "macvlan", "ipam": {"ranges": [[{` + lan + `, "rangeStart": "10.0.0.100", "gateway": "10.0.0.255"}]]}`: "[10.0.0.100-10.0.0.254]",
		`"type": "ptp", "ipam": {"type": "cnimux-ipam", ` + lan + `, "exclude": ["10.0.0.128/25", "10.0.0.0"]}`:         "[10.0.0.1-10.0.0.127]",
		`"type": "macvlan", "ipam": {"type": "static", "addresses": [{"address": "10.0.0.7/24"}]}`:                      "[10.0.0.7-10.0.0.7]",
		`"type": "macvlan", "ipam": {"type": "dhcp"}`:                                                                   "[]",
		`"type": "macvlan", "ipam": {"subnet": "lan"}`:                                                                  "[]",
	} {
		var network config.Network
		if err := json.Unmarshal([]byte("[{"+plugin+"}]"), &network.Plugins); err != nil {
			t.Fatal(err)
		}
		if got := fmt.Sprint(Ranges([]config.Network{network})); got != want {
			t.Errorf("%s:\n got %s\nwant %s", plugin, got, want)
		}
	}
}

func TestMappedPortsAreJoined(t *testing.T) {
	rec := &record.Record{RuntimeConfig: map[string]json.RawMessage{"portMappings": []byte(`[
		{"HostPort": 1, "ContainerPort": 81, "Protocol": "tcp"}, {"containerPort": 80}, {"ContainerPort": 80, "Protocol": "TCP"},
		{"ContainerPort": 82, "Protocol": "udp"}, {"ContainerPort": 90, "Protocol": "tcp"}, {"ContainerPort": 7, "Protocol": "gre"}]`)}}
	if got := fmt.Sprint(mappedPorts(rec)); got != "[80-81/tcp 90/tcp 82/udp]" {
		t.Error(got)
	}
}

func TestWhichAddressesMayLeaveByAnotherLink(t *testing.T) {
	given := []endpoints.Address{
		{Interface: "bridge", Prefix: netip.MustParsePrefix("172.26.64.2/20"), Local: true},
		{Interface: "lan", Prefix: netip.MustParsePrefix("10.20.0.2/24")},
	}
	for _, c := range []struct {
		address, by string
		may         bool
	}{
		{"172.26.64.2", "lan", false}, {"172.26.64.2", "joining", false}, {"172.26.64.2", "cmx0a1b2c3d4e01", true},
		{"10.20.0.2", "bridge", true}, {"fe80::1", "lan", false},
	} {
		if mayCross(netip.MustParseAddr(c.address), c.by, given) != c.may {
			t.Errorf("%+v", c)
		}
	}
}

func TestFormat1OpensWhole(t *testing.T) {
	c, err := Load("testdata/format-1")
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if _, err = Load(dir); !errors.Is(err, ErrNeverSynced) {
		t.Errorf("with no file: %v", err)
	}
	err = c.Save(dir)
	sample, _ := os.ReadFile(file("testdata/format-1"))
	if again, _ := os.ReadFile(file(dir)); err != nil || string(again) != strings.TrimSpace(string(sample)) {
		t.Errorf("%v:\n%s", err, again)
	}
	for _, content := range []string{`{"format": 2}`, `{"format": 1, "policies": 7}`, ""} {
		_ = os.WriteFile(file(dir), []byte(content), 0o600)
		if _, err = Load(dir); err == nil || errors.Is(err, ErrNeverSynced) {
			t.Errorf("%q: %v", content, err)
		}
	}
}

func TestOneSandboxHasOneWriter(t *testing.T) {
	store, one, other := record.Store(t.TempDir()), record.Key{ContainerID: "one"}, record.Key{ContainerID: "other"}
	if err := (Cluster{}).Save(string(store)); err != nil {
		t.Fatal(err)
	}
	once, cancel := context.WithCancel(t.Context())
	cancel()
	free := func(key record.Key) bool {
		unlock, err := Lock(once, store, key)
		if err == nil {
			unlock()
		}
		return err == nil
	}
	unlock, err := Lock(once, store, one)
	if err != nil || free(one) || !free(other) || free(one) {
		t.Fatalf("a lock must hold its own sandbox, and no other (%v)", err)
	}
	if unlock(); !free(one) {
		t.Error("it is still held")
	}
}

func TestPeersThatWereReadAheadGiveWayToNewerOnes(t *testing.T) {
	dir := t.TempDir()
	ahead := Step{}.ReadAhead(&config.Config{StateDir: dir, Policy: &config.Policy{}}).(Step)
	ahead.ahead <- <-ahead.ahead // it has read that there are none
	if err := endpoints.NewView(nil, endpoints.Endpoint{Alloc: "new"}).Save(dir); err != nil {
		t.Fatal(err)
	}
	if read := ahead.peers(record.Store(dir)); read.err != nil || read.view.Find("new") == nil {
		t.Errorf("got %d peers and %v, want the new one", read.view.Len(), read.err)
	}
}
