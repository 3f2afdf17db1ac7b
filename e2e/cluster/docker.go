package cluster

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/cnimux/cnimux/e2e/rig"
)

// DockerFixture is the further argument for rig.Main of a suite that starts Docker.
const DockerFixture = "docker"

// Image holds busybox's commands and probe.
const Image = "tools:test"

// pauseImage is, like Nomad's own, one process that ends on SIGTERM.
const pauseImage = "pause:test"

// DockerOptions describe a daemon. The zero value is one on the test host.
type DockerOptions struct {
	Prefix      []string // that of the client which will use it; its /run and /var/lib must be its own
	LiveRestore bool
}

// Docker is a dockerd with its default socket and folders.
type Docker struct {
	DockerOptions
	host    *rig.Host
	process *rig.Process
}

// dockerd keeps a key in /etc/docker, and passes the host's resolvers on to containers.
const privateEtc = `
mkdir -p /run/etc/upper /run/etc/work
mount -n -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc
rm -rf /etc/docker /etc/resolv.conf
echo nameserver ` + OutsideAddress + ` >/etc/resolv.conf`

// imageRoot is the content of Image, and the exec driver's chroot.
const imageRoot = "/var/lib/image"

const makeImages = `
mkdir -p ` + imageRoot + `/bin
cd ` + imageRoot + `
cp -L %s/busybox ` + rig.ToolDir + `/probe bin/
for name in $(bin/busybox --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done
tar c . | docker import - ` + Image + `
tar c bin/probe | docker import --change 'ENTRYPOINT ["/bin/probe", "serve", "127.0.0.1:1"]' - ` + pauseImage

// DockerConfig is the ClientOptions.Config that gives a client the docker and
// exec drivers. Start its Docker first.
const DockerConfig = `
client {
  options    = { "driver.allowlist" = "raw_exec,exec,docker" }
  chroot_env = { "` + imageRoot + `/bin" = "/bin" }
}
plugin "docker" {
  config {
    infra_image = "` + pauseImage + `"
    gc { image = false }
  }
}
`

// StartDocker starts a daemon that holds Image, and puts the docker command on
// the path. Its mount namespace gets cgroups of its own, which Nomad uses too.
func StartDocker(h *rig.Host, cgroups *Cgroups, options DockerOptions) *Docker {
	h.Helper()
	programs := rig.Fixture(DockerFixture)
	h.Must(os.Setenv("PATH", programs+":"+os.Getenv("PATH")))
	// None of a developer's settings may lead a test to another daemon.
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "DOCKER_") {
			h.Must(os.Unsetenv(name))
		}
	}
	h.Must(os.Setenv("DOCKER_CONFIG", "/run/docker-client"))

	d := &Docker{DockerOptions: options, host: h}
	d.Sh("%s", cgroups.mountScript())
	d.Sh("%s", privateEtc)
	d.Start()
	d.Sh(makeImages, programs)
	return d
}

// Start starts the daemon again after Stop, with LiveRestore as it is now. The
// daemon ends with the test or step that started it.
func (d *Docker) Start() {
	d.host.Helper()
	argv := slices.Concat(d.Prefix, []string{
		"dockerd", "--storage-driver=vfs", "--group=root", "--default-cgroupns-mode=private",
		fmt.Sprintf("--live-restore=%t", d.LiveRestore),
	})
	d.process = d.host.Start(argv[0], argv[1:]...)
	d.host.Eventually("dockerd", Patience, func() error { return holds(d.host.Read(d.process.Log), "API listen on") })
}

// Stop ends the daemon as a service manager would, and without LiveRestore its containers too.
func (d *Docker) Stop() { d.process.Stop(syscall.SIGTERM) }

// Restart is Stop and Start.
func (d *Docker) Restart() {
	d.host.Helper()
	d.Stop()
	d.Start()
}

// Try is Host.Try under the daemon's prefix.
func (d *Docker) Try(format string, args ...any) (string, error) {
	return d.host.Try("%s", prefixed(d.Prefix, fmt.Sprintf(format, args...)))
}

// Sh is Host.Sh under the daemon's prefix.
func (d *Docker) Sh(format string, args ...any) string {
	d.host.Helper()
	return d.host.Sh("%s", prefixed(d.Prefix, fmt.Sprintf(format, args...)))
}

// Enter points an allocation's Namespace at that of a task's container, which
// is not where other drivers have it, and returns the allocation. Call it again
// after the task has restarted.
func (d *Docker) Enter(alloc *Alloc, task string) *Alloc {
	d.host.Helper()
	d.host.Eventually("the container of task "+task, Patience, func() error {
		pid, err := d.Try("docker inspect --format '{{.State.Pid}}' %s-%s", task, alloc.ID)
		if err != nil || pid == "0" {
			return fmt.Errorf("it does not run: %s", pid)
		}
		alloc.Path = "/proc/" + pid + "/ns/net"
		return nil
	})
	return alloc
}

// StopJob is Job.Stop for Docker's tasks: it waits until Nomad has removed the
// allocation's pause container, which it does after DEL.
func (d *Docker) StopJob(alloc *Alloc) {
	d.host.Helper()
	alloc.Job.Stop()
	d.host.Eventually("the pause container of "+alloc.Name+" to go", Patience, func() error {
		if left := d.Sh("docker ps --all --quiet --filter name=nomad_init_%s", alloc.ID); left != "" {
			return fmt.Errorf("it is still there: %s", left)
		}
		return nil
	})
}

// DockerTask is Task for a script that runs in Image.
func DockerTask(name, script string) string {
	driver := fmt.Sprintf("driver = \"docker\"\nconfig {\nimage = %q", Image)
	return strings.Replace(Task(name, script), "driver = \"raw_exec\"\nconfig {", driver, 1)
}

// ExecTask is Task for the exec driver, whose chroot holds what Image does.
func ExecTask(name, script string) string {
	return strings.Replace(Task(name, script), `driver = "raw_exec"`, `driver = "exec"`, 1)
}
