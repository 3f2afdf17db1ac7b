package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/version"

	"github.com/cnimux/cnimux/e2e/rig"
	"github.com/cnimux/cnimux/pkg/result"
)

func cnitool(h *rig.Host, verb string, ns *rig.Namespace) string {
	h.Helper()
	return h.Sh(`CNI_PATH=%s NETCONFPATH=%s CAP_ARGS='{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}' cnitool %s multi %s`,
		rig.BinDir, rig.ConfDir, verb, ns.Path)
}

func conflist(h *rig.Host, plugins ...string) {
	h.Write(rig.ConfDir+"/multi.conflist", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "multi", "plugins": [%s]}`, strings.Join(plugins, ",\n")))
}

func TestCnitoolAttachesThreeDualStackNetworks(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		ns := h.Namespace("alloc")
		quickIPv6(h, ns)
		h.Peer("lan", "lan0", "10.2.0.1/24", "fd00:2::1/64")
		outside := h.Peer("outside", "out0", "192.0.2.2/24")
		h.Sh("ip address add 192.0.2.1/24 dev out0")
		h.Network("front", bridge(1, masq, dual(1)), portmap)
		h.Network("lan", macvlan("lan0", dual(2)))
		conflist(h, `{"type": "cnimux", "capabilities": {"portMappings": true},
			"networks": ["front", "lan", {"name": "direct", "plugins": [{"type": "ptp", `+dual(3)+`}]}]}`)
		server := ns.Serve(80)
		before := h.Snapshot()

		r, err := result.Decode([]byte(cnitool(h, "add", ns)))
		h.Must(err)
		h.Equal("addresses", addresses(r), "[eth0 10.1.0.2 eth0 fd00:1::2 eth1 10.2.0.2 eth1 fd00:2::2 eth2 10.3.0.2 eth2 fd00:3::2]")
		h.Contains(ns.Sh("ip link show lo"), ",UP")
		for i := range 3 {
			for _, gateway := range []string{fmt.Sprintf("10.%d.0.1", i+1), fmt.Sprintf("fd00:%d::1", i+1)} {
				ns.Sh("ping -c1 -w10 -I eth%d %s", i, gateway)
			}
		}
		h.Equal("the mapped port's client", outside.Reach("192.0.2.1:8080"), "192.0.2.2")
		cnitool(h, "check", ns)
		cnitool(h, "del", ns)
		empty(h, ns)
		before.Restored()
		h.Contains(h.Read(server.Log), "listening")
	})
}

func TestWorksAnywhereInAnOuterChain(t *testing.T) {
	const cnimux = `{"type": "cnimux", "networks": ["n1", "n2"]}`
	for name, test := range map[string]struct {
		plugins []string
		want    string
	}{
		"first":  {[]string{cnimux, portmap}, "[eth0 10.1.0.2 eth1 10.2.0.2]"},
		"middle": {[]string{bridge(9, pool(9)), cnimux, portmap}, "[eth0 10.9.0.2 eth1 10.1.0.2 eth2 10.2.0.2]"},
		"last":   {[]string{bridge(9, pool(9)), portmap, cnimux}, "[eth0 10.9.0.2 eth1 10.1.0.2 eth2 10.2.0.2]"},
	} {
		t.Run(name, func(t *testing.T) {
			rig.Run(t, func(h *rig.Host) {
				bridges(h, 2)
				conflist(h, test.plugins...)
				outside := h.Peer("outside", "out0", "192.0.2.2/24")
				h.Sh("ip address add 192.0.2.1/24 dev out0")
				ns := h.Namespace("alloc")
				ns.Serve(80)
				before := h.Snapshot()
				r, err := result.Decode([]byte(cnitool(h, "add", ns)))
				h.Must(err)
				h.Equal("addresses", addresses(r), test.want)
				h.Equal("default route", ns.Via("198.51.100.1"), "eth0")
				h.Equal("the mapped port's client", outside.Reach("192.0.2.1:8080"), "192.0.2.2")
				cnitool(h, "del", ns)
				empty(h, ns)
				before.Restored()
			})
		})
	}
}

func TestEveryMixOfVersionsGivesOneResult(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Peer("lan", "lan0")
		var entries, want []string
		for i, v := range version.All.SupportedVersions() {
			entries = append(entries, fmt.Sprintf(`{"name": "v%d", "cniVersion": %q, "ips": ["10.%[1]d.0.9"], "plugins": [%[3]s]}`, i, v, macvlan("lan0", pool(i))))
			want = append(want, fmt.Sprintf("eth%d 10.%[1]d.0.9", i))
		}
		for i, outer := range version.All.SupportedVersions() {
			a := h.Allocation(fmt.Sprint("alloc", i), strings.Replace(rig.Config(`"networks": [%s]`, strings.Join(entries, ",")), "1.0.0", outer, 1))
			out := a.OK("ADD").Stdout
			h.Contains(out, `"cniVersion":"`+outer+`"`)
			if i < 2 {
				h.Contains(out, `"ip4":{"ip":"10.0.0.9/24"`)
			} else {
				r, err := result.Decode([]byte(out))
				h.Must(err)
				h.Equal("addresses in "+outer, addresses(r), want)
			}
			if i < 4 {
				a.Fails("CHECK", "CHECK does not work with CNI version")
			} else {
				a.OK("CHECK")
			}
			a.Stop()
		}
	})
}

func TestEntryKeys(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Peer("lan", "lan0")
		h.Network("n1", bridge(1, pool(1)), spy)
		h.Network("n2", macvlan("lan0", plain(2)), spy)
		h.Network("n3", bridge(3, pool(3), `"dns": {"nameservers": ["10.3.0.53"]}`))
		a := h.Allocation("alloc", config(`"networks": [
			{"name": "n1", "interface": "data0", "args": {"TIER": "a=b;c"}},
			{"name": "n2", "ips": ["10.2.0.77"], "mac": "02:00:00:00:00:AB"},
			{"name": "n3", "primary": true}]`))
		a.Args = "IgnoreUnknown=1;IP=10.3.0.50;CNIMUX_NETWORKS=;X=100%"
		r := a.Add()
		h.Equal("the result, without what sorts before the primary", addresses(r), "[eth0 10.3.0.50 eth2 10.2.0.77]")
		h.Equal("nameservers", r.DNS.Nameservers, "[10.3.0.53]")
		h.Equal("data0", a.Addresses("data0"), "[10.1.0.2]")
		h.Contains(a.Sh("ip link show eth2"), "02:00:00:00:00:ab")
		for _, call := range h.Seen("ADD") {
			h.Equal(call.Network+"'s arguments", call.Args,
				map[string]string{"n1": "IgnoreUnknown=true;X=100%;TIER=a%3Db%3Bc", "n2": "IgnoreUnknown=true;X=100%"}[call.Network])
		}
		a.OK("CHECK")
	})
}

func TestInterfacesCountUpFromTheRuntimesName(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 4)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1", "n2"]`))
		a.Add()
		// A second use in one namespace must keep its tables apart from the first's.
		second := *a
		second.Config, second.Env = rig.Config(`"networks": ["n3", "n4"]`), []string{"CNI_IFNAME=net0"}
		first := routing(a.Namespace)
		h.Equal("addresses", addresses(second.Add()), "[net0 10.3.0.2 net1 10.4.0.2]")
		h.Equal("default route", a.Via("198.51.100.1"), "eth0")
		second.OK("DEL")
		h.Equal("routing", routing(a.Namespace), first)
	})
}

