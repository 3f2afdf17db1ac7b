package mux

import (
	"log/slog"
	"net/netip"
	"slices"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/host"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/result"
)

// stage is what an attachment's plugins find when they get DEL. They read the
// addresses to clean up after, masquerade rules above all, from the link that
// they delete. So stand-ins replace an address, link or namespace that is gone.
type stage struct {
	ns        *sandbox.Sandbox // nil for none
	link      string
	prev      *types100.Result
	standIn   bool
	throwaway bool
	log       *slog.Logger
}

func (s *session) setStage(i int) *stage {
	a, progress := s.rec.Plan.Attachments[i], &s.rec.Progress[i]
	st := &stage{ns: s.ns, link: a.Interface, prev: progress.Result, log: s.log}
	var present *sandbox.Link
	if progress.Foreign {
		st.ns = nil
	} else if s.ns != nil {
		if progress.OwnName != "" && !s.ns.Has(a.Interface) && s.ns.Has(progress.OwnName) {
			st.link = progress.OwnName
		}
		present, _ = s.ns.Link(st.link) // if it cannot be read, the plugins will say so
	}
	if progress.Link == nil {
		s.recall(i, present)
	}
	if progress.Link == nil {
		return st
	}
	if err := st.restore(progress.Link, present); err != nil {
		s.log.Warn("plugins may leave rules behind", "error", err)
	}
	if st.prev == nil {
		st.prev = resultOf(a.Interface, st.path(), progress.Link.Addresses)
	}
	// The firewall plugin removes rules by address alone, whoever has it now.
	if s.rec.Namespace.Rebooted() || len(progress.Undone) > 0 && s.reassigned(progress.Link) {
		st.prev = nil
	}
	return st
}

// recall finds the addresses of an attachment whose ADD did not get to record
// them, and records them, in case this DEL does not get to its end either.
func (s *session) recall(i int, present *sandbox.Link) {
	a, progress := s.rec.Plan.Attachments[i], &s.rec.Progress[i]
	addresses := addressesIn(progress.Result)
	if present == nil && addresses == nil && slices.ContainsFunc(a.Network.Plugins, func(p config.Plugin) bool { return p.Masquerades }) {
		addresses = host.Masqueraded(a.Network.Name, s.rec.ContainerID)
	}
	if present == nil && addresses == nil {
		return
	}
	if progress.Link = present; present == nil {
		progress.Link = &sandbox.Link{Addresses: addresses}
	}
	if progress.Started == 0 {
		progress.Started = len(a.Network.Plugins) // the record was lost or cut short
	}
	s.note(i)
}

// reassigned reports whether another record has one of a link's addresses.
func (s *session) reassigned(link *sandbox.Link) bool {
	keys, _ := s.store.Keys()
	return slices.ContainsFunc(keys, func(key record.Key) bool {
		other, _ := s.store.Load(key)
		return other != nil && key != s.rec.Key && other.State != record.Deleting && !other.Namespace.Rebooted() &&
			slices.ContainsFunc(other.Progress, func(p record.Progress) bool {
				return p.Link != nil && slices.ContainsFunc(p.Link.Addresses, func(a netip.Prefix) bool { return link.Holds(a.Addr()) })
			})
	})
}

func resultOf(link, netns string, addresses []netip.Prefix) *types100.Result {
	r := &types100.Result{}
	for _, address := range addresses {
		r.IPs = append(r.IPs, &types100.IPConfig{Address: *sandbox.IPNet(address)})
	}
	return result.Merge(nil, netns, result.Part{Interface: link, Result: r})
}

// restore puts back what is missing of the recorded link.
func (st *stage) restore(recorded, present *sandbox.Link) (err error) {
	if st.ns == nil {
		st.throwaway = true
		if st.ns, err = sandbox.Throwaway(); err != nil {
			return err
		}
	}
	if present == nil {
		present, st.standIn = &sandbox.Link{}, true
		err = st.ns.StandIn(st.link)
	}
	for _, address := range recorded.Addresses {
		if err == nil && !present.Holds(address.Addr()) {
			err = st.ns.Assign(st.link, address)
		}
	}
	return err
}

// path is empty if there is no namespace: plugins fail on a path that is a plain file.
func (st *stage) path() string {
	if st.ns == nil {
		return ""
	}
	return st.ns.ID.Path
}

func (st *stage) rename(to string) {
	if st.ns == nil || st.link == to || !st.ns.Has(st.link) {
		return
	}
	if err := st.ns.Rename(st.link, to); err != nil {
		st.log.Warn("a plugin may not find its interface", "error", err)
		return
	}
	st.link = to
}

func (st *stage) discard() error {
	if st.ns == nil {
		return nil
	}
	return st.ns.Discard(st.link)
}

func (st *stage) clear() {
	if st.throwaway {
		st.ns.Close()
	} else if st.standIn {
		_ = st.discard() // at worst it goes with the namespace
	}
}
