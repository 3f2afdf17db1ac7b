package ipam

import (
	"context"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cnimux/cnimux/internal/cniproto"
	"github.com/cnimux/cnimux/internal/ipam/link"
	"github.com/cnimux/cnimux/internal/nomad"
	"github.com/cnimux/cnimux/pkg/config"
)

const (
	// optionalLimit bounds a request that ADD can do without.
	optionalLimit = time.Second
	// maxInFlight is how long a request may be under way. Nomad's agents drop a silent connection well before.
	maxInFlight = 10 * time.Minute
	// window is how many addresses are looked at in one request.
	window = 64
	// maxAnswered is how many addresses one ADD passes over before it suspects the link.
	maxAnswered = 256
)

// adder makes one claim.
type adder struct {
	cfg      *Config
	ledger   ledger
	note     *note
	link     *link.Link // nil asks nothing
	cluster  cluster
	nodeID   string
	doubt    bool          // a write got no answer
	handover time.Duration // how long to wait for a holder that is on its way out
}

func newAdder(cfg *Config, l ledger, h holder, settings *config.Nomad) *adder {
	h.Claim = cryptorand.Text()
	n := &note{Format: noteFormat, holder: h, Pool: cfg.Pool, Nomad: settings, file: l.path(attached, h)}
	// A task that ignores its signal is killed after 5 s, unless the job says otherwise.
	return &adder{cfg: cfg, ledger: l, note: n, handover: 8 * time.Second}
}

// add returns one address from each set: those that the attachment has, if they still serve.
func (a *adder) add(ctx context.Context) ([]netip.Addr, error) {
	unlock, err := a.ledger.lock(ctx, a.note.holder)
	if err != nil {
		return nil, err
	}
	defer unlock()
	earlier, err := a.ledger.open(a.note.holder)
	if err != nil {
		return nil, err
	}
	if earlier != nil && a.cfg.fits(earlier.Pool, earlier.Held) && !a.revoked(ctx, earlier) {
		return earlier.Held, a.repeat(ctx, earlier)
	}
	client, err := nomad.Connect(a.note.Nomad)
	if err != nil {
		return nil, cniproto.Coded(types.ErrInvalidNetworkConfig, err)
	}
	defer client.Close()
	a.cluster = clusterOf(client)
	if earlier != nil {
		if err = a.ledger.retire(earlier); err != nil {
			return nil, err
		}
	}
	a.deliver(ctx) // what waits may be the very address that is needed
	if err = a.identify(ctx); err != nil {
		return nil, err
	}
	if err = a.acquire(ctx, a.cfg.sets); err != nil {
		return nil, err
	}
	a.announce(a.note.Held)
	return a.note.Held, nil
}

// revoked reports whether the servers answer at once, and say that an address
// has been freed or has failed over while the node was away.
func (a *adder) revoked(ctx context.Context, n *note) bool {
	if a.ledger.inOutage() {
		return false
	}
	client, err := nomad.Connect(a.note.Nomad)
	if err != nil {
		return false
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, optionalLimit)
	defer cancel()
	for _, address := range n.Held {
		l, err := cluster{client, client.Variables(0)}.lease(ctx, n.Pool, address)
		if a.ledger.noteOutage(errors.Is(err, nomad.ErrUnavailable)); err != nil {
			return false
		}
		if l == nil || l.state != unreadable && (l.Claim != n.Claim || l.state != held) {
			return true
		}
	}
	return false
}

// repeat keeps the addresses of an earlier ADD, as after a reboot.
func (a *adder) repeat(ctx context.Context, n *note) error {
	for _, address := range n.Held {
		answer, err := a.link.Probe(ctx, address)
		if err != nil {
			return err
		}
		if answer == link.Answered {
			return tryAgain(fmt.Sprintf("%s is this container's, but another machine on the link answers for it; "+
				"stop that one", address))
		}
	}
	if err := a.ledger.move(n, attached); err != nil {
		return err
	}
	n.Netns, n.Nomad = a.note.Netns, a.note.Nomad
	_ = n.save() // on a full disk, the old note still serves
	a.announce(n.Held)
	return nil
}

