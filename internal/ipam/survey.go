package ipam

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/big"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cnimux/cnimux/internal/nomad"
)

// This file is the cluster's view, for an operator on any machine.

// Progress is told how much of a long task is done. It may be nil.
type Progress func(done, total int)

func (p Progress) report(done, total int) {
	if p != nil {
		p(done, total)
	}
}

// each works on several items at once, and stops at the first error.
func each[T any](ctx context.Context, items []T, progress Progress, work func(T) error) (first error) {
	var mutex sync.Mutex
	var workers sync.WaitGroup
	next := 0
	take := func(err error) (item T, more bool) {
		mutex.Lock()
		defer mutex.Unlock()
		if first = cmp.Or(first, err, context.Cause(ctx)); first != nil || next == len(items) {
			return item, false
		}
		progress.report(next, len(items))
		next++
		return items[next-1], true
	}
	for range nomad.Workers {
		workers.Go(func() {
			for item, more := take(nil); more; {
				item, more = take(work(item))
			}
		})
	}
	workers.Wait()
	return first
}

// Holding is a lease, and what is known of its holder.
type Holding struct {
	Pool      string     `json:"pool"`
	Address   netip.Addr `json:"address"`
	Node      string     `json:"node"`
	Alloc     string     `json:"alloc"` // or another runtime's container
	Namespace string     `json:"namespace"`
	Job       string     `json:"job"`
	// State is the holder's nomad.Phase, "held" if it has none, "waiting" or "unreadable".
	State  string `json:"state"`
	Sticky bool   `json:"sticky"`
	// Action is what gc or release did, or would do: "free", or "park" for the instance.
	Action string `json:"action,omitempty"`
}

func holdingOf(l *lease, status nomad.Status) Holding {
	return Holding{
		Pool: l.pool, Address: l.address, Node: l.Node, Alloc: l.Container, Namespace: l.Namespace, Job: l.Job,
		State: cmp.Or(string(status.Phase), l.state), Sticky: l.Instance != "",
	}
}

// Survey looks at one pool, or with none, at all.
type Survey struct {
	Client   *nomad.Client
	Pool     string
	DryRun   bool
	Progress Progress
}

// list fails at once in an outage, and so spares the operator a wait for each lease.
func (s Survey) list(ctx context.Context) ([]nomad.Variable, error) {
	prefix := nomad.PrefixIPAM
	if s.Pool != "" {
		prefix = poolPath(s.Pool)
	}
	listing, err := s.Client.Variables(0).List(ctx, prefix)
	return listing.Variables, err
}

// inspect returns a nil lease if the address is free. A holder that the token may not see has no status.
func (c cluster) inspect(ctx context.Context, pool string, address netip.Addr) (*lease, nomad.Status, error) {
	l, err := c.lease(ctx, pool, address)
	if err != nil {
		return nil, nomad.Status{}, err
	}
	status, err := c.holderStatus(ctx, l)
	if errors.Is(err, nomad.ErrDenied) {
		err = nil
	}
	return l, status, err
}

// visitor returns a holding, and whether it is to be reported.
type visitor func(pool string, address netip.Addr) (Holding, bool, error)

// gather returns, in order, what visit picks among the leases.
func (s Survey) gather(ctx context.Context, all []nomad.Variable, visit visitor) ([]Holding, error) {
	var mutex sync.Mutex
	found := []Holding{}
	err := each(ctx, all, s.Progress, func(v nomad.Variable) error {
		pool, address := parseLeasePath(v.Path)
		if !address.IsValid() {
			return nil
		}
		holding, picked, err := visit(pool, address)
		if picked {
			mutex.Lock()
			defer mutex.Unlock()
			found = append(found, holding)
		}
		return err
	})
	slices.SortFunc(found, func(a, b Holding) int { return cmp.Or(cmp.Compare(a.Pool, b.Pool), a.Address.Compare(b.Address)) })
	return found, err
}

// List returns every lease.
func (s Survey) List(ctx context.Context) ([]Holding, error) {
	all, err := s.list(ctx)
	if err != nil {
		return nil, err
	}
	return s.gather(ctx, all, func(pool string, address netip.Addr) (Holding, bool, error) {
		l, status, err := clusterOf(s.Client).inspect(ctx, pool, address)
		if l == nil || err != nil {
			return Holding{}, false, err
		}
		return holdingOf(l, status), true, nil
	})
}

// Collect frees what is proven to be unused, and returns it, even with an error.
func (s Survey) Collect(ctx context.Context, grace time.Duration) ([]Holding, error) {
	all, err := s.list(ctx)
	if err != nil {
		return nil, err
	}
	c := clusterOf(s.Client)
	collected, err := s.gather(ctx, all, func(pool string, address netip.Addr) (Holding, bool, error) {
		return c.collectOne(ctx, pool, address, grace, s.DryRun)
	})
	if err != nil || s.DryRun {
		return collected, err
	}
	pointers := slices.DeleteFunc(all, func(v nomad.Variable) bool { return !strings.Contains(v.Path, pointerMark) })
	return collected, each(ctx, pointers, s.Progress, func(v nomad.Variable) error { return c.collectPointer(ctx, v.Path) })
}

func (c cluster) collectOne(
	ctx context.Context, pool string, address netip.Addr, grace time.Duration, dryRun bool,
) (Holding, bool, error) {
	l, status, err := c.inspect(ctx, pool, address)
	if l == nil || err != nil {
		return Holding{}, false, err
	}
	f := collect(l, status, time.Now(), grace)
	if !dryRun {
		err = c.apply(ctx, *l, f)
	}
	if isConflict(err) {
		return Holding{}, false, nil // it has passed on since
	}
	holding := holdingOf(l, status)
	holding.Action = string(f)
	return holding, f != keep && err == nil, err
}

