//go:build vm

// Package vm runs rig tests on Debian's kernel under qemu. That kernel has the
// vlan and ipvlan drivers, and is old enough to refuse to rename a link that is up.
package vm

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/rig"
)

const (
	envGuest = "CNIMUX_GUEST"
	// Shorter than the rig's limit on a command, so that the console is shown.
	patience = 280 * time.Second
	exitedOK = "guest: exit status 0"
)

func TestMain(m *testing.M) { rig.Main(m, "guest") }

// runInGuest is rig.Run on the guest's kernel. The test host boots the guest,
// which runs this same test again and so gets a test host of its own.
func runInGuest(t *testing.T, body func(h *rig.Host)) {
	rig.Run(t, func(h *rig.Host) {
		if os.Getenv(envGuest) != "" {
			h.Log("kernel", h.Sh("uname -r"))
			body(h)
			return
		}
		self, err := os.Executable()
		h.Must(err)
		test := rig.Quote(self) + " -test.v -test.run=" + rig.Quote("^"+regexp.QuoteMeta(t.Name())+"$")
		console, err := boot(h, test, patience)
		h.Log("\n" + console)
		h.Must(err)
	})
}

// boot runs a command in a new guest, which has no network device. Qemu exits
// with 0 even after a kernel panic, so only the console can show a success.
func boot(h *rig.Host, command string, limit time.Duration) (console string, err error) {
	job := h.Write(rig.Scratch+"/job", jobScript(command))
	console, err = h.Try(`cd %s; exec timeout --signal=KILL %.0f qemu-system-x86_64 \
		-accel tcg -m 768 -nodefaults -no-user-config -nic none -display none -serial stdio -no-reboot \
		-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
		-kernel vmlinuz -initrd initrd \
		-append 'console=ttyS0 quiet panic=-1 mitigations=off no_timer_check cryptomgr.notests job=%s'`,
		rig.Quote(rig.Fixture("guest")), limit.Seconds(), job)
	console = strings.ReplaceAll(console, "\r", "")
	switch {
	case err != nil:
		err = fmt.Errorf("qemu failed, or was still running after %s: %w", limit, err)
	case !strings.Contains(console, exitedOK):
		err = errors.New("the guest's test did not exit with status 0")
	case !strings.Contains(console, "--- PASS: "+h.Name()+" "):
		err = errors.New("the guest reported no pass")
	}
	return console, err
}

// jobScript runs command with the rig's variables, in namespaces like rig.Run's.
func jobScript(command string) string {
	script := "export " + envGuest + "=1\n"
	for _, pair := range os.Environ() {
		if strings.HasPrefix(pair, "RIG_") || strings.HasPrefix(pair, "PATH=") {
			script += "export " + rig.Quote(pair) + "\n"
		}
	}
	return script + "unshare --net --mount --pid --fork sh -c " + rig.Quote(command+"; exit $?") + "\n" +
		`echo "guest: exit status $?"`
}

func TestOnlyAReportedPassCounts(t *testing.T) {
	for name, c := range map[string]struct {
		command, want string
		limit         time.Duration
	}{
		"failure": {`echo "--- PASS: ` + t.Name() + `/failure (0s)"; false`, "did not exit with status 0", patience},
		"silence": {"true", "reported no pass", patience},
		"hang":    {"sleep 600", "still running", 2 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			rig.Run(t, func(h *rig.Host) {
				_, err := boot(h, c.command, c.limit)
				h.Contains(fmt.Sprint(err), c.want)
			})
		})
	}
}