// announce leaves it to the main plugin when the address is new and the link
// has not been brought up for a probe, since that takes longer than the lease.
func (a *adder) announce(addresses []netip.Addr) {
	requested := slices.ContainsFunc(a.cfg.sets, func(set rangeSet) bool { return set.requested.IsValid() })
	if a.cfg.Probe > 0 || a.cfg.Sticky || requested {
		a.link.Announce(addresses)
	}
}

// deliver gives the releases that wait a moment, and leaves the rest for later.
func (a *adder) deliver(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, optionalLimit)
	defer cancel()
	c := &courier{ledger: a.ledger, current: a.note.Nomad}
	defer c.close()
	_, _ = c.deliverAll(ctx)
}

var allocationID = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// lookUp returns nil for a container that is no allocation.
func (c cluster) lookUp(ctx context.Context, container string) (*nomad.Allocation, error) {
	if !allocationID.MatchString(container) {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, retryLimit)
	defer cancel()
	alloc, err := c.Allocation(ctx, container)
	if errors.Is(err, nomad.ErrNoAllocation) {
		return nil, nil
	}
	return alloc, err
}

// identify says who the holder is. CNI_ARGS would not do: a job can forge them.
func (a *adder) identify(ctx context.Context) error {
	alloc, err := a.cluster.lookUp(ctx, a.note.Container)
	if err != nil {
		return err
	}
	if alloc != nil && alloc.Canary && a.cfg.Sticky {
		return refusal(fmt.Sprintf("a canary cannot have a sticky address on network %q, "+
			"since the allocation that it would replace still runs and holds it; "+
			"set canary = 0 in the job's update block", a.cfg.Network))
	}
	a.describe(alloc)
	return nil
}

func (a *adder) describe(alloc *nomad.Allocation) {
	n := a.note
	if alloc == nil {
		n.Node, _ = os.Hostname()
		return
	}
	n.Node, n.Namespace, n.Job, a.nodeID = alloc.NodeName, alloc.Namespace, alloc.JobID, alloc.NodeID
	if !a.cfg.Sticky || alloc.Canary {
		return
	}
	others := slices.Concat(a.ledger.notes(attached), a.ledger.notes(imported))
	hasInstance := func(other *note) bool {
		return other.Container == n.Container && other.Interface != n.Interface && other.Instance == n.Instance
	}
	for repeat := 0; ; repeat++ {
		n.Instance = instanceOf(alloc.Workload, n.Network, repeat)
		if !slices.ContainsFunc(others, hasInstance) {
			return
		}
	}
}

// acquire leases an address from each set, or none.
func (a *adder) acquire(ctx context.Context, sets []rangeSet) error {
	n := a.note
	addresses, err := a.leaseAll(ctx, sets)
	if !a.doubt {
		n.DoubtUntil = time.Time{}
	}
	if err == nil {
		n.Held = addresses
		if err = n.save(); err == nil {
			return nil
		}
		n.Held = nil
	}
	if len(n.Tried) == 0 {
		_ = os.Remove(n.file)
		return err
	}
	_ = n.save() // the last one names every address too
	if a.ledger.move(n, releasing) == nil && !errors.Is(err, nomad.ErrUnavailable) {
		a.deliver(context.WithoutCancel(ctx))
	}
	return err
}

func (a *adder) leaseAll(ctx context.Context, sets []rangeSet) ([]netip.Addr, error) {
	pointer, err := a.readPointer(ctx)
	if err != nil {
		return nil, err
	}
	var addresses []netip.Addr
	for _, set := range sets {
		address, err := a.leaseParticular(ctx, set, pointer)
		if err == nil && !address.IsValid() {
			address, err = a.leaseAny(ctx, set)
		}
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, address)
	}
	return addresses, a.writePointer(ctx, pointer, addresses)
}

