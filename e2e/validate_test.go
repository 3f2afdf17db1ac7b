package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// ctlFails runs a cnimuxctl command that must exit with 1.
func ctlFails(h *rig.Host, format string, args ...any) string {
	h.Helper()
	out, err := h.Try("cnimuxctl "+format, args...)
	h.Equal("the exit of cnimuxctl "+format, err, "exit status 1")
	return out
}

// ctlJSON runs a cnimuxctl command with --json, and decodes what it prints.
func ctlJSON[T any](h *rig.Host, command string) (value T) {
	h.Helper()
	out, _ := h.Try("cnimuxctl %s --json 2>/dev/null", command)
	if err := json.Unmarshal([]byte(out), &value); err != nil {
		h.Fatalf("cnimuxctl %s: %v\n%s", command, err, out)
	}
	return value
}

func TestValidateAcceptsTheExampleWhereverItIs(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Contains(ctlFails(h, "validate"), "there is no .conflist")
		staged := rig.Scratch + "/staged"
		h.CopyExamples(staged, "multi.conflist")
		h.CopyExamples(staged+"/cnimux.d", "cnimux.d/storage.conflist", "cnimux.d/vlan10.conflist")
		for _, command := range []string{"cnimuxctl validate %s", "cnimuxctl --conf-dir %s validate", "NETCONFPATH=%s cnimuxctl validate", "cd %s; cnimuxctl validate multi.conflist"} {
			h.Contains(h.Sh(command, staged), "0 errors, 0 warnings", `needs the "nomad" key`)
		}
		h.Contains(ctlFails(h, "validate %s --cni-path /run/none", staged), "no such binary in /run/none")
		out, _ := h.Try("CNI_PATH=/run/unset cnimuxctl validate %s", staged)
		h.Contains(out, "no such binary in /run/unset")
		h.Contains(ctlFails(h, "validate /run/none"), "no such file")
	})
}

func TestValidateReportsEveryRefusalWithItsLine(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("masq", bridge(1, masq, pool(1)), portmap)
		h.Network("nobinary", `{"type": "nosuch"}`)
		h.Network("nested", `{"type": "cnimux", "networks": ["masq"]}`)
		h.Write(rig.ChildDir+"/torn.conflist", "{\"name\": \"torn\",\n\"plugins\": [}")
		h.Write(rig.ConfDir+"/multi.conflist", `{"cniVersion": "1.0.0", "name": "multi", "plugins": [{
			"type": "cnimux", "capabilities": {"portMappings": true},
			"timeot": "5s",
			"networks": ["masq", "masq",
				"absent",
				"nobinary",
				{"name": "masq", "mac": "x"},
				"nested",
				"torn"]}]}`)
		h.Write(rig.ConfDir+"/token.conflist", `{"cniVersion": "1.0.0", "name": "token", "plugins": [{"type": "cnimux", "networks": ["masq"],
			"capabilities": {"portMappings": true}, "nomad": {"tokenFile": "/run/none"}}]}`)
		out := ctlFails(h, "validate")
		h.Contains(out,
			`multi.conflist:3:14: error: timeot: unknown key "timeot"; did you mean "timeout"?`,
			`multi.conflist:4:16: error: network "masq" cannot be attached twice`,
			`multi.conflist:5:5: error: network "absent": no file`,
			`multi.conflist:6:5: error: network "nobinary" in `+rig.ChildDir+`/nobinary.conflist: plugin nosuch: there is no such binary`,
			`multi.conflist:7:29: error: networks[4].mac:`,
			`multi.conflist:8:5: error: network "nested" in `+rig.ChildDir+`/nested.conflist: a child cannot be of type cnimux`,
			`torn.conflist:2:13: error: not valid JSON`,
			`token.conflist:2:53: error: reading the Nomad token`,
			"6 files: 8 errors")
		h.Equal("findings in JSON", len(ctlJSON[struct{ Findings []struct{ Line int } }](h, "validate").Findings), strings.Count(out, "\n"))
	})
}

