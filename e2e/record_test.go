package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// guarded writes three networks that leave every kind of trace on the host.
func guarded(h *rig.Host) (keys string) {
	bridges(h, 4)
	h.Network("n1", bridge(1, masq, pool(1)), firewall, portmap)
	h.Network("n2", `{"type": "ptp", "ipMasq": true, "ipMasqBackend": "nftables", `+pool(2)+`}`, `{"type": "tuning", "mtu": 1400}`)
	return `"networks": ["n1", "n2", "n3"], "selectable": [{"name": "n4", "allow": ["routes"]}], ` + ports
}

func TestAnUnwritableStateFolderRefusesAdd(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", bridge(1, masq, pool(1)), spy)
		h.Sh("mkdir -p %[1]s; mount -t tmpfs -o size=64k tmpfs %[1]s", rig.StateDir)
		config := rig.Config(`"networks": ["n1"]`)
		running, a := h.Allocation("running", config), h.Allocation("alloc", config)
		before := h.Snapshot()
		running.Add()

		h.Sh("mount -o remount,ro %s", rig.StateDir)
		h.Equal("code", a.Fails("ADD", "read-only file system", "stateDir").Err.Code, 5)
		running.OK("CHECK")
		h.Sh("mount -o remount,rw %[1]s; cat /dev/zero > %[1]s/filler 2>/dev/null || true", rig.StateDir)
		a.Fails("ADD", "no space left on device", "stateDir")
		h.Equal("ADDs that reached a child", len(h.Seen("ADD")), 1)

		a.Stop()
		running.OK("CHECK")
		running.Stop()
		h.Sh("rm %s/filler", rig.StateDir)
		before.Restored()
	})
}

func TestDelGoesOnWhenTheRecordCannotBeWritten(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		bridges(h, 2)
		h.Sh("mkdir -p %[1]s; mount -t tmpfs tmpfs %[1]s", rig.StateDir)
		a := h.Allocation("alloc", config(`"networks": ["n1", "n2"]`))
		before := h.Snapshot()
		a.Add()

		h.Sh("mount -o remount,ro %s", rig.StateDir)
		log := a.Fails("DEL", "read-only file system").Log
		h.Equal("warnings", strings.Count(log, "the record is not up to date"), 1)
		empty(h, a.Namespace)

		h.Sh("mount -o remount,rw %s", rig.StateDir)
		a.Stop()
		before.Restored()
	})
}

func TestDelCopesWithADamagedRecord(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		settings := config("%s", guarded(h))
		before := h.Snapshot()
		for _, damage := range []string{
			"rm $record", ": > $record", "truncate -s 300 $record", "sed -i '2,$d' $record", "truncate -s -400 $record",
			`sed -i 's/"format":2/"format":99/; s/"attachments"/"other"/' $record`,
		} {
			for _, selection := range []string{"", `[{"name": "n4", "primary": true}]`} {
				h.Log(damage, selection)
				a := h.Allocation("alloc", settings)
				a.Args = "CNIMUX_NETWORKS=" + selection
				a.Add()
				h.Sh("record=%s; %s", recordOf(a), damage)
				a.Fails("CHECK")
				a.OK("DEL")
				empty(h, a.Namespace)
				a.Remove()
				before.Restored()
			}
		}
	})
}

func TestAddOverADamagedRecordStartsAfresh(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		a := h.Allocation("alloc", config("%s", guarded(h)))
		before := h.Snapshot()
		a.Add()
		h.Must(os.Truncate(recordOf(a), 100))
		h.Contains(a.OK("ADD").Log, "is damaged")
		a.OK("CHECK")
		a.Stop()
		before.Restored()
	})
}

func TestDelAfterTheNamespaceOrInterfaceIsGone(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		settings := config("%s", guarded(h))
		before := h.Snapshot()
		for _, test := range []struct{ script, env string }{
			{"ip netns del alloc", ""},
			{"ip netns del alloc", "CNI_NETNS="},
			{"umount /run/netns/alloc", ""},
			{"ip netns del alloc; ip netns add alloc; ip -n alloc link add eth0 type bridge", ""},
			{"ip -n alloc link del eth0; ip -n alloc link del eth1", ""},
			{"ip -n alloc address flush dev eth0", ""},
		} {
			h.Log(test)
			a := h.Allocation("alloc", settings)
			a.Add()
			h.Sh("%s", test.script)
			a.Env = strings.Fields(test.env)
			a.OK("DEL")
			before.Restored()
			if strings.Contains(test.script, "netns add") {
				h.Equal("links of the namespace that took the path", a.Links(), "[eth0]")
			}
			_, _ = h.Try("ip netns del alloc")
		}
	})
}

