package host

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// LeaseDir is where host-local keeps its pools unless told otherwise.
const LeaseDir = "/var/lib/cni/networks"

// SweepLeases removes the empty lease files in one of host-local's pools. It
// makes a file and then writes the owner in it, so a kill or a power cut can
// leave one that holds an address and that no DEL can claim. It does both under
// the pool's lock, so with that lock held an empty file is surely nobody's.
func SweepLeases(dataDir, network string) error {
	pool := filepath.Join(cmp.Or(dataDir, LeaseDir), network)
	lock, err := os.Open(filepath.Join(pool, "lock"))
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer lock.Close()
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	entries, err := os.ReadDir(pool)
	for _, entry := range entries {
		_, notLease := netip.ParseAddr(entry.Name())
		if info, _ := entry.Info(); notLease == nil && info != nil && info.Size() == 0 {
			err = errors.Join(err, os.Remove(filepath.Join(pool, entry.Name())))
		}
	}
	return err
}