func TestIgnoredAddressOrMACFailsAdd(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("ptp", `{"type": "ptp", `+plain(1)+`}`)
		h.Network("deaf", fault(h, "ADD", `echo '{"ips": [{"address": "10.2.0.2/24"}]}'`))
		before := h.Snapshot()
		a := h.Allocation("alloc", rig.Config(`"networks": [{"name": "ptp", "mac": "02:00:00:00:00:01"}]`))
		a.Fails("ADD", `network "ptp" on eth0`, "ignored the MAC address 02:00:00:00:00:01", "tuning")
		a.Config = rig.Config(`"networks": [{"name": "deaf", "ips": ["10.2.0.9"]}]`)
		a.Fails("ADD", "ignored the address 10.2.0.9")
		before.Restored()
	})
}

func TestAFailedChildUndoesTheOthers(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Network("n1", bridge(1, masq, pool(1)), firewall, portmap)
		h.Network("n2", bridge(2, masq, pool(2)))
		h.Network("third", macvlan("lan0", pool(3)))
		a := h.Allocation("alloc", config(`"networks": ["n1", "n2", "third"], %s`, ports))
		before := h.Snapshot()
		a.Fails("ADD", `network "third" on eth2: plugin macvlan:`, "Link not found", `correct "master"`)
		empty(h, a.Namespace)
		before.Restored()
		h.Peer("lan", "lan0")
		h.Equal("links after the next ADD", len(a.Add().IPs), 3)
	})
}

