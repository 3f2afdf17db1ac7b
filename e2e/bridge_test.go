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

// bridgeMode leases an address as Nomad's mode = "bridge" does, with its pool in dataDir.
func bridgeMode(h *rig.Host, verb, id, dataDir string) {
	h.Helper()
	h.Write(rig.Scratch+"/nomad/nomad.conflist", fmt.Sprintf(`{"cniVersion": "0.4.0", "name": "nomad", "plugins": [
		{"type": "bridge", "bridge": "nomad", "ipMasq": true, "isGateway": true, "forceAddress": true,
			"ipam": {"type": "host-local", "ranges": [[{"subnet": "172.26.64.0/20"}]], "dataDir": %q}},
		{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"}]}`, dataDir))
	h.Sh("CNI_PATH=%s NETCONFPATH=%s/nomad cnitool %s nomad /run/netns/%s", rig.BinDir, rig.Scratch, verb, id)
}

const oldDataDir, newDataDir = "/var/lib/cni/networks", "/var/run/cni"

func TestNomadBridgeAndBridgeModeNeverShareAnAddress(t *testing.T) {
	for name, test := range map[string]struct{ dataDir, args string }{
		"before 1.9.4":     {oldDataDir, ""},
		"1.9.4 and later":  {newDataDir, "NOMAD_ALLOC_ID=x"},
		"Enterprise 1.8.8": {newDataDir, ""},
	} {
		t.Run(name, func(t *testing.T) {
			rig.Run(t, func(h *rig.Host) {
				config := rig.Config(`"networks": ["nomad-bridge"]`)
				before := h.Snapshot()
				refused := h.Allocation("refused", config)
				refused.Args = test.args + ";CNIMUX_NETWORKS=typo"
				refused.Fails("ADD", "not selectable")
				refused.Stop()

				var ours []*rig.Allocation
				for i := range 2 {
					a, theirs := h.Allocation(fmt.Sprint("ours", i), config), h.Namespace(fmt.Sprint("theirs", i))
					a.Args, ours = test.args, append(ours, a)
					a.Add()
					bridgeMode(h, "add", theirs.Name, test.dataDir)
					h.Equal("addresses", append(a.Addresses("eth0"), theirs.Addresses("eth0")...), fmt.Sprintf("[172.26.64.%d 172.26.64.%d]", 2*i+2, 2*i+3))
				}
				thief := h.Allocation("thief", config)
				thief.Args = test.args + ";IP=172.26.64.3"
				thief.Fails("ADD", "172.26.64.3 is leased to another allocation")
				thief.Args = test.args + ";IP=172.26.64.99"
				h.Equal("an address that was asked for", addresses(thief.Add()), "[eth0 172.26.64.99]")
				thief.Stop()
				for i, a := range ours {
					a.OK("CHECK")
					a.Stop()
					bridgeMode(h, "del", fmt.Sprint("theirs", i), test.dataDir)
				}
				before.Restored()
			})
		})
	}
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
