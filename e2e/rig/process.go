package rig

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// Process is a program that runs in the background until the test ends.
type Process struct {
	*os.Process
	Log  string // the file that takes its output
	done chan struct{}
}

// Start starts a program. If the test fails, the end of its output is shown.
func (h *Host) Start(name string, args ...string) *Process {
	h.Helper()
	log, err := os.CreateTemp(Scratch, "log-")
	h.Must(err)
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = log, log
	h.Must(cmd.Start())
	h.Must(log.Close())
	p := &Process{Process: cmd.Process, Log: log.Name(), done: make(chan struct{})}
	go func() {
		_ = cmd.Wait()
		close(p.done)
	}()
	h.Cleanup(func() {
		p.Stop(syscall.SIGKILL)
		if out := strings.TrimSpace(h.Read(p.Log)); h.Failed() && out != "" {
			lines := strings.Split(out, "\n")
			h.Logf("%s:\n%s", cmd, strings.Join(lines[max(0, len(lines)-30):], "\n"))
		}
	})
	return p
}

// Stop sends a signal and waits for the program to end.
func (p *Process) Stop(signal syscall.Signal) {
	_ = p.Signal(signal)
	<-p.done
}
