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