func TestValidateWarnsOfTraps(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		outer := func(version, name, keys string) string {
			return fmt.Sprintf(`{"cniVersion": %q, "name": %q, "plugins": [{"type": "cnimux", %s}]}`, version, name, keys)
		}
		const declared = `"capabilities": {"portMappings": true}, `
		const sound = declared + `"networks": ["nomad-bridge"]`
		h.Network("wide", bridge(1, `"ipam": {"type": "host-local", "subnet": "172.26.0.0/16"}`))
		h.Write(rig.ConfDir+"/secret.conf", `{"cniVersion": "1.0.0", "name": "secret", "type": "bridge"}`)
		for _, test := range []struct{ file, content, want string }{
			{"a.conflist", "// hello\n" + outer("1.0.0", "a", sound), "would stop the Nomad client from starting: save it as plain"},
			{"a.conf", outer("1.0.0", "a", sound), "would stop the Nomad client from starting: it holds a list"},
			{"a.conflist", outer("0.3.1", "a", sound), "has no CHECK"},
			{"a.conflist", outer("1.1.0", "a", sound), "fails on older Nomad"},
			{"a.conflist", outer("1.0.0", "Multi", sound), `call it "multi"`},
			{"a.conflist", outer("1.0.0", "a", `"networks": ["nomad-bridge"]`), "portMappings is not declared"},
			{"a.conflist", outer("1.0.0", "a", declared+`"networks": ["wide"]`), "no network declares portMappings"},
			{"a.conflist", outer("1.0.0", "a", sound+`, "selectable": ["wide"]`), `172.26.0.0/16 of "wide" overlaps 172.26.64.0/20`},
			{"a.conflist", outer("1.0.0", "a", sound+`, "selectable": [{"name": "sec*", "namespaces": ["prod"]}]`), `directly as "cni/secret"`},
			{"a.conflist", outer("1.0.0", "a", declared+`"networks": ["nomad-bridge", {"name": "gone", "optional": true}]`), `network "gone": no file`},
			{"a.conf", `{"cniVersion": "1.0.0", "name": "a", "type": "macvlan", "mastr": "lan0"}`, `macvlan has no "master"`},
			{"a.conf", `{"cniVersion": "1.0.0", "name": "a", "type": "ipvlan"}`, `ipvlan has no "master"`},
			{"a.conflist", outer("1.0.0", "a", sound+`, "networks": ["nomad-bridge"]`), `a.conflist:1:139: warning: "networks" is given twice`},
			{"a.conflist", outer("1.0.0", "a", declared+`"networks": [{"name": "nomad-bridge", "ips": "10.9.0.1"}]`), "host-local will refuse it"},
			{"a.conflist", outer("1.0.0", "wide", sound), `also defines "wide"`},
		} {
			path := h.Write(rig.ConfDir+"/"+test.file, test.content)
			h.Contains(h.Sh("cnimuxctl validate; rm %s", path), test.want, "0 errors, 1 warning")
		}
		portless := h.Write(rig.ConfDir+"/a.conflist", outer("1.0.0", "a", `"networks": ["wide"]`))
		h.Contains(h.Sh("cnimuxctl validate %s", portless), "note: portMappings is not declared, here or by a network", "0 errors, 0 warnings")
		misspelt := h.Write(rig.ConfDir+"/a.conflist", strings.Replace(outer("1.0.0", "a", sound), "cnimux", "cni-mux", 1))
		h.Contains(ctlFails(h, "validate"), `error: the type is "cni-mux"; did you mean "cnimux"?`)
		h.Contains(h.Sh("ln -s cnimux %s/cni-mux; cnimuxctl validate; rm %s", rig.BinDir, misspelt), `warning: the type is "cni-mux"`)
		h.Write(rig.ConfDir+"/a.json", "{")
		h.Contains(ctlFails(h, "validate"), "a.json:1:", "would stop the Nomad client")
	})
}

func TestValidateFindsThePoolsThatHostLocalRefuses(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		outer := h.Write(rig.ConfDir+"/multi.conflist", `{"cniVersion": "1.0.0", "name": "multi", "plugins": [{"type": "cnimux", "networks": ["lan"]}]}`)
		a := h.Allocation("alloc", rig.Config(`"networks": ["lan"]`))
		for ipam, want := range map[string]string{
			`"subnet": "10.1.0.1/24"`:                           "2:11: error: the subnet 10.1.0.1/24 has host bits set; write 10.1.0.0/24",
			`"ranges": [[{"subnet": "10.1.0.0/33"}]]`:           `2:24: error: "subnet" must be a prefix`,
			`"ranges": [[{"subnt": "10.1.0.0/24"}]]`:            `2:13: error: "subnet" must be a prefix`,
			`"ranges": [{"subnet": "10.1.0.0/24"}]`:             "1:75: error: host-local takes",
			`"subnt": "10.1.0.0/24"`:                            "1:75: error: host-local has no addresses to give",
			`"subnet": "fd00::/127"`:                            "2:11: error: the subnet fd00::/127 is too small",
			`"rangeStart": "10.2.0.9", "subnet": "10.1.0.0/24"`: `2:15: error: "rangeStart" is "10.2.0.9"; give an address in 10.1.0.0/24`,
			`"rangeEnd": "10.1.0", "subnet": "10.1.0.0/24"`:     `2:13: error: "rangeEnd" is "10.1.0"`,
			`"gateway": "10.2.0.1", "subnet": "10.1.0.0/24"`:    `2:12: warning: "gateway" is "10.2.0.1"`,
		} {
			h.Write(rig.ChildDir+"/lan.conf", `{"cniVersion": "1.0.0", "name": "lan", "type": "bridge", "mtu": 0, "ipam":{"type": "host-local",`+"\n"+ipam+"}}")
			for _, target := range []string{"", outer} {
				out, _ := h.Try("cnimuxctl validate %s", target)
				h.Equal("findings like "+want+" in\n"+out, strings.Count(out, "lan.conf:"+want), 1)
			}
			a.Fails("ADD", `network "lan" on eth0: plugin bridge:`)
		}
		conflist(h, `{"type": "cnimux", "networks": [{"name": "inline", "plugins": [`+bridge(1, `"ipam": {"type": "host-local", "subnet": "10.1.0.1/24"}`)+`]}]}`)
		h.Contains(ctlFails(h, "validate %s", outer), "has host bits set")
	})
}

