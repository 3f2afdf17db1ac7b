package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

const toldID, toldDir = "5f3a0000-0000-4000-8000-000000000001", "/opt/nomad/data/alloc/" + toldID + "/alloc"

func TestATaskIsToldItsAddressesWhateverItLeftBehind(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Peer("lan", "lan0")
		h.Network("lan.7", macvlan("lan0", dual(1)))
		h.Network("broken", macvlan("absent0", plain(2)))
		a := h.Allocation(toldID, rig.Config(`"networks": ["lan.7", {"name": "broken", "optional": true}, "lan.7"]`))
		h.Sh("mkdir -p %s", toldDir)
		victim := h.Write("/opt/victim", "mine")
		for _, leave := range []string{"true", "ln -s /opt/victim", "ln /opt/victim", "mkfifo", "mkdir", "ln -s /opt"} {
			h.Sh("cd %s; for name in cnimux.env cnimux.json .cnimux.draft; do rm -f $name; %s $name; done", toldDir, leave)
			a.OK("ADD")
			last := a.Links()[1]
			want := fmt.Sprint(a.Addresses("eth0")[0], " 10.1.0.1 ", last, " ", a.Addresses(last)[1], " ",
				strings.Fields(a.Sh("ip -brief link show %s", last))[2])
			h.Equal("variables after "+leave, h.Sh(". %s/cnimux.env; echo $CNIMUX_IP_lan_7 $CNIMUX_GATEWAY_lan_7 "+
				"$CNIMUX_INTERFACE_lan_7_2 $CNIMUX_IP6_lan_7_2 $CNIMUX_MAC_lan_7_2", toldDir), want)
			h.Lacks(h.Sh("cat %[1]s/cnimux.env %[1]s/cnimux.json", toldDir), "broken")
			h.Equal("the victim", h.Read(victim), "mine")
			a.OK("DEL")
		}

		h.Sh("mount -t tmpfs -o size=4k tmpfs %[1]s; cat /dev/zero >%[1]s/filler 2>/dev/null || true", toldDir)
		h.Contains(a.OK("ADD").Log, "the task's files cannot be written", "no space left")
		h.Equal("files on a full disk", h.Sh("ls -A %s", toldDir), "filler")
	})
}

func TestDoctorLooksAtRunningAllocations(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 2)
		const keys = `"networks": ["n1", "n2"], "allocDir": ["/opt/nomad/data/alloc"]`
		conflist(h, `{"type": "cnimux", `+keys+`}`)
		a, gone := h.Allocation(toldID, rig.Config(keys)), h.Allocation("gone", rig.Config(keys))
		a.OK("ADD")
		gone.OK("ADD")
		gone.Remove()
		h.Contains(ctlFails(h, "doctor"), "FAIL  allocDir of multi", toldID+" is not in", "1 running, 1 whole")
		h.Sh("mkdir -p %s; cnimuxctl doctor", toldDir)
		h.Network("stuck", wrapped(macvlan("br1", plain(3)), fault(h, "DEL", refusal(100, "stuck"))))
		h.Sh("cnimuxctl attach 5f3a stuck")
		ctlFails(h, "detach 5f3a eth2")
		h.Contains(ctlFails(h, "doctor"), "has not finished; run cnimuxctl repair "+toldID)
		mend(h)
		h.Sh("cnimuxctl repair 5f3a; cnimuxctl doctor")
		a.Sh("ip link del eth1")
		h.Contains(ctlFails(h, "doctor"), "FAIL  allocation "+toldID, `network "n2" on eth1`, "cnimuxctl repair", "1 running, 0 whole")
		a.Stop()
		h.Contains(h.Sh("cnimuxctl doctor"), "0 running")
	})
}

func TestARepeatKeepsItsVariablesWhileOthersComeAndGo(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		bridges(h, 1)
		h.Peer("lan", "lan0")
		h.Network("a", macvlan("lan0", plain(2)))
		h.Network("a_2", macvlan("lan0", plain(3)))
		const keys = `"networks": ["n1", "a", "a"]`
		conflist(h, `{"type": "cnimux", `+keys+`}`)
		h.Sh("mkdir -p %s", toldDir)
		h.Allocation(toldID, rig.Config(keys)).OK("ADD")
		for _, step := range [][2]string{
			{"detach 5f3a eth1", "n1=eth0 a_2=eth2"},
			{"attach 5f3a a_2@data0", "n1=eth0 a_2=eth2 a_2_2=data0"},
			{"detach 5f3a eth2", "n1=eth0 a_2_2=data0"},
		} {
			h.Sh("cnimuxctl %s", step[0])
			h.Equal("after "+step[0], h.Sh("sed -n s/CNIMUX_INTERFACE_//p %s/cnimux.env | xargs", toldDir), step[1])
		}
		h.Equal("who has the first's address", eventsOf(h, "--address 10.2.0.2 --since 0s"), "")
		h.Equal("who has the last's", eventsOf(h, "--address 10.3.0.2 --since 0s"), "attach "+toldID+" ok")
	})
}
