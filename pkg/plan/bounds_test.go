package plan

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/pkg/config"
)

func TestWhatAJobMayAskFor(t *testing.T) {
	const open = `"networks": ["base"], "selectable": ["*"]`
	const strict = `"networks": ["base"], "selectable": [{"name": "*", "allow": ["ips"]}], "jobArgs": ["APP_*"]`
	const byJob = `"networks": ["base"], "selectable": [{"name": "a", "jobs": ["w?b"]}, {"name": "b", "jobs": ["db"]},
		{"name": "c", "jobs": ["web"], "namespaces": ["dev"]}]`
	for _, test := range []struct{ keys, args, want string }{
		{open, "CNIMUX_NETWORKS=lan@eth0", `interface eth0 is kept for the primary network, "base"`},
		{`"networks": [{"name": "base", "interface": "net0"}], "selectable": ["*"]`, "CNIMUX_NETWORKS=lan@eth0", "kept for the primary"},
		{`"selectable": ["*"]`, "CNIMUX_NETWORKS=a,b@eth0", "a@eth1 b@eth0"},
		{open, "MAC=ff:ff:ff:ff:ff:ff", "is a multicast MAC"},
		{open, "MAC=00-00-00-00-00-00", "is the zero MAC"},
		{open, "MAC=stable", "not a MAC address"},
		{open, `CNIMUX_NETWORKS=[{"name": "a", "hostAccess": true}]`, `add "hostAccess" to "allow"`},
		{open, `CNIMUX_NETWORKS=[{"name": "ports", "ports": true}]`, `add "ports" to "allow"`},
		{open, `CNIMUX_NETWORKS=[{"name": "a", "mac": "stable"}]`, `add "mac" to "allow"`},
		{open, `CNIMUX_NETWORKS=[{"name": "a", "strictRoutes": true}]`, "cannot set strictRoutes"},
		{open, `CNIMUX_NETWORKS=[{"name": "a", "dns": false}]`, "base@eth0 a@eth1"},
		{strict, "IgnoreUnknown=1;NOMAD_JOB_ID=x;APP_A=1;CNIMUX_NETWORKS=a", "base@eth0 a@eth1"},
		{strict, "IP=10.0.0.1", `argument "IP"; remove it from cni.args, or have the operator add it to "jobArgs"`},
		{strict, "NOMAD_META_x=1", `argument "NOMAD_META_x"`},
		{strict, `IP=10.0.0.1;CNIMUX_NETWORKS=[{"name": "a", "primary": true}]`, "a@eth0 base@eth1"},
		{`"networks": ["base"], "jobArgs": []`, "A=1", `argument "A"`},
		{byJob, "CNIMUX_NETWORKS=a", "base@eth0 a@eth1"},
		{byJob, "CNIMUX_NETWORKS=b;NOMAD_JOB_ID=db", `not selectable by job "web"`},
		{byJob, "CNIMUX_NETWORKS=c", `not selectable from namespace "prod"`},
	} {
		p, err := build(t, test.keys, test.args, workload(nil))
		got := fmt.Sprint(err)
		if err == nil {
			got = each(p, layout)
		}
		if !strings.Contains(got, test.want) {
			t.Errorf("%s: got %s, want %s", test.args, got, test.want)
		}
	}
	if _, err := build(t, byJob, "CNIMUX_NETWORKS=a;NOMAD_JOB_ID=web", nil); !errors.Is(err, ErrNeedWorkload) {
		t.Errorf("a job's own word gave %v", err)
	}
}

