package audit

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cnimux/cnimux/internal/quirks"
)

// warnOfRouting notes where a key would keep a further network from changing what one alone did.
func (r *Report) warnOfRouting(u Use, members []member) {
	for i, m := range members {
		for _, advice := range routingAdvice(members, i) {
			r.add(Note, u.File, u.place(m.at...), fmt.Errorf("network %q: %w", m.Name, advice))
		}
	}
}

func routingAdvice(members []member, i int) (advice []error) {
	m := members[i]
	listed := m.at[0] == "networks"
	primary := listed && i == max(0, slices.IndexFunc(members, func(other member) bool { return other.Primary }))
	wantsDefault := quirks.BringsDefault(m.network) || m.DefaultRoute != nil && *m.DefaultRoute
	routed := len(members) > 1 || m.HostAccess || m.DefaultRoute != nil || len(m.Routes) > 0

	if listed && routed && quirks.ListsRoutes(m.network) && !wantsDefault && !m.StrictRoutes && !m.network.Has(quirks.SBR) {
		advice = append(advice, errors.New(
			`it lists routes but no default route, and cnimux gives its addresses one; if they must reach no more, add "strictRoutes": true`))
	}
	if primary && quirks.HiddenFromHost(m.network) && !m.HostAccess {
		advice = append(advice, errors.New(
			`the node cannot reach its addresses, so checks with address_mode = "alloc" fail; if jobs have those, add "hostAccess": true`))
	}
	if !primary && len(members) > 1 && quirks.BringsDNS(m.network) && (m.DNS == nil || *m.DNS) {
		advice = append(advice, errors.New(`its nameservers replace the node's in every task that has it; if they should not, add "dns": false to its entry`))
	}
	return advice
}
