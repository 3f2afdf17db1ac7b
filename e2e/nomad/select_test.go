//go:build nomad

package nomad

import (
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestJobsSelectThroughTheAPI(t *testing.T) {
	onBothVersions(t, func(h *rig.Host, version string) {
		s := startSite(h, cluster.Options{Version: version, Secure: true})
		s.lan.Serve(9000)
		before := h.SnapshotNetwork()
		s.h.Step("by group meta, with an address, a MAC, a name and primary", s.selectsByMeta)
		s.h.Step("by job meta, unless the group has its own", s.selectsByJobMeta)
		s.h.Step("by further network blocks", s.selectsByBlocks)
		s.h.Step("a stable address for each instance", s.keepsAddressesByMeta)
		s.h.Step("a network for one namespace", s.selectsFromProd)
		s.h.Step("nothing is left", before.Restored)
		s.h.Step("a network file added while the client runs", s.selectsANewFile)
	})
}

func (s *site) selectsByMeta() {
	alloc := s.Run(s.h.Example("jobs/select-by-meta.nomad.hcl"))
	defer alloc.Job.Stop()
	s.hasLinks(alloc, "eth1="+onBridge, "eth2="+onStorage, "lan0=10.30.0.50")
	s.advertises(alloc, "lan0")
	s.h.Contains(alloc.Sh("ip link show lan0"), "link/ether 02:00:00:00:00:50")
	s.h.Equal("source on lan", alloc.Reach(lanPeer+":9000"), "10.30.0.50")
	// lan brings a default route and is primary, but the job chose it.
	s.h.Equal("default route", alloc.Via(cluster.OutsideAddress), "eth1")
}

func (s *site) selectsByJobMeta() {
	wish := meta("cnimux.networks", "storage")
	plain := s.Run(inJob(serving("job-meta", network("cni/secured")), wish))
	own := s.Run(inJob(serving("group-meta", network("cni/secured"), meta("cnimux.networks", " lan@net5 ")), wish))
	defer stop(plain, own)
	s.hasLinks(plain, "eth0="+onBridge, "eth1="+onStorage)
	s.hasLinks(own, "eth0="+onBridge, "net5="+onLAN)
}

func (s *site) selectsByBlocks() {
	alloc := s.Run(s.h.Example("jobs/select-by-blocks.nomad.hcl"))
	defer alloc.Job.Stop()
	s.hasLinks(alloc, "eth0="+onBridge, "eth1="+onStorage, "eth2="+onLAN)
	s.advertises(alloc, "eth0")
	s.h.Equal("source on lan", alloc.Reach(lanPeer+":9000"), alloc.Addresses("eth2")[0])
}

func (s *site) keepsAddressesByMeta() {
	spec := serving("stable-meta", "count = 2", network("cni/secured"),
		meta("cnimux.networks", `[{"name": "lan", "ips": ["10.30.0.20$${NOMAD_ALLOC_INDEX}/24"]}]`))
	s.keepsAddresses(strings.Replace(spec, "attempts  = 0\nunlimited = false", `delay = "5s"`, 1))
}

// keepsAddresses runs a job of two instances, and replaces the second. Nomad may
// send the new ADD before the old DEL, so the job must allow rescheduling.
func (s *site) keepsAddresses(spec string) {
	job := s.Submit(spec)
	defer job.Stop()
	allocs := job.Running(2)
	s.hasLinks(allocs[0], "eth0="+onBridge, "eth1=10.30.0.200")
	s.hasLinks(allocs[1], "eth0="+onBridge, "eth1=10.30.0.201")
	s.Nomad("alloc stop -detach %s", allocs[1].ID)
	s.hasLinks(allocs[1].Successor(), "eth0="+onBridge, "eth1=10.30.0.201")
}

func (s *site) selectsFromProd() {
	s.Nomad("namespace apply prod")
	alloc := s.Run(serving("pay", network("cni/secured"), meta("cnimux.networks", "payments")), "-namespace=prod")
	defer alloc.Job.Stop()
	s.hasLinks(alloc, "eth0="+onBridge, "eth1="+onPayments)
}

func (s *site) selectsANewFile() {
	s.h.Network("lan2", `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.31.0.0/24"}}`, spy)
	alloc := s.Run(serving("newcomer", network("cni/secured"), meta("cnimux.networks", "lan2", "team", "blue")))
	defer alloc.Job.Stop()
	s.hasLinks(alloc, "eth0="+onBridge, "eth1=10.31.0.")
	s.h.Contains(s.h.Read(rig.FaultLog), "NOMAD_META_team=blue")
	s.h.Lacks(s.h.Sh("cat %s; find %s -type f | xargs cat", rig.FaultLog, rig.StateDir), strings.TrimSpace(s.h.Read(tokenFile)))
}

// Nomad 1.6.3 has no cni block.
func TestJobsSelectByCNIArgs(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		outer(h, "offline", `"networks": ["storage"], "selectable": [{"name": "lan"}]`)
		s := startSite(h, cluster.Options{Secure: true})
		before := h.SnapshotNetwork()

		s.h.Step("by name, with an interface", func() {
			alloc := s.Run(h.Example("jobs/select-by-args.nomad.hcl"))
			defer alloc.Job.Stop()
			s.hasLinks(alloc, "data0="+onStorage, "eth0="+onBridge, "eth1="+onLAN)
			s.advertises(alloc, "eth0")
		})
		s.h.Step("with no access to the API", func() {
			alloc := s.serve("offline", network("cni/offline", cniArgs("CNIMUX_NETWORKS", "lan")))
			defer alloc.Job.Stop()
			s.hasLinks(alloc, "eth0="+onStorage, "eth1="+onLAN)
		})
		s.h.Step("arguments win over meta, and meta over blocks", func() {
			others := []string{network("cni/storage"), meta("cnimux.networks", "lan@meta0")}
			args := s.Run(serving("args", network("cni/secured", cniArgs("CNIMUX_NETWORKS", "lan@args0")), others[0], others[1]))
			noArgs := s.Run(serving("no-args", network("cni/secured"), others[0], others[1]))
			defer stop(args, noArgs)
			s.hasLinks(args, "args0="+onLAN, "eth0="+onBridge)
			s.hasLinks(noArgs, "eth0="+onBridge, "meta0="+onLAN)
		})
		s.h.Step("a stable address for each instance", func() {
			s.keepsAddresses(h.Example("jobs/stable-address.nomad.hcl"))
		})
		s.h.Step("nothing is left", before.Restored)
	})
}

