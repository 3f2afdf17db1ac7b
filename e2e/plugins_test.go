package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestOldReferencePlugins(t *testing.T) {
	for _, fixture := range []string{"old-plugins", "debian-plugins"} {
		t.Run(fixture, func(t *testing.T) {
			inBothModes(t, func(h *rig.Host, config configure) {
				h.Install(rig.Fixture(fixture))
				client := routedLAN(h, 2)
				h.Write(rig.ChildDir+"/lan.conflist", `{"cniVersion": "1.1.0", "name": "lan", "plugins": [`+macvlan("lan2", pool(2))+`]}`)
				h.Network("direct", `{"type": "ptp", `+masq+`, `+pool(3)+`}`, firewall)
				a := h.Allocation("alloc", config(`"networks": ["nomad-bridge", "lan", "direct"], %s`, ports))
				a.Serve(80)
				before := h.Snapshot()
				h.Equal("addresses", addresses(a.Add()), "[eth0 172.26.64.2 eth1 10.2.0.2 eth2 10.3.0.2]")
				h.Equal("default routes", a.Sh("ip route show default | cut -d' ' -f5,7 | xargs"), "eth0 100 eth1 101 eth2 102")
				h.Equal("peer", client.Reach("10.2.0.2:80"), "10.2.9.2")
				h.Equal("the mapped port's client", h.Sh("probe dial 172.26.64.1:8080"), "172.26.64.1")
				a.OK("CHECK")
				a.OK("DEL")
				before.Restored()
			})
		})
	}
}

func TestAChildIsAskedItsVersionsOnlyAfterItRefuses(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Sh("cd %s; ln -s fault fault-0.3.1; ln -s fault fault-9.0.0", rig.BinDir)
		h.Write(rig.BinDir+"/counted", fmt.Sprintf("#!/bin/sh\necho $CNI_COMMAND >> %s/counted\nexec %s/fault\n", rig.Scratch, rig.BinDir))
		h.Sh("chmod +x %s/counted", rig.BinDir)
		h.Network("n1", bridge(1, pool(1)), strings.Replace(spy, `"fault"`, `"fault-0.3.1"`, 1), `{"type": "counted"}`)
		h.Network("future", `{"type": "fault-9.0.0"}`)
		before := h.Snapshot()
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		h.Equal("addresses", addresses(a.Add()), "[eth0 10.1.0.2]")
		h.Contains(string(h.Seen("ADD")[1].Config), `"cniVersion":"0.3.1"`, `"version":"4"`)
		a.OK("DEL")
		h.Equal("calls of the plugin that did not refuse", h.Sh("xargs < %s/counted", rig.Scratch), "ADD DEL")
		a.Config = rig.Config(`"networks": ["future"]`)
		h.Equal("code", a.Fails("ADD", "it speaks CNI 9.0.0", "asks for 1.0.0", "cnimux speaks 0.1.0").Err.Code, 1)
		before.Restored()
	})
}

func TestTheBridgeExampleForPluginsWithoutFirewall(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		// Stand-ins for 0.7.x: no firewall, and nothing newer than CNI 0.3.1.
		h.Install(rig.Fixture("old-plugins"))
		h.Sh("rm %s/firewall", rig.BinDir)
		h.CopyExamples(rig.ChildDir, "cnimux.d/old-bridge.conflist")
		a := h.Allocation("alloc", rig.Config(`"networks": ["nomad-bridge"], %s`, ports))
		a.Serve(80)
		before := h.Snapshot()
		a.Fails("ADD", "plugin firewall: there is no such binary")
		a.Config = rig.Config(`"networks": ["old-bridge"], %s`, ports)
		a.Add()
		h.Equal("the mapped port's client", h.Sh("probe dial 172.26.80.1:8080"), "172.26.80.1")
		a.OK("CHECK")
		a.OK("DEL")
		before.Restored()
	})
}

