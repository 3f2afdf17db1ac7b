package cluster

import (
	"fmt"
	"os"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/cnimux/cnimux/e2e/rig"
)

// Alloc is an allocation that Nomad made. Its Namespace can be entered from the
// test, on whichever client it runs.
type Alloc struct {
	*rig.Namespace
	ID, Name, Node string
	Job            *Job
}

// Alloc returns one of the job's allocations.
func (j *Job) Alloc(stub *api.AllocationListStub) *Alloc {
	namespace := j.cluster.host.Existing(stub.ID)
	// The client may have a /run of its own.
	if client := j.cluster.clients[stub.NodeName]; len(client.Prefix) > 0 {
		namespace.Path = fmt.Sprintf("/proc/%d/root%s", client.Process.Pid, namespace.Path)
	}
	return &Alloc{Namespace: namespace, ID: stub.ID, Name: stub.Name, Node: stub.NodeName, Job: j}
}

// Info returns what the server now knows of the allocation.
func (a *Alloc) Info() *api.Allocation {
	c := a.Job.cluster
	c.host.Helper()
	info, _, err := c.API.Allocations().Info(a.ID, a.Job.query())
	c.host.Must(err)
	return info
}

// Address returns the address that Nomad advertises for the allocation.
func (a *Alloc) Address() string {
	h := a.Job.cluster.host
	h.Helper()
	if status := a.Info().NetworkStatus; status != nil {
		return status.Address
	}
	h.Fatalf("%s has no network", a.Name)
	return ""
}

// Port returns the host's address and port that are mapped to a labelled port.
func (a *Alloc) Port(label string) string {
	h := a.Job.cluster.host
	h.Helper()
	for _, port := range a.Info().AllocatedResources.Shared.Ports {
		if port.Label == label {
			return fmt.Sprintf("%s:%d", port.HostIP, port.Value)
		}
	}
	h.Fatalf("%s has no port %q", a.Name, label)
	return ""
}

// Events returns the events of all tasks, one a line.
func (a *Alloc) Events() string {
	a.Job.cluster.host.Helper()
	var text strings.Builder
	for task, state := range a.Info().TaskStates {
		for _, event := range state.Events {
			fmt.Fprintf(&text, "%s: %s: %s\n", task, event.Type, event.DisplayMessage)
		}
	}
	return text.String()
}

// Status returns what `nomad alloc status` shows.
func (a *Alloc) Status() string {
	a.Job.cluster.host.Helper()
	return a.Job.cluster.Nomad("alloc status -namespace %s %s", a.Job.evaluation.Namespace, a.ID)
}

// Logs returns a task's standard output so far, and then its standard error. It
// reads the client's files, so it needs no server.
func (a *Alloc) Logs(task string) string {
	c := a.Job.cluster
	c.host.Helper()
	client := c.clients[a.Node]
	return client.Sh("cat %[1]s.stdout.0 %[1]s.stderr.0 2>/dev/null || true",
		fmt.Sprintf("%s/data/alloc/%s/alloc/logs/%s", client.dir(), a.ID, task))
}

// AwaitLog waits until a task has printed some text, and returns its Logs.
func (a *Alloc) AwaitLog(task, wanted string) string {
	h := a.Job.cluster.host
	h.Helper()
	var logs string
	h.Eventually("task "+task+" of "+a.Name, Patience, func() error {
		logs = a.Logs(task)
		return holds(logs, wanted)
	})
	return logs
}

// Successor waits until an allocation runs in this one's place. It passes over
// any that fail on the way, and logs why they did.
func (a *Alloc) Successor() *Alloc {
	h := a.Job.cluster.host
	h.Helper()
	var next *Alloc
	h.Eventually(a.Name+" to be replaced", Patience, func() error {
		id := a.Info().NextAllocation
		for _, stub := range a.Job.allocations() {
			if stub.ID == id && stub.ClientStatus != api.AllocClientStatusPending {
				next = a.Job.Alloc(stub)
				return nil
			}
		}
		return fmt.Errorf("its successor %q has not started", id)
	})
	if next.Info().ClientStatus != api.AllocClientStatusRunning {
		h.Logf("a successor did not run:\n%s", next.Events())
		return next.Successor()
	}
	return next
}

// released reports whether Nomad is past DEL, after which it unmounts the
// namespace. Old sometimes fails to, and only logs that.
func (a *Alloc) released() bool {
	c := a.Job.cluster
	_, err := os.Stat(a.Path)
	return err != nil || strings.Contains(c.host.Read(c.clients[a.Node].Process.Log), "failed to unmount NS: at /var/run/netns/"+a.ID)
}