func TestAFurtherBlockSpeaksForItsNetworkAlone(t *testing.T) {
	rig.Run(t, func(h *rig.Host) {
		h.Network("base", `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.50.0.0/24"}}`, spy)
		h.Network("extra", `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.51.0.0/24"}}`, spy)
		outer(h, "blocks", `"networks": ["base"], "nomad": {},
			"selectable": [{"name": "extra", "allow": ["ips", "args"]}, {"name": "nomad-bridge"}]`)
		s := startSite(h, cluster.Options{})

		// Nomad merges every block's arguments into the one CNI_ARGS.
		s.h.Step("its arguments", func() {
			alloc := s.Run(serving("arguments", network("cni/blocks"),
				network("cni/extra", cniArgs("IP", "10.51.0.7${NOMAD_ALLOC_INDEX}", "COLOUR", "red"))))
			s.hasLinks(alloc, "eth0=10.50.0.", "eth1=10.51.0.70")
			h.Contains(strings.Join(argsSeen(h, "extra"), ";"), "COLOUR=red")
			h.Lacks(strings.Join(argsSeen(h, "base"), ";"), "COLOUR", "IP=")
		})
		s.h.Step("the first block's arguments", func() {
			alloc := s.Run(serving("first", network("cni/blocks", cniArgs("IP", "10.50.0.60", "SHAPE", "round")),
				network("cni/extra")))
			s.hasLinks(alloc, "eth0=10.50.0.60", "eth1=10.51.0.")
			h.Contains(strings.Join(argsSeen(h, "base"), ";"), "SHAPE=round")
			h.Contains(strings.Join(argsSeen(h, "extra"), ";"), "SHAPE=round")
		})
		s.h.Step("mode bridge", func() {
			alloc := s.serve("bridged", network("cni/blocks", mappedPort), network("bridge"))
			s.hasLinks(alloc, "eth0=10.50.0.", "eth1="+onBridge)
			h.Equal("client of the mapped port", s.client.Outside.Reach(alloc.Port("app")), cluster.OutsideAddress)
		})
	})
}
