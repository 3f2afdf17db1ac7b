package sandbox

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ID tells a namespace from every other that the host has had. Paths and inode
// numbers are reused at once; a cookie is not, until the next boot.
type ID struct {
	Path   string `json:"path"`
	BootID string `json:"bootID"`
	Cookie uint64 `json:"cookie"` // 0 before Linux 5.14, which leaves only the inode
	Inode  uint64 `json:"inode"`
}

// Same reports whether two IDs mean one namespace.
func (id ID) Same(other ID) bool {
	return id.BootID == other.BootID && id.Cookie == other.Cookie && id.Inode == other.Inode
}

// Rebooted reports whether the host has restarted since the ID was taken.
func (id ID) Rebooted() bool { return id.BootID != "" && id.BootID != bootID() }

// Find opens the namespace, by its own path, another that the runtime gave, or
// a process that lives in it. It returns nil if the namespace is gone.
func (id ID) Find(otherPath string) *Sandbox {
	for _, path := range []string{id.Path, otherPath} {
		if s, err := Open(path); err == nil && s.ID.Same(id) {
			return s
		} else if err == nil {
			s.Close()
		}
	}
	s, _ := id.inhabited()
	return s
}

// Resident returns a process that lives in the namespace, or 0.
func (id ID) Resident() int {
	s, pid := id.inhabited()
	s.Close()
	return pid
}

// Alive reports whether the namespace may still be in use. Unlike Find, it
// answers yes when it cannot tell.
func (id ID) Alive() bool {
	if id.Rebooted() {
		return false
	}
	if s := id.Find(""); s != nil {
		s.Close()
		return true
	}
	// Find fails alike on a namespace that is gone and one that is out of reach.
	probe, err := Throwaway()
	probe.Close()
	return err != nil
}

func (id ID) inhabited() (*Sandbox, int) {
	if id.Inode == 0 || id.Rebooted() {
		return nil, 0
	}
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		pid, err := strconv.Atoi(process.Name())
		if err != nil || pid == os.Getpid() {
			continue
		}
		path := fmt.Sprintf("/proc/%d/ns/net", pid)
		var stat unix.Stat_t
		if unix.Stat(path, &stat) != nil || stat.Ino != id.Inode {
			continue
		}
		if s, err := openHeld(path); err == nil && s.ID.Same(id) {
			return s, pid
		} else if err == nil {
			s.Close()
		}
	}
	return nil, 0
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, the cookie must do
	return strings.TrimSpace(string(id))
}

// cookie returns the cookie of the calling thread's namespace.
func cookie() uint64 {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	value, _ := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return value
}
