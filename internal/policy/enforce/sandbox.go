package enforce

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/cnimux/cnimux/internal/attach/endpoint"
	"github.com/cnimux/cnimux/internal/attach/record"
	"github.com/cnimux/cnimux/internal/cluster/endpoints"
	"github.com/cnimux/cnimux/internal/linux/nft"
	"github.com/cnimux/cnimux/internal/linux/sandbox"
	"github.com/cnimux/cnimux/internal/policy/rules"
	"github.com/cnimux/cnimux/pkg/config"
)

// Input returns what the rules of a record with a Policy follow from, but for the View and the node's own addresses.
// With a mistake in the job's meta it returns the error too, and the direction at fault admits nothing.
func (c *Cluster) Input(rec *record.Record) (rules.Input, error) {
	meta, err := rules.ParseMeta(rec.Policy.Meta)
	in := rules.Input{
		Settings: rules.SettingsOf(rec.Policy.Settings), Policies: c.Policies, Meta: meta, Mapped: mappedPorts(rec), Nodes: c.Nodes,
		Self: new(endpoint.Of(rec, rec.Workload, config.Cilium{})),
	}
	// The agent may not have seen its networks yet, or they may have been deleted since.
	var networks []config.Network
	for _, a := range rec.Attachments {
		if networks = append(networks, a.Network); a.Cilium {
			in.Exempt = append(in.Exempt, a.Interface)
		}
	}
	in.Ranges = Ranges(networks, c.Ranges...)
	return in, err
}

// mappedPorts returns the ports inside the sandbox to which the runtime has had the node's mapped.
func mappedPorts(rec *record.Record) (ports []rules.Ports) {
	var mappings []struct {
		ContainerPort uint16
		Protocol      string
	}
	_ = json.Unmarshal(rec.RuntimeConfig["portMappings"], &mappings) // what cannot be read opens nothing
	protocols := map[string]rules.Protocol{"": rules.TCP, "tcp": rules.TCP, "udp": rules.UDP, "sctp": rules.SCTP}
	for _, m := range mappings {
		if protocol, known := protocols[strings.ToLower(m.Protocol)]; known && m.ContainerPort != 0 {
			ports = append(ports, rules.Ports{Protocol: protocol, First: m.ContainerPort, Last: m.ContainerPort})
		}
	}
	// Nomad gives a group as many as it asks for, and each range is a rule.
	slices.SortFunc(ports, func(a, b rules.Ports) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.First, b.First))
	})
	var joined []rules.Ports
	for _, p := range ports {
		if last := len(joined) - 1; last >= 0 && joined[last].Protocol == p.Protocol && p.First-joined[last].Last <= 1 {
			joined[last].Last = p.Last
		} else {
			joined = append(joined, p)
		}
	}
	return joined
}

// Writers is how many sandboxes are written side by side. The kernel makes each wait for some milliseconds, all at once.
const Writers = 32

// Tables are the two that a sandbox has.
type Tables struct{ filter, sources nft.Table }

// TablesFor returns those of a sandbox as it is now.
func TablesFor(ns *sandbox.Sandbox, in rules.Input, set *rules.Set) (*Tables, error) {
	sources, err := sourcesFor(ns, in)
	return &Tables{filter: set.Table(), sources: sources}, err
}

// sourcesFor returns the table that judges frames, which has no name if the kernel cannot have it.
func sourcesFor(ns *sandbox.Sandbox, in rules.Input) (nft.Table, error) {
	if !ChecksFrames() {
		return nft.Table{}, nil
	}
	links, err := linksOf(ns, in.Self.Addresses, in.Exempt)
	return sourceTable(links, in.Audit), err
}

// Write gives a sandbox the tables, and reports whether it had to. Last, if it is not nil, is taken to be what
// the sandbox has. The caller holds the Lock.
func (t *Tables) Write(ns *sandbox.Sandbox, last *Tables) (changed bool, err error) {
	kernel := nft.Namespace(ns.Fd())
	write := func(last, table nft.Table) {
		if table.Name != "" {
			wrote, failed := kernel.Update(last, table)
			changed, err = changed || wrote, cmp.Or(err, failed)
		}
	}
	last = cmp.Or(last, &Tables{})
	write(last.filter, t.filter)
	write(last.sources, t.sources)
	return changed, lacksNftables(err)
}

// Remove takes policy out of a sandbox.
func Remove(ns *sandbox.Sandbox) error {
	kernel := nft.Namespace(ns.Fd())
	return errors.Join(kernel.Remove(nft.Table{Name: rules.TableName}), kernel.Remove(sourceTable(nil, false)))
}

// ReadDrops returns what a sandbox has dropped, or under audit would have.
func ReadDrops(ns *sandbox.Sandbox) (rules.Drops, error) {
	drops, err := rules.ReadDrops(nft.Namespace(ns.Fd()))
	frames, _ := nft.Namespace(ns.Fd()).Counts(sourceTable(nil, false)) // an older kernel has no such table
	drops.Forged += frames.Chains[rules.Forgeries]
	return drops, err
}

// Inspect returns the rules that a record's sandbox is to have, and what it has dropped. With policy off there, they are nil.
func Inspect(store record.Store, rec *record.Record) (*rules.Set, rules.Drops, error) {
	if rec.Policy == nil {
		return nil, rules.Drops{}, nil
	}
	_, in, err := inputOnDisk(store, rec, true)
	if err != nil {
		return nil, rules.Drops{}, err
	}
	set, err := rules.Compile(in)
	ns := rec.Namespace.Find("", rec.MACs())
	if ns == nil {
		return set, rules.Drops{}, err
	}
	defer ns.Close()
	drops, unread := ReadDrops(ns)
	return set, drops, cmp.Or(err, unread)
}

// Allows reports whether an allocation may send to an address that is no allocation's.
func Allows(store record.Store, rec *record.Record, to netip.AddrPort, udp bool) bool {
	if rec.Policy == nil {
		return true
	}
	_, in, err := inputOnDisk(store, rec, false)
	if err != nil {
		return false
	}
	packet := rules.Packet{Direction: rules.Egress, Peer: to.Addr(), Protocol: rules.TCP, Port: to.Port()}
	if udp {
		packet.Protocol = rules.UDP
	}
	set, _ := rules.Compile(in) // past a limit it admits nothing
	return set.Verdict(packet).Allowed
}

// inputOnDisk is Input as the node's files have it. Without peers it spares reading the endpoints, and none is known.
func inputOnDisk(store record.Store, rec *record.Record, peers bool) (c *Cluster, in rules.Input, err error) {
	if c, err = Load(string(store)); err != nil {
		return nil, in, err
	}
	in, _ = c.Input(rec) // ADD has refused a mistake, and the agent reports one in a job that it found running
	if in.Host, err = HostAddresses(); err == nil && peers {
		in.View, err = readView(store).seenBy(store, in.Self)
	}
	return c, in, err
}

// Try says why the kernel would not take a sandbox's rules, if it would not.
func Try() error {
	ns, err := sandbox.Throwaway()
	if err != nil {
		return err
	}
	defer ns.Close()
	set, _ := rules.Compile(rules.Input{Settings: rules.Settings{Default: config.PolicyNamespace}, Self: &endpoints.Endpoint{}})
	tables := Tables{filter: set.Table()}
	if ChecksFrames() {
		tables.sources = sourceTable([]link{{name: "lo", mac: make([]byte, 6)}}, false)
	}
	_, err = tables.Write(ns, nil)
	return err
}
