package rig

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// inventory lists what an attachment could leave on a host. It passes over
// bridges, which the plugins keep for the next allocation.
const inventory = `
ip -o -d link | grep -v ' bridge forward_delay' | sed 's/^[0-9]*: /link /; s/[@:].*//'
ip -4 rule; ip -6 rule
{ iptables-save; ip6tables-save; } 2>/dev/null | grep -E '^(-A|:CNI)' | sed 's/ \[[0-9:]*\]$//'
nft list tables | grep cni | while read -r table; do nft list $table; done | grep -E '[0-9]\.[0-9]+\.[0-9]|[0-9a-f]:[0-9a-f:]*:' || true
find /var/lib/cni /run/cni ` + tempDir + ` ! -type d ! -path '*/journal/*.jsonl' ! -name lock ! -name 'last_reserved_ip.*' 2>/dev/null || true
`

const processes = `grep -L '^State:.[ZX]' /proc/[0-9]*/status 2>/dev/null | xargs sed -n 's/^Name:./process /p' 2>/dev/null || true`

// shared matches what the reference plugins and Nomad set up once for all
// allocations and never remove, and the programs that take the inventory.
var shared = regexp.MustCompile(`^:CNI-(FORWARD|ADMIN|HOSTPORT-\w+) ` +
	`|-j (CNI-FORWARD|CNI-ADMIN|NOMAD-ADMIN|CNI-HOSTPORT-(DNAT|MASQ))$` +
	`|^-A (CNI-HOSTPORT-(MASQ|SETMARK)|NOMAD-ADMIN) ` +
	`|^\s*ip6? daddr (224\.0\.0\.0/4|ff00::/8) return` +
	`|^process (sh|grep|xargs|sed)$`)

// Snapshot is the host's links, routing rules, iptables and nftables rules,
// leases, records and temporary files at one moment.
type Snapshot struct {
	host   *Host
	script string
	lines  []string
}

// Snapshot takes stock of the host, processes included.
func (h *Host) Snapshot() *Snapshot { return h.snapshot(inventory + processes) }

// SnapshotNetwork leaves out processes, for a host on which Nomad starts its own.
func (h *Host) SnapshotNetwork() *Snapshot { return h.snapshot(inventory) }

func (h *Host) snapshot(script string) *Snapshot {
	h.Helper()
	lines := slices.DeleteFunc(strings.Split(h.Sh("%s", script), "\n"), shared.MatchString)
	return &Snapshot{host: h, script: script, lines: lines}
}

// Diff returns what the host has gained (+) and lost (-) since the snapshot.
func (s *Snapshot) Diff() []string {
	s.host.Helper()
	var diff []string
	lost := slices.Clone(s.lines)
	for _, line := range s.host.snapshot(s.script).lines {
		if i := slices.Index(lost, line); i >= 0 {
			lost = slices.Delete(lost, i, i+1)
		} else {
			diff = append(diff, "+ "+line)
		}
	}
	for _, line := range lost {
		diff = append(diff, "- "+line)
	}
	return diff
}

// Restored ends the test unless the host is back as it was. It allows time,
// because the kernel frees a removed namespace's links in the background.
func (s *Snapshot) Restored() {
	s.host.Helper()
	s.host.Eventually("the host to be as it was", 20*time.Second, func() error {
		if diff := s.Diff(); diff != nil {
			return fmt.Errorf("\n%s", strings.Join(diff, "\n"))
		}
		return nil
	})
}
