package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func demoScript() string { return filepath.Join(rig.Root(), "examples", "demo.sh") }

func TestDemoAttachesPingsAndRemoves(t *testing.T) {
	// Built before the test host covers /opt, where Go may be installed.
	if out, err := exec.Command(filepath.Join(rig.Root(), "e2e/fixture"), "tool", "ping").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	rig.Run(t, func(h *rig.Host) {
		// A new machine has none of these.
		h.Sh(`for name in iptables ip6tables nft ping; do
			printf '#!/bin/sh\necho "used $0" >&2; exit 1\n' >%[1]s/$name; chmod +x %[1]s/$name
		done`, rig.Scratch)
		const host = "ip -br link; ip netns; cat /proc/self/mounts; find /var/lib /run /opt"
		before := h.Sh(host)

		for _, user := range []struct{ name, prefix string }{
			{"as root", ""},
			{"with no privilege", "unshare --map-user=1000 --map-group=1000"},
		} {
			h.Step(user.name, func() {
				out := h.Sh("PATH=%s:$PATH %s %s %s/cnimux", rig.Scratch, user.prefix, rig.Quote(demoScript()), rig.BinDir)
				attached, removed, _ := strings.Cut(out, "$ cnitool del")
				h.Contains(attached, `"name": "eth0"`, `"name": "eth1"`, `"address": "10.10.0.2/24"`, `"address": "10.20.0.2/24"`,
					"default via 10.10.0.1 dev eth0", "10.20.0.0/24 dev eth1", "from 10.20.0.2 lookup",
					"reply from 10.10.0.1 to 10.10.0.2", "reply from 10.20.0.1 to 10.20.0.2", "leases:  2", "records: 1")
				h.Contains(removed, "leases:  0", "records: 0")
				h.Lacks(removed, "eth0", "eth1", "10.10.", "10.20.")
				h.Lacks(out, "used "+rig.Scratch)
				h.Equal("the host after the demo", h.Sh(host), before)
			})
		}
	})
}

func TestDemoNamesTheCommandThatInstallsWhatIsMissing(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		// Empty files hide every copy of ip; the script searches the sbin folders too.
		h.Sh(`for dir in $(echo "$PATH" | tr : ' '); do [ ! -x $dir/ip ] || mount --bind %s $dir/ip; done`,
			h.Write(rig.Scratch+"/empty", ""))
		out, err := h.Try("%s %s/cnimux", rig.Quote(demoScript()), rig.BinDir)
		h.Equal("failed", err != nil, true)
		h.Equal("output", out, "demo: a program is missing; run: sudo apt-get install iproute2")
	})
}
