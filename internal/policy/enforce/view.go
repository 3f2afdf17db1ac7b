package enforce

import (
	"time"

	"github.com/cnimux/cnimux/internal/attach/endpoint"
	"github.com/cnimux/cnimux/internal/attach/record"
	"github.com/cnimux/cnimux/internal/cluster/endpoints"
	"github.com/cnimux/cnimux/internal/linux/wait"
	"github.com/cnimux/cnimux/pkg/config"
)

// savedView is the endpoints that the agent had last saved, or why they could not be read.
type savedView struct {
	saved time.Time
	view  *endpoints.View
	err   error
}

func readView(store record.Store) savedView {
	s := savedView{saved: endpoints.Saved(string(store))}
	s.err = wait.Guard(func() (err error) {
		s.view, err = endpoints.Load(string(store))
		return err
	})
	return s
}

// current reports whether the agent has saved no other since.
func (s savedView) current(store record.Store) bool {
	return s.saved.Equal(endpoints.Saved(string(store)))
}

// seenBy returns the view with an allocation in it. The node's other ones come from their records if the agent has not
// been running since, as after a reboot, where the same addresses go to other allocations.
func (s savedView) seenBy(store record.Store, self *endpoints.Endpoint) (*endpoints.View, error) {
	if s.err != nil || agentRuns() {
		return s.view.With(*self), s.err
	}
	all := []endpoints.Endpoint{*self}
	for _, e := range s.view.All() {
		if e.NodeID != self.NodeID {
			all = append(all, *e)
		}
	}
	for rec := range store.Others(record.Key{}) {
		if rec.Workload != nil && rec.Workload.AllocID != self.Alloc && rec.State == record.Ready && rec.Namespace.AtItsPath() {
			all = append(all, endpoint.Of(rec, rec.Workload, config.Cilium{Labels: config.LabelsNomad}))
		}
	}
	return endpoints.NewView(nil, all...), nil
}