func TestAChildThatIgnoresItsInterfaceNameIsRenamed(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		stubborn := func(name, version, keys string) string {
			script := fmt.Sprintf("CNI_IFNAME=%s exec %s/ptp", name, rig.BinDir)
			return fmt.Sprintf(`"cniVersion": %q, "plugins": [{"type": "fault", "on": {"ADD": %[2]q, "DEL": %[2]q, "CHECK": %[2]q}, %s, %s}`, version, script, masq, keys)
		}
		a := h.Allocation("alloc", config(`"networks": [{"name": "a", %s, %s]}, {"name": "b", %s]}], %s`,
			stubborn("tap7", "1.0.0", dual(1)), portmap, stubborn("tap8", "0.2.0", pool(2)), ports))
		quickIPv6(h, a.Namespace)
		a.Serve(80)
		before := h.Snapshot()
		h.Equal("addresses", addresses(a.Add()), "[eth0 10.1.0.2 eth0 fd00:1::2 eth1 10.2.0.2]")
		h.Equal("links", a.Links(), "[eth0 eth1]")
		h.Equal("eth0's routes", a.Sh("ip route show dev eth0 | cut -d' ' -f1-3 | xargs"), "default via 10.1.0.1 10.1.0.0/24 via 10.1.0.1 10.1.0.1 scope link")
		h.Equal("IPv6 client", h.Sh("probe dial [fd00:1::2]:80"), "fd00:1::1")
		h.Equal("the mapped port's client", h.Sh("probe dial 10.1.0.1:8080"), "10.1.0.1")
		h.Equal("eth1's client", h.Sh("probe dial 10.2.0.2:80"), "10.2.0.1")
		a.OK("CHECK")
		a.OK("DEL")
		empty(h, a.Namespace)
		before.Restored()
	})
}

func TestOneNetworkAttachedTwice(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		client := routedLAN(h, 1)
		h.Network("n1", macvlan("lan1", pool(1)))
		a := h.Allocation("alloc", config(`"networks": ["n1", "n1"]`))
		a.Serve(80)
		before := h.Snapshot()
		a.Add()
		for _, link := range []string{"eth0", "eth1"} {
			h.Equal(link+"'s peer", client.Reach(a.Addresses(link)[0]+":80"), "10.1.9.2")
		}
		a.OK("CHECK")
		a.OK("DEL")
		before.Restored()
	})
}

func TestANetworkThatCannotBeAttachedTwiceIsRefusedUpFront(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1", "n1"]`))
		for _, plugin := range []string{"ptp", "vlan", "host-device", "bandwidth"} {
			h.Network("n1", spy, `{"type": "`+plugin+`", `+pool(1)+`}`)
			a.Fails("ADD", "cannot be attached twice: plugin "+plugin)
		}
		h.Equal("calls of children", order(h, ""), "[]")
	})
}

const dhcpLeases = rig.Scratch + "/leases"

// dhcpServer serves 10.2.0.0/24 on a peer's link.
func dhcpServer(peer *rig.Namespace) {
	peer.Start("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--interface=eth0",
		"--dhcp-range=10.2.0.50,10.2.0.60,1h", "--dhcp-leasefile="+dhcpLeases)
}

func dhcpDaemon(h *rig.Host) *rig.Process {
	daemon := h.Start(rig.BinDir+"/dhcp", "daemon")
	h.Eventually("the daemon", time.Minute, func() error {
		_, err := h.Try("test -S /run/cni/dhcp.sock")
		return err
	})
	return daemon
}

func TestDHCP(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		server := h.Peer("server", "lan0", "10.2.0.1/24")
		dhcpServer(server)
		server.Serve(80)
		bridges(h, 1)
		h.Network("lan", macvlan("lan0", `"ipam": {"type": "dhcp"}`))
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1", "lan"]`))
		a.Fails("ADD", `network "lan" on eth1`, "dhcp daemon")
		h.Equal("records", h.Sh("ls -I journal %s", rig.StateDir), "")

		dhcpDaemon(h)
		before := h.Snapshot()
		a.Add()
		address := a.Reach("10.2.0.1:80")
		h.Contains(h.Read(dhcpLeases), " "+address+" ")
		h.Equal("default route", a.Via(far4), "eth0")
		a.OK("CHECK")
		a.OK("DEL")
		h.Eventually("the lease to be released", time.Minute, func() error {
			_, err := h.Try("test ! -s %s", dhcpLeases)
			return err
		})
		before.Restored()
	})
}