func TestWhatTheJobAskedForIsKnown(t *testing.T) {
	p := mustBuild(t, `"networks": ["base", {"name": "fixed", "ips": ["10.9.0.1"]}], "selectable": [{"name": "a", "allow": ["ips", "mac"]}]`,
		`IP=10.0.0.1/24,fd00::1;MAC=02:00:00:00:00:AA;CNIMUX_NETWORKS=[{"name": "a", "ips": ["10.1.0.1"], "args": {"MAC": "0200.0000.00bb"}}]`, nil)
	got := each(p, func(a Attachment) any { return fmt.Sprint(a.JobIPs) + a.JobMAC })
	if want := "[10.0.0.1 fd00::1]02:00:00:00:00:aa [] [10.1.0.1]02:00:00:00:00:bb"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAnOptionalNetworkNeverFailsThePlan(t *testing.T) {
	for entries, want := range map[string]string{
		`{"name": "a", "interface": "used", "optional": true}, "b"`:    "base@eth0 b@eth2",
		`{"name": "a", "interface": "earlier", "optional": true}, "b"`: "base@eth0 b@eth2",
		`{"name": "masq", "optional": true}, "masq"`:                   "base@eth0 masq@eth2",
		`{"name": "cilium1", "optional": true}, "cilium2"`:             "base@eth0 cilium2@eth2",
		`{"name": "impossible", "optional": true}, "b"`:                "base@eth0 b@eth2",
	} {
		cfg, _ := config.Parse([]byte(`{"networks": ["base", ` + entries + `]}`))
		in := Input{Config: cfg, Interface: "eth0", Find: find, Anonymous: true, Links: []string{"used"}, Inherited: []string{"earlier"}}
		in.Possible = func(name string, _ config.Network) error {
			return map[string]error{"impossible": errors.New("no binary")}[name]
		}
		if p, err := Outline(in); err != nil || each(p, layout) != want || len(p.Warnings) != 1 {
			t.Errorf("%s: got %+v, %v; want %s and a warning", entries, p, err, want)
		}
	}
}

func TestWhoMayMapPorts(t *testing.T) {
	network := func(name, plugin, keys string) string {
		return fmt.Sprintf(`{"name": %q, "plugins": [{%s}, {"type": "portmap", "capabilities": {"portMappings": true}}]%s}, `, name, plugin, keys)
	}
	const macvlan, bridge = `"type": "macvlan"`, `"type": "bridge", "isGateway": true`
	for entries, want := range map[string]string{
		network("a", macvlan, "") + network("b", bridge, ""):                "2 1 0",
		network("a", macvlan, `, "ports": true`) + network("b", bridge, ""): "1 2 0",
		network("a", macvlan, "") + network("b", macvlan, ""):               "1 2 0",
	} {
		p := mustBuild(t, `"networks": [`+entries+`"plain"]`, "", nil)
		if got := each(p, func(a Attachment) any { return a.PortRank }); got != want {
			t.Errorf("%s: got %s, want %s", entries, got, want)
		}
	}
	if _, err := build(t, `"networks": [{"name": "plain", "ports": true}]`, "", nil); !strings.Contains(fmt.Sprint(err), "add portmap") {
		t.Errorf("got %v", err)
	}
}

func TestAStableMACFollowsTheInstance(t *testing.T) {
	const keys = `"networks": [{"name": "a", "mac": "stable"}, {"name": "a", "mac": "stable"}]`
	macs := func(change func(*Workload)) string {
		w := workload(nil)
		change(w)
		p, err := build(t, keys, "", w)
		if err != nil {
			return err.Error()
		}
		return each(p, func(a Attachment) any { return a.MAC })
	}
	// Reservations on DHCP servers rest on these very values.
	const want = "c6:ce:9e:a2:f4:ac 46:64:f7:5a:62:94"
	if got := macs(func(w *Workload) { w.AllocID, w.NodeID = "another", "elsewhere" }); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	seen := map[string]bool{want: true}
	for _, change := range []func(*Workload){
		func(w *Workload) { w.Index = 1 },
		func(w *Workload) { w.Namespace = "dev" },
		func(w *Workload) { w.JobID, w.Group = "weba", "pp" },
		func(w *Workload) { w.System, w.NodeID = true, "one" },
		func(w *Workload) { w.System, w.NodeID = true, "two" },
	} {
		got := macs(change)
		if seen[got] {
			t.Errorf("two instances have %s", got)
		}
		seen[got] = true
	}
	if got := macs(func(w *Workload) { w.Canary = true }); !strings.Contains(got, "a canary cannot have a stable MAC") {
		t.Errorf("a canary got %s", got)
	}
}

func TestAMisspeltSelectionIsWarnedOfAndNotPassedOn(t *testing.T) {
	for _, key := range []string{"CNIMUX_NETWORK", "cnimux_networks", "Cnimux-Networks", SelectionMeta} {
		p := mustBuild(t, `"networks": ["base"], "selectable": ["*"], "jobArgs": []`, key+"=a", nil)
		got := fmt.Sprint(p.Warnings, " ", each(p, func(a Attachment) any { return a.Args }))
		if want := fmt.Sprintf("[ignoring the argument %q; did you mean CNIMUX_NETWORKS?] IgnoreUnknown=true", key); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