func TestAnOptionalNetworkIsSkipped(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		bridges(h, 2)
		h.Network("fails", bridge(3, masq, pool(3)), fault(h, "ADD", refusal(100, "no luck")))
		h.Network("hangs", fault(h, "ADD", "sleep 100"))
		h.Network("nogateway", `{"type": "bridge", "bridge": "br5"}`)
		before := h.Snapshot()
		a := h.Allocation("alloc", config(`"timeout": "16s", "networks": ["n1", {"name": "fails", "optional": true, "defaultRoute": true},
			{"name": "hangs", "optional": true}, {"name": "absent", "optional": true},
			{"name": "nogateway", "optional": true, "routes": ["10.99.0.0/16"]}, "n2"]`))
		h.Contains(a.OK("ADD").Log, "no luck", "a quarter of the time, and timed out after 4s", `\"absent\"`, "no gateway")
		h.Equal("links", a.Links(), "[eth0 eth5]")
		h.Equal("default route", a.Via("198.51.100.1"), "eth0")
		h.Lacks(strings.Join(before.Diff(), "\n"), "10.3.0.")
		a.OK("CHECK")
		a.Stop()
		before.Restored()
	})
}

func TestAddCanBeRepeated(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		bridges(h, 2)
		a := h.Allocation("alloc", config(`"networks": ["n1", "n2"]`))
		a.Serve(80)
		before := h.Snapshot()
		a.Add()
		h.Equal("addresses", addresses(a.Add()), "[eth0 10.1.0.3 eth1 10.2.0.3]")
		h.Lacks(routing(a.Namespace)+strings.Join(before.Diff(), "\n"), "10.1.0.2", "10.2.0.2")
		a.OK("DEL")
		a.OK("DEL")
		before.Restored()
	})
}

func TestDelAndCheckNeedOnlyTheRecord(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", bridge(1, masq, pool(1)), firewall, portmap, spy)
		h.Network("n2", bridge(2, pool(2)), spy)
		before := h.Snapshot()
		a := h.Allocation("alloc", rig.Config(`"stateDir": "/var/lib/cni/other", "networks": ["n1"], "selectable": ["n2"], %s`, ports))
		a.Args = "CNIMUX_NETWORKS=n2;KEY=value"
		a.Add()
		h.Sh("rm -r %s", rig.ConfDir)
		a.Config, a.Args = rig.Config(`"stateDir": "/var/lib/cni/other", "netwroks": 7, "nomad": {"address": "http://127.0.0.1:1"}`), "A=1;A=2"
		a.OK("CHECK")
		a.Stop()
		h.Equal("DEL's order", order(h, "DEL"), "[n2 n1]")
		h.Equal("DEL's arguments", h.Seen("DEL")[0].Args, "IgnoreUnknown=true;KEY=value")
		before.Restored()
	})
}