func TestHostDeviceComesBack(t *testing.T) {
	inBothModes(t, func(h *rig.Host, config configure) {
		h.Peer("lan", "nic0", "10.2.0.1/24").Serve(80)
		bridges(h, 1)
		h.Network("nic", `{"type": "host-device", "device": "nic0", `+pool(2)+`}`)
		h.Network("fails", fault(h, "ADD", refusal(100, "no luck")))
		a := h.Allocation("alloc", config(`"networks": ["n1", "nic"]`))
		before := h.Snapshot()
		a.Add()
		h.Equal("source", a.Reach("10.2.0.1:80"), "10.2.0.2")
		a.OK("CHECK")
		a.OK("DEL")
		before.Restored()
		for _, networks := range []string{`"nic", "fails"`, `"fails", "nic"`} {
			a.Config = config(`"networks": [%s]`, networks)
			a.Fails("ADD", "no luck")
			a.OK("DEL")
			before.Restored()
		}

		// A veth ends with its namespace, so only the lease and the record can go.
		a.Config = config(`"networks": ["nic"]`)
		a.Add()
		a.Remove()
		a.OK("DEL")
		h.Equal("what changed", before.Diff(), "[- link nic0]")
	})
}

func TestUnknownKeysAndBigNumbersReachTheChild(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		const keys = `"big":18446744073709551617,"exact":1.10,"nested":{"b":[null],"a":"é"}`
		h.Write(rig.ChildDir+"/odd.json", "\uFEFF// a comment\r\n{\"name\": \"odd\", \"type\": \"fault\", \"log\": \""+rig.FaultLog+"\", "+keys+",\r\n}")
		a := h.Allocation("alloc", rig.Config(`"networks": ["odd", {"name": "inline", "plugins": [{"type": "fault", "log": %q, %s}]}]`, rig.FaultLog, keys))
		a.Add()
		a.Stop()
		h.Equal("calls", order(h, ""), "[odd inline inline odd]")
		for _, call := range h.Seen("") {
			h.Contains(string(call.Config), `"big":18446744073709551617`, `"exact":1.10`, `"nested":{"b":[null],"a":"é"}`)
		}
	})
}

func TestTwoFlannelNetworksWithOneDataDirLeakNothing(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Sh("ln -s %s/flannel %s", rig.Fixture("old-plugins"), rig.BinDir)
		for n := 1; n <= 2; n++ {
			subnet := h.Write(fmt.Sprint(rig.Scratch, "/subnet", n),
				fmt.Sprintf("FLANNEL_NETWORK=10.%d.0.0/16\nFLANNEL_SUBNET=10.%[1]d.0.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n", n))
			h.Write(fmt.Sprintf("%s/n%d.conf", rig.ChildDir, n),
				fmt.Sprintf(`{"cniVersion": "0.3.1", "name": "n%d", "type": "flannel", "subnetFile": %q, "delegate": {"bridge": "br%[1]d"}}`, n, subnet))
		}
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1", "n2"]`))
		before := h.Snapshot()
		h.Equal("addresses", addresses(a.Add()), "[eth0 10.1.0.2 eth1 10.2.0.2]")
		a.Stop()
		before.Restored()
	})
}

func TestAChainKeepsWhatIsLeftOutOfTheResultForNomad(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("n1", fault(h, "ADD", `echo '{"interfaces": [{"name": "eth0"}, {"name": "eth0", "sandbox": "/x"}, {"name": "aux0", "sandbox": "/x"}],
			"ips": [{"address": "10.1.0.2/24", "interface": 1}, {"address": "10.2.0.2/24", "interface": 2}]}'`), spy)
		h.Equal("Nomad's addresses", addresses(h.Allocation("alloc", rig.Config(`"networks": ["n1"]`)).Add()), "[eth0 10.1.0.2]")
		h.Contains(string(h.Seen("ADD")[1].Config), "10.2.0.2/24", `{"name":"eth0"}`)
	})
}
