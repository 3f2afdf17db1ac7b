package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// These tests are of a DEL that has no record to follow, in a namespace that
// holds more than its own attachments.

// neighbour is another conflist's use of a's container and namespace.
func neighbour(a *rig.Allocation, config string, env ...string) *rig.Allocation {
	return &rig.Allocation{Namespace: a.Namespace, ID: a.ID, Config: strings.Replace(config, `"multi"`, `"other"`, 1), Env: env}
}

func TestDelAfterARefusedAddSparesWhatOthersMade(t *testing.T) {
	const elsewhere = `, "stateDir": "` + rig.Scratch + `/state"`
	for name, test := range map[string]struct{ mine, theirs string }{
		"other networks":                   {`["n1", "n2"]`, `["n3", "n4"]`},
		"the same network on that link":    {`["n1", "n2"]`, `["n2", "n3"]`},
		"the same network on another link": {`["n1", "n2"]`, `["n3", "n1"]`},
		"a record that is out of sight":    {`["n1", "n2"]`, `["n3", "n4"]` + elsewhere},
		"a network with no subnet":         {`["n1", "bare"]`, `["n3", "n4"]` + elsewhere},
	} {
		t.Run(name, func(t *testing.T) {
			rig.Run(t, func(h *rig.Host) {
				bridges(h, 4)
				h.Network("bare", `{"type": "bridge", "bridge": "br9"}`)
				a := h.Allocation("alloc", rig.Config(`"networks": %s`, test.mine))
				other := neighbour(a, rig.Config(`"networks": %s`, test.theirs), "CNI_IFNAME=eth1")
				other.Add()
				before, routes := h.Snapshot(), routing(a.Namespace)

				a.Fails("ADD", "already has an interface of that name")
				a.OK("DEL")
				h.Equal("links", a.Links(), "[eth1 eth2]")
				h.Equal("routing", routing(a.Namespace), routes)
				other.OK("CHECK")
				before.Restored()
			})
		})
	}
}

func TestDelWithNoRecordTakesOnlyItsOwnFromASharedNamespace(t *testing.T) {
	for _, damage := range []string{"rm %s", "truncate -s 300 %s"} {
		for _, mineFirst := range []bool{true, false} {
			t.Run(fmt.Sprint(damage[:2], " ", mineFirst), func(t *testing.T) {
				rig.Run(t, func(h *rig.Host) {
					bridges(h, 4)
					a := h.Allocation("alloc", rig.Config(`"networks": ["n1", "n2"]`))
					other := neighbour(a, rig.Config(`"networks": ["n3", "n4"]`), "CNI_IFNAME=net0")
					before := h.Snapshot()
					for _, one := range map[bool][]*rig.Allocation{true: {a, other}, false: {other, a}}[mineFirst] {
						one.Add()
					}
					h.Sh(damage, recordOf(a))
					for range 2 {
						a.OK("DEL")
						h.Equal("links", a.Links(), "[net0 net1]")
						h.Contains(routing(a.Namespace), "from 10.3.0.2 lookup", "from 10.4.0.2 lookup")
						h.Lacks(routing(a.Namespace), "10.1.0.", "10.2.0.")
					}
					other.OK("CHECK")
					other.OK("DEL")
					before.Restored()
				})
			})
		}
	}
}

func TestDelOfARefusedConfigBlocksNoLaterAdd(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 2)
		a := h.Allocation("alloc", "")
		a.Sh("ip link add used type bridge; ip address add 10.9.0.1/24 dev used")
		before := h.Snapshot()
		for _, link := range []string{"lo", "used", "all", "../x"} {
			a.Config = rig.Config(`"networks": ["n1", {"name": "n2", "interface": %q}]`, link)
			a.Fails("ADD", "interface")
			a.OK("DEL")
			h.Equal("links after "+link, a.Links(), "[used]")
			before.Restored()
		}
		a.Config = rig.Config(`"networks": ["n1", "n2"]`)
		a.Add()
	})
}

func TestDelNamesTheLinksThatADamagedRecordLeavesUnexplained(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 2)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1", "n2"]`))
		before := h.Snapshot()
		a.Add()
		h.Must(os.Truncate(recordOf(a), 100))
		whole := a.Config
		a.Config = rig.Config(`"networks": ["n1"]`)
		h.Contains(a.OK("DEL").Log, "no network in the config", "interface=eth1", "10.2.0.2/24")
		a.Config = whole
		a.OK("DEL")
		empty(h, a.Namespace)
		before.Restored()
	})
}