func TestBadInputIsRefusedBeforeAnythingIsMade(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("good", spy)
		h.Network("nobinary", `{"type": "nosuch"}`)
		h.Network("noipam", `{"type": "bridge", "ipam": {"type": "whereabouts"}}`)
		h.Network("nested", `{"type": "cnimux", "networks": ["good"]}`)
		h.Network("masq", bridge(1, masq, pool(1)))
		h.Write(rig.ChildDir+"/torn.conflist", "{\n  \"name\": \"torn\",\n  \"plugins\": [{\"type\" \"bridge\"}]\n}")
		a := h.Allocation("alloc", "")
		a.Sh("ip link add used type bridge")
		before := h.Snapshot()
		for _, test := range []struct {
			keys, env string
			code      uint
			want      string
		}{
			{`"netwroks": ["good"]`, "", 7, `unknown key "netwroks"; did you mean "networks"?`},
			{`"networks": ["good", "goood"]`, "", 7, `network "goood" on eth1: no file in`},
			{`"networks": ["good", "nobinary"]`, "", 7, `network "nobinary" on eth1: plugin nosuch: there is no such binary in /opt/cni/bin`},
			{`"networks": ["good", "noipam"]`, "", 7, "plugin whereabouts: there is no such binary"},
			{`"networks": ["good", "nested"]`, "", 7, "cannot be of type cnimux"},
			{`"networks": ["good", "torn"]`, "", 7, "torn.conflist:3:23: not valid JSON"},
			{`"networks": ["good", "masq", "masq"]`, "", 7, "cannot be attached twice"},
			{`"networks": ["good", {"name": "good", "interface": "used"}]`, "", 7, "already has an interface of that name"},
			{`"networks": ["good"]`, "CNI_ARGS=A=1;A=2", 4, `gives "A" twice`},
			{`"networks": ["good"]`, "CNI_ARGS=CNIMUX_NETWORKS=masq", 7, "not selectable"},
			{`"networks": ["good"]`, "CNI_NETNS=/proc/self/ns/net", 8, "the host's own"},
			{`"networks": ["good"]`, "CNI_NETNS=/proc/version", 8, "not a network namespace"},
			{`"networks": ["good"]`, "CNI_CONTAINERID=../x", 4, "invalid characters"},
			{`"networks": ["good"], "logFile": "` + strings.Repeat("x", 5<<20) + `"`, "", 7, "over the limit of 4 MiB"},
		} {
			a.Config, a.Env = rig.Config("%s", test.keys), strings.Fields(test.env)
			h.Equal("the code for "+test.want, a.Fails("ADD", test.want).Err.Code, test.code)
		}
		h.Equal("calls of children", order(h, ""), "[]")
		before.Restored()
	})
}

func TestDelNeverWorksInTheHostsNamespace(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		h.Peer("uplink", "eth0")
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		a.Env = []string{"CNI_NETNS=/proc/self/ns/net"}
		before := h.Snapshot()
		a.OK("DEL")
		before.Restored()
	})
}

func TestBannerAndVersion(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Sh(`%s/cnimux 2>&1 | grep -E '^CNI cnimux plugin v[0-9]+\.[0-9]+\.[0-9]+$'`, rig.BinDir)
		var info struct{ SupportedVersions []string }
		h.Must(json.Unmarshal([]byte(h.Sh("CNI_COMMAND=VERSION %s/cnimux", rig.BinDir)), &info))
		h.Equal("versions", info.SupportedVersions, "[0.1.0 0.2.0 0.3.0 0.3.1 0.4.0 1.0.0 1.1.0]")
	})
}

func TestLogLevelAndLogFile(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", spy)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		h.Equal("the log by default", a.OK("ADD").Log, "")
		a.Config = rig.Config(`"networks": ["n1"], "logLevel": "debug", "logFile": "%s/log"`, rig.Scratch)
		h.Equal("stderr", a.OK("ADD").Log, "")
		h.Contains(h.Read(rig.Scratch+"/log"), "msg=attached", "container=alloc", "network=n1")
		a.Config = rig.Config(`"networks": ["n1"], "logFile": "/run/absent/log"`)
		h.Contains(a.OK("ADD").Log, "logFile cannot be opened")
	})
}