// collectPointer deletes a pointer none of whose addresses is still its instance's.
func (c cluster) collectPointer(ctx context.Context, path string) error {
	pointer, err := c.store.Get(ctx, path)
	if pointer == nil || pointer.Items["format"] != leaseFormat {
		return err
	}
	pool, _ := parseLeasePath(path)
	for _, address := range pointedTo(pointer) {
		l, err := c.lease(ctx, pool, address)
		if err != nil || l != nil && (l.state == unreadable || l.Instance == pointer.Items["instance"]) {
			return err
		}
	}
	if err = c.store.Delete(ctx, path, pointer.Index); isConflict(err) {
		return nil
	}
	return err
}

// Release frees an address, sticky or not. Unless forced, it refuses while the holder may be running.
func (s Survey) Release(ctx context.Context, address netip.Addr, force bool) (Holding, error) {
	pool, err := s.poolOf(ctx, address)
	if err != nil {
		return Holding{}, err
	}
	c := clusterOf(s.Client)
	l, status, err := c.inspect(ctx, pool, address)
	if l == nil || err != nil {
		return Holding{}, cmp.Or(err, fmt.Errorf("%s has just been freed", address))
	}
	holding := holdingOf(l, status)
	if holding.Action = string(free); mayRun(l, status) && !force {
		return holding, fmt.Errorf("%s is held by %s on %s (%s), which may be running; "+
			"stop it, or if it surely is not, add --force",
			address, cmp.Or(l.Container, "a container"), cmp.Or(l.Node, "some node"), holding.State)
	}
	if s.DryRun {
		return holding, nil
	}
	if err = c.apply(ctx, *l, free); err == nil && l.Instance != "" {
		err = c.collectPointer(ctx, pointerPath(pool, l.Instance))
	}
	return holding, err
}

func (s Survey) poolOf(ctx context.Context, address netip.Addr) (string, error) {
	all, err := s.list(ctx)
	var pools []string
	for _, v := range all {
		if pool, leased := parseLeasePath(v.Path); leased == address {
			pools = append(pools, pool)
		}
	}
	switch {
	case err != nil:
		return "", err
	case len(pools) == 0:
		return "", fmt.Errorf("%s is not leased; see cnimuxctl ipam list", address)
	case len(pools) > 1:
		return "", fmt.Errorf("%s is leased in the pools %s; choose one with --pool", address, strings.Join(pools, " and "))
	}
	return pools[0], nil
}

// Use is how full one set of a pool's ranges is.
type Use struct {
	Pool   string   `json:"pool"`
	Ranges string   `json:"ranges"`
	Leased int      `json:"leased"`
	Size   *big.Int `json:"size"`
}

// Share returns the part that is leased, from 0 to 1.
func (u Use) Share() float64 {
	size, _ := u.Size.Float64()
	return min(1, float64(u.Leased)/max(1, size))
}

// Uses returns the use of each pool that has a lease, as its newest leases
// describe it. It makes one request, and one more for each set of ranges.
func (s Survey) Uses(ctx context.Context) ([]Use, error) {
	all, err := s.list(ctx)
	if err != nil {
		return nil, err
	}
	slices.SortFunc(all, func(a, b nomad.Variable) int { return cmp.Compare(b.Index, a.Index) })
	uses, bounds := []Use{}, map[string]spans{}
	for _, v := range all {
		pool, address := parseLeasePath(v.Path)
		if i := slices.IndexFunc(uses, func(u Use) bool { return u.Pool == pool && bounds[u.Ranges].contains(address) }); i >= 0 {
			uses[i].Leased++
			continue
		} else if !address.IsValid() {
			continue
		}
		l, err := clusterOf(s.Client).lease(ctx, pool, address)
		if err != nil {
			return nil, err
		} else if l == nil {
			continue
		}
		if size, ok := new(big.Int).SetString(l.size, 10); ok {
			uses, bounds[l.ranges] = append(uses, Use{pool, l.ranges, 1, size}), parseSpans(l.ranges)
		}
	}
	slices.SortFunc(uses, func(a, b Use) int { return cmp.Or(cmp.Compare(a.Pool, b.Pool), cmp.Compare(a.Ranges, b.Ranges)) })
	return uses, nil
}

// Uses returns the use of each of the network's sets of ranges, in one request.
func (c *Config) Uses(ctx context.Context, client *nomad.Client) ([]Use, error) {
	listing, err := client.Variables(0).List(ctx, poolPath(c.Pool))
	if err != nil {
		return nil, err
	}
	leased := singleSpans(addressesIn(listing, c.Pool))
	var uses []Use
	for _, set := range c.sets {
		size := set.usable.size()
		taken := new(big.Int).Sub(size, set.usable.without(leased).size())
		uses = append(uses, Use{c.Pool, set.bounds.String(), int(taken.Int64()), size})
	}
	return uses, nil
}

// MayLease fails unless the token may make and delete the network's leases. It
// changes nothing: Nomad checks the right first, and then an index that none has.
func (c *Config) MayLease(ctx context.Context, client *nomad.Client) error {
	const never = 1<<63 - 1
	store, path := client.Variables(0), leasePath(c.Pool, c.sets[0].usable[0].first)
	if _, err := store.Put(ctx, path, never, map[string]string{"format": leaseFormat}); !isConflict(err) {
		return err
	}
	if err := store.Delete(ctx, path, never); !isConflict(err) {
		return err
	}
	return nil
}