// leaseAny leases a free address. It looks at a small window, so that its cost
// does not grow with the pool, and lists the whole only when that fails.
func (a *adder) leaseAny(ctx context.Context, set rangeSet) (netip.Addr, error) {
	random := rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))
	var answered []netip.Addr
	reclaimed := false
	for misses := 0; len(answered) < maxAnswered; {
		const windows = 3
		whole := misses >= windows
		candidates, listing, err := a.listCandidates(ctx, set, whole, random)
		if err != nil {
			return netip.Addr{}, err
		}
		leased := addressesIn(listing, a.cfg.Pool)
		address, found := candidates.choose(slices.Concat(leased, answered), random)
		switch {
		case !found && !whole:
			misses++
			continue
		case !found && !reclaimed:
			a.reclaim(ctx, set, leased, random)
			reclaimed = true
			continue
		case !found:
			return netip.Addr{}, a.poolFull(set, len(answered))
		}
		answer, err := a.link.Probe(ctx, address)
		if answer == link.Answered {
			answered = append(answered, address)
			continue
		}
		if err == nil {
			err = a.claim(ctx, set, address, nil)
		}
		if !isConflict(err) {
			return address, err
		}
		misses++
	}
	return netip.Addr{}, refusal(fmt.Sprintf(`%d free addresses of pool %q in a row answer on the link; `+
		`if a router there does proxy ARP, turn that off or set "probe": "0s"`, maxAnswered, a.cfg.Pool))
}

func (a *adder) listCandidates(
	ctx context.Context, set rangeSet, whole bool, random *rand.Rand,
) (spans, nomad.Listing, error) {
	if whole {
		listing, err := a.cluster.store.List(ctx, poolPath(a.cfg.Pool))
		return set.usable, listing, err
	}
	candidates := set.usable.stretch(window, random)
	listing, err := a.cluster.store.Page(ctx, leasePath(a.cfg.Pool, candidates[0].first), window)
	return candidates, listing, err
}

// reclaim collects among a sample of a full pool's leases, for the cluster in which nobody runs gc.
func (a *adder) reclaim(ctx context.Context, set rangeSet, leased []netip.Addr, random *rand.Rand) {
	ctx, cancel := context.WithTimeout(ctx, 2*optionalLimit)
	defer cancel()
	leased = slices.DeleteFunc(leased, func(address netip.Addr) bool { return !set.usable.contains(address) })
	random.Shuffle(len(leased), func(i, j int) { leased[i], leased[j] = leased[j], leased[i] })
	_ = each(ctx, leased[:min(len(leased), 4*window)], nil, func(address netip.Addr) error {
		_, _, _ = a.cluster.collectOne(ctx, a.cfg.Pool, address, DefaultGrace, false)
		return nil
	})
}

func (a *adder) poolFull(set rangeSet, answered int) error {
	why := "are leased"
	if answered > 0 {
		why = fmt.Sprintf("are leased, but for %d that other machines on the link answer for", answered)
	}
	return tryAgain(fmt.Sprintf("pool %q is full: all %d addresses in %s %s; "+
		"widen the range, or see cnimuxctl ipam list and cnimuxctl ipam gc", a.cfg.Pool, set.usable.size(), set.bounds, why))
}

// claim writes a lease in place of the one given, which is nil for none.
func (a *adder) claim(ctx context.Context, set rangeSet, address netip.Addr, old *lease) error {
	n := a.note
	n.Tried = append(n.Tried, attempt{Address: address, Fresh: old == nil})
	n.DoubtUntil = time.Now().Add(maxInFlight) // in case this call is killed
	if err := n.save(); err != nil {
		n.Tried = n.Tried[:len(n.Tried)-1]
		return err
	}
	l := lease{
		holder: n.holder, address: address, state: held, keepFor: a.cfg.KeepFor,
		ranges: set.bounds.String(), size: set.usable.size().String(),
	}
	if old != nil {
		l.index = old.index
	}
	written, err := a.cluster.store.Put(ctx, leasePath(n.Pool, address), l.index, l.items())
	conflict, _ := errors.AsType[*nomad.Conflict](err)
	if conflict != nil && conflict.Current != nil && leaseOf(conflict.Current).Claim == n.Claim {
		return nil // an agent sent it twice
	}
	unanswered := errors.Is(err, nomad.ErrMayHaveLanded) || err == nil && written.Resent
	if a.doubt = a.doubt || unanswered; err != nil && !unanswered {
		n.Tried = n.Tried[:len(n.Tried)-1]
	}
	return err
}
