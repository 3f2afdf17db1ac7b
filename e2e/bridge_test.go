package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

func TestNomadBridgeSettings(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1", "nomad-bridge"], %s,
			"bridge": {"name": "nb0", "subnet": "10.7.0.0/24", "subnetIPv6": "fd00:7::/64", "hairpin": true, "mtu": 1400, "dataDir": "/run/cni/own"}`, ports))
		quickIPv6(h, a.Namespace)
		bridges(h, 1)
		outside := h.Peer("outside", "out0", "192.0.2.2/24", "fd02::2/64")
		h.Sh("ip address add 192.0.2.1/24 dev out0; ip address add fd02::1/64 dev out0; iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
		a.Serve(80)
		before := h.Snapshot()
		a.Add()
		h.Equal("IPv4 client", outside.Reach("192.0.2.1:8080"), "192.0.2.2")
		h.Equal("IPv6 client", outside.Reach("[fd02::1]:8080"), "fd02::2")
		h.Contains(a.Sh("ip link show eth1"), "mtu 1400")
		h.Contains(h.Sh("ip -d link show master nb0; ls /run/cni/own/nomad"), "hairpin on", "10.7.0.2")
		a.OK("CHECK")
		a.OK("DEL")
		before.Restored()
	})
}

func TestNomadBridgeFindsNomadsPool(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		const older, newer, recent = "/var/lib/cni/networks/nomad", "/var/run/cni/nomad", "NOMAD_ALLOC_ID=x"
		for i, test := range []struct{ script, args, want string }{
			{"true", "", older},
			{"true", recent, newer},
			{"mkdir -p " + older, recent, older},
			{"mkdir -p " + newer, "", newer},
			{"mkdir -p " + older + " " + newer, recent, newer},
			{"mkdir -p " + older + " " + newer, "", older},
			{"mkdir -p " + older + "; touch -d 2001-01-01 " + older, recent, newer}, // left from before an upgrade and a reboot
		} {
			h.Sh("rm -rf %s %s; %s", older, newer, test.script)
			a := h.Allocation(fmt.Sprint("alloc", i), rig.Config(`"networks": ["nomad-bridge"]`))
			a.Args = test.args
			a.Add()
			h.Equal(test.script+" "+test.args, h.Sh("ls %s/172.* %s/172.* 2>/dev/null || true", older, newer), test.want+"/172.26.64.2")
			a.Stop()
		}
	})
}

func TestNomadBridgeNeverDisturbsAnotherSubnet(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Sh("ip link add nomad type bridge; ip address add 10.50.0.1/20 dev nomad; ip address add fd50::1/64 dev nomad")
		held := h.Sh("ip -br address show nomad; iptables -S")
		a := h.Allocation("alloc", rig.Config(`"networks": ["nomad-bridge"]`))
		a.Fails("ADD", `set bridge.subnet to "10.50.0.0/20"`)
		a.Config = rig.Config(`"networks": ["nomad-bridge"], "bridge": {"subnet": "10.50.0.0/20", "subnetIPv6": "fd51::/64"}`)
		a.Fails("ADD", `set bridge.subnetIPv6 to "fd50::/64"`)
		h.Equal("the bridge", h.Sh("ip -br address show nomad; iptables -S"), held)
		a.Config = rig.Config(`"networks": ["nomad-bridge"], "bridge": {"subnet": "10.50.0.0/20"}`)
		h.Equal("addresses", addresses(a.Add()), "[eth0 10.50.0.2]")
	})
}

func TestATransparentProxyIsSetUpOrRefused(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		const arg = `CONSUL_IPTABLES_CONFIG={"ConsulDNSIP":"fe80::1%eth0","ProxyUserID":"101", "ExcludeOutboundCIDRs":["10.0.0.0/8"]}`
		bridges(h, 1)
		a := h.Allocation("alloc", rig.Config(`"networks": ["n1"]`))
		a.Args = arg
		a.Fails("ADD", "transparent proxy", "nomad-bridge")
		a.Config = rig.Config(`"networks": ["n1", "nomad-bridge"]`)
		a.Fails("ADD", "plugin consul-cni: there is no such binary")
		h.Write(rig.BinDir+"/consul-cni", fmt.Sprintf("#!/bin/sh\nprintf '%%s\\n' \"$CNI_COMMAND $CNI_IFNAME $CNI_ARGS\" >> %s/consul\nexec %s/fault\n", rig.Scratch, rig.BinDir))
		h.Sh("chmod +x %s/consul-cni", rig.BinDir)
		a.Add()
		a.Args = ""
		a.Add()
		h.Equal("consul-cni's calls", strings.Split(h.Sh("cat %s/consul", rig.Scratch), "\n"),
			[]string{"ADD eth1 IgnoreUnknown=true;" + arg, "DEL eth1 IgnoreUnknown=true;" + arg})
	})
}
