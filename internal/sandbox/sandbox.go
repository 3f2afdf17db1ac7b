// Package sandbox works inside an allocation's network namespace: it tells
// namespaces apart, and reads and arranges their links, routes and rules.
package sandbox

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Sandbox is an open network namespace. It is safe for concurrent use.
type Sandbox struct {
	ID      ID
	ns      netns.NsHandle
	netlink *netlink.Handle
}

// Open opens the namespace at path. It refuses the caller's own, in which a
// child's DEL would remove the host's interfaces.
func Open(path string) (*Sandbox, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("namespace %s: %w", path, err)
	}
	s := &Sandbox{ID: ID{Path: path, BootID: bootID()}, ns: netns.NsHandle(fd)}
	if err = s.Do(s.connect); err != nil {
		s.Close()
		return nil, fmt.Errorf("namespace %s: %w", path, err)
	}
	return s, nil
}

// Throwaway makes an empty namespace that lasts until Close.
func Throwaway() (*Sandbox, error) {
	var fresh netns.NsHandle
	err := onThread(func(netns.NsHandle) (err error) {
		fresh, err = netns.New()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("making a namespace: %w", err)
	}
	defer fresh.Close()
	return openHeld(fmt.Sprintf("/proc/self/fd/%d", fresh))
}

// openHeld opens a namespace that has no lasting path, and gives it one that
// works for children while the Sandbox is open.
func openHeld(path string) (*Sandbox, error) {
	s, err := Open(path)
	if err == nil {
		s.ID.Path = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), s.ns)
	}
	return s, err
}

// connect runs inside the namespace, where new sockets stay bound to it.
func (s *Sandbox) connect() (err error) {
	if s.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return err
	}
	var stat unix.Stat_t
	if err = unix.Fstat(int(s.ns), &stat); err != nil {
		return err
	}
	s.ID.Inode, s.ID.Cookie = stat.Ino, cookie()
	return nil
}

// Do runs work on a thread that is inside the namespace.
func (s *Sandbox) Do(work func() error) error {
	return onThread(func(home netns.NsHandle) error {
		if home.Equal(s.ns) {
			return errors.New("it is the host's own; give the allocation's namespace in CNI_NETNS")
		}
		if err := netns.Set(s.ns); errors.Is(err, unix.EINVAL) {
			return errors.New("it is not a network namespace")
		} else if err != nil {
			return fmt.Errorf("entering it: %w; run as root", err)
		}
		return work()
	})
}

// onThread lets work change its thread's namespace, and changes it back. A
// thread that cannot go back stays locked, and so ends with its goroutine.
func onThread(work func(home netns.NsHandle) error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		home, err := netns.Get()
		if err == nil {
			err = work(home)
			if netns.Set(home) == nil {
				runtime.UnlockOSThread()
			}
			_ = home.Close()
		}
		done <- err
	}()
	return <-done
}

// Close lets go of the namespace. A nil Sandbox needs no closing.
func (s *Sandbox) Close() {
	if s == nil {
		return
	}
	if s.netlink != nil {
		s.netlink.Close()
	}
	_ = s.ns.Close()
}

// dump repeats a listing that a concurrent change interrupted.
func dump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 20 {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}