func TestDelWithNeitherRecordNorNamespace(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		a := h.Allocation("alloc", rig.Config(`"networks": ["nomad-bridge"], %s`, ports))
		before := h.Snapshot()
		a.Add()
		a.Remove()
		h.Must(os.Remove(recordOf(a)))
		a.OK("DEL")
		before.Restored()
	})
}

// reboot leaves what a reboot leaves: files under /var/lib.
func reboot(h *rig.Host, allocations ...*rig.Allocation) {
	for _, a := range allocations {
		h.Sh("ip netns del %[1]s; ip netns add %[1]s", a.Name)
	}
	h.Sh("nft flush ruleset; iptables -F; iptables -t nat -F; rm -rf /run/cni; mount --bind %s /proc/sys/kernel/random/boot_id",
		h.Write(rig.Scratch+"/boot_id", "00000000-0000-0000-0000-000000000001\n"))
}

func TestAddAfterAReboot(t *testing.T) {
	for name, tries := range map[string]int{"with the record": 1, "without it": 2} {
		t.Run(name, func(t *testing.T) {
			inBothModes(t, func(h *rig.Host, config configure) {
				a := h.Allocation("alloc", config("%s", guarded(h)))
				a.Args = "CNIMUX_NETWORKS=n4"
				before := h.Snapshot()
				a.Add()
				reboot(h, a)
				if tries > 1 {
					h.Must(os.Remove(recordOf(a)))
					a.Fails("ADD", "duplicate allocation")
				}
				h.Equal("addresses", len(a.Add().IPs), 4)
				a.Stop()
				before.Restored()
			})
		})
	}
}

func TestARecordFromBeforeARebootSparesTheAddressesNewOwner(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		config := rig.Config(`"networks": ["nomad-bridge"], "bridge": {"dataDir": "/run/cni"}`)
		old := h.Allocation("old", config)
		address := addresses(old.Add())
		reboot(h, old)
		h.Equal("the new allocation's address", addresses(h.Allocation("new", config).Add()), address)
		old.Stop()
		h.Contains(h.Sh("iptables -S CNI-FORWARD; ls /run/cni/nomad"), "-s 172.26.64.2/32 -j ACCEPT", "\n172.26.64.2\n")
	})
}

func TestAddRefusesToStrandARunningTask(t *testing.T) {
	for name, damage := range map[string]string{
		"with the record":  "true",
		"with none":        "rm $record",
		"with a torn one":  "truncate -s 20 $record",
		"with a newer one": `sed -i 's/"format":2/"format":3/' $record`,
	} {
		t.Run(name, func(t *testing.T) {
			inBothModes(t, func(h *rig.Host, config configure) {
				a := h.Allocation("alloc", config("%s", guarded(h)))
				before := h.Snapshot()
				a.Add()
				task := a.Serve(80)
				h.Sh("record=%s; %s", recordOf(a), damage)
				// What Nomad does when CHECK fails at a restart.
				a.Sh("ip link del eth2")
				a.Fails("CHECK")
				h.Sh("ip netns del alloc; ip netns add alloc")
				for range 3 {
					a.Fails("ADD", fmt.Sprintf("process %d still runs", task.Pid), "reschedule")
				}
				h.Equal("the task's client", h.Sh("probe dial 10.1.0.2:80"), "10.1.0.1")
				a.Stop()
				task.Stop(syscall.SIGKILL)
				before.Restored()
			})
		})
	}
}

// A crash loses the lines that were not synced, and so the news that a plugin ran.
func TestAFailedDelIsNotForgottenWithTheRecordsLastLines(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", spy, wrapped(bridge(1, pool(1)), fault(h, "DEL", refusal(100, "stuck"))))
		before := h.Snapshot()
		for _, lost := range []string{"2,$d", "3,$d"} {
			h.Write(broken, "")
			a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
			a.Add()
			h.Sh("sed -i '%s' %s", lost, recordOf(a))
			a.Remove()
			a.Fails("DEL", "stuck")
			mend(h)
			h.Contains(h.Sh("cnimuxctl gc"), "undone")
			before.Restored()
		}
	})
}

func TestAfterARebootTheRecordAnswersForNomad(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		address, _ := countingNomad(h, "web")
		h.Network("n1", bridge(1, pool(1)), fault(h, "ADD", refusal(100, "not yet")))
		mend(h)
		const keys = `"networks": ["n1"], "timeout": "8s", "nomad": {"address": %q, "meta": ["team"]}`
		a := h.Allocation("alloc", rig.Config(keys, address))
		before := h.Snapshot()
		a.Add()
		reboot(h, a)
		a.Config = rig.Config(keys, "http://127.0.0.1:1")
		h.Write(broken, "")
		a.Fails("ADD", "not yet")
		mend(h)
		a.Add()
		calls := h.Seen("ADD")
		h.Contains(calls[0].Args, "NOMAD_META_team")
		h.Equal("arguments", calls[2].Args, calls[0].Args)
		a.Stop()
		before.Restored()
	})
}