func TestValidateLetsTheRuntimeGiveThePool(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("lan", bridge(1, `"capabilities": {"ipRanges": true}, "ipam": {"type": "host-local"}`))
		conflist(h, `{"type": "cnimux", "networks": ["lan"]}`)
		h.Contains(h.Sh("cnimuxctl validate"), "0 errors")
	})
}

func TestValidateLooksForPluginsWhereNomadDoes(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("lan", `{"type": "nosuch"}`)
		conflist(h, `{"type": "cnimux", "networks": ["lan"]}`)
		h.Contains(ctlFails(h, "validate"), "no such binary in /opt/cni/bin", "/usr/libexec/cni")
	})
}

func TestValidateWarnsOfWhatThenHappens(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Peer("lan", "lan0")
		h.Network("n1", bridge(1, plain(1)))
		a := h.Allocation("alloc", "")
		cnitool := func(verb, network string) (string, error) {
			return h.Try("NETCONFPATH=%s CNI_PATH=%s cnitool %s %s %s", rig.ConfDir, rig.BinDir, verb, network, a.Path)
		}
		succeeds := func(verb, network string) string {
			h.Helper()
			out, err := cnitool(verb, network)
			h.Equal(verb+" "+network+", with\n"+out, err, nil)
			return out
		}
		fails := func(verb string, wanted string) {
			h.Helper()
			out, err := cnitool(verb, "multi")
			h.Equal(verb+" fails", err != nil, true)
			h.Contains(out, wanted)
		}

		h.Step("a plugin before cnimux fails its CHECK", func() {
			for name, plugin := range map[string]string{"bridge": bridge(2, plain(2)), "macvlan": macvlan("lan0", plain(2))} {
				conflist(h, plugin+`, {"type": "cnimux", "networks": ["n1"]}`)
				h.Contains(h.Sh("cnimuxctl validate"), "warning: "+name+" before cnimux always fails its own CHECK")
				succeeds("add", "multi")
				fails("check", "10.1.0.")
				succeeds("del", "multi")
			}
		})
		h.Step("a sysctl that names eth0 is set on another network", func() {
			h.Network("tuned", bridge(2, plain(2)), `{"type": "tuning", "sysctl": {`+"\n"+`"net.ipv4.conf.eth0.arp_accept": "1"}}`)
			conflist(h, `{"type": "cnimux", "networks": ["tuned", "n1"]}`)
			h.Contains(h.Sh("cnimuxctl validate"), "0 warnings")
			conflist(h, `{"type": "cnimux", "networks": ["n1", "tuned"]}`)
			h.Contains(h.Sh("cnimuxctl validate"), "tuned.conflist:2:34: warning: this sysctl names eth0", "1 warning")
			succeeds("add", "multi")
			h.Equal("arp_accept", a.Sh("cat /proc/sys/net/ipv4/conf/eth[01]/arp_accept | xargs"), "1 0")
			succeeds("del", "multi")
		})
		h.Step("one subnet under two names gives an address twice", func() {
			h.Network("first", macvlan("lan0", `"ipam": {"type": "host-local", "subnet": "10.3.0.0/24", "rangeEnd": "10.3.0.63"}`))
			h.Network("second", macvlan("lan0", `"ipam": {"type": "host-local", "subnet": "10.3.0.0/24", "rangeEnd": "10.3.0.63"}`))
			conflist(h, `{"type": "cnimux", "networks": ["first"]}`)
			const other = `{"cniVersion": "1.0.0", "name": "other", "plugins": [{"type": "cnimux", "networks": [%q]}]}`
			path := h.Write(rig.ConfDir+"/other.conflist", fmt.Sprintf(other, "first"))
			h.Contains(h.Sh("cnimuxctl validate"), "0 warnings")
			h.Write(path, fmt.Sprintf(other, "second"))
			h.Contains(h.Sh("cnimuxctl validate"),
				`other.conflist:1:86: warning: "second" gives out addresses in 10.3.0.0/24, and so does "first"`, "1 warning")
			for _, network := range []string{"multi", "other"} {
				h.Contains(succeeds("add", network), "10.3.0.2/24")
				a = h.Allocation("after-"+network, "")
			}
			h.Sh("rm %s", path)
		})
		h.Step("a version that does not exist", func() {
			const file = `{"cniVersion": "1.3.0", "name": %q, "plugins": [%s]}`
			h.Write(rig.ChildDir+"/n1.conflist", fmt.Sprintf(file, "n1", bridge(1, plain(1))))
			conflist(h, `{"type": "cnimux", "networks": ["n1"]}`)
			h.Contains(h.Sh("cnimuxctl validate"), `n1.conflist:1:16: warning: CNI version "1.3.0" does not exist`)
			h.Write(rig.ConfDir+"/multi.conflist", fmt.Sprintf(file, "multi", `{"type": "cnimux", "networks": ["n1"]}`))
			h.Contains(ctlFails(h, "validate"), `multi.conflist:1:16: error: CNI version "1.3.0" does not exist`)
			fails("add", "1.3.0")
		})
	})
}
