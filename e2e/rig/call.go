package rig

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
)

// Allocation calls cnimux for one container, as a runtime would.
type Allocation struct {
	*Namespace
	ID     string
	Config string   // cnimux's standard input
	Args   string   // CNI_ARGS; as in Nomad, DEL gets none
	Env    []string // further variables, which win over the usual ones
}

// Config returns cnimux's input for the outer network "multi", with the given
// keys, which are formatted as by Sprintf.
func Config(keys string, args ...any) string {
	return `{"cniVersion": "1.0.0", "name": "multi", "type": "cnimux", ` + fmt.Sprintf(keys, args...) + "}"
}

// Network writes a child network of the given plugins.
func (h *Host) Network(name string, plugins ...string) {
	h.Helper()
	h.Write(ChildDir+"/"+name+".conflist",
		fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [%s]}`, name, strings.Join(plugins, ", ")))
}

// Allocation makes a namespace named id for calls with the given config.
func (h *Host) Allocation(id, config string) *Allocation {
	h.Helper()
	return &Allocation{Namespace: h.Namespace(id), ID: id, Config: config}
}

// Command returns the call, not yet started.
func (a *Allocation) Command(verb string) *exec.Cmd {
	cmd := exec.Command(BinDir + "/cnimux")
	cmd.Stdin = strings.NewReader(a.Config)
	cmd.Env = append(os.Environ(), "CNI_COMMAND="+verb, "CNI_CONTAINERID="+a.ID,
		"CNI_NETNS="+a.Path, "CNI_IFNAME=eth0", "CNI_PATH="+BinDir)
	if verb != "DEL" {
		cmd.Env = append(cmd.Env, "CNI_ARGS="+a.Args)
	}
	cmd.Env = append(cmd.Env, a.Env...)
	return cmd
}

// Reply is what one call printed.
type Reply struct {
	Stdout, Log string
	Err         *types.Error // nil on success
}

// Call makes a call. It is safe to use from several goroutines.
func (a *Allocation) Call(verb string) Reply {
	var stdout, stderr bytes.Buffer
	cmd := a.Command(verb)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	reply := Reply{Stdout: stdout.String(), Log: stderr.String()}
	if err != nil {
		reply.Err = &types.Error{}
		if json.Unmarshal(stdout.Bytes(), reply.Err) != nil || reply.Err.Msg == "" || strings.Contains(reply.Err.Msg, "\n") {
			a.host.Errorf("%s ended with %v, but with no one-line CNI error:\n%s\n%s", verb, err, &stdout, &stderr)
		}
	}
	return reply
}

// OK makes a call that must succeed.
func (a *Allocation) OK(verb string) Reply {
	a.host.Helper()
	reply := a.Call(verb)
	if reply.Err != nil {
		a.host.Fatalf("%s: %v\n%s", verb, reply.Err, reply.Log)
	}
	return reply
}

// Fails makes a call that must fail with every one of wanted in its message.
func (a *Allocation) Fails(verb string, wanted ...string) Reply {
	a.host.Helper()
	reply := a.Call(verb)
	if reply.Err == nil {
		a.host.Fatalf("%s succeeded, want an error with %q\n%s%s", verb, wanted, reply.Stdout, reply.Log)
	}
	a.host.Contains(reply.Err.Msg, wanted...)
	return reply
}

// Add makes an ADD that must succeed, and returns its result.
func (a *Allocation) Add() *types100.Result {
	a.host.Helper()
	var result types100.Result
	a.host.Must(json.Unmarshal([]byte(a.OK("ADD").Stdout), &result))
	return &result
}

// Stop ends the allocation as Nomad does: one DEL, and the namespace goes.
func (a *Allocation) Stop() {
	a.host.Helper()
	a.OK("DEL")
	a.Remove()
}

// Seen is one call that the fault plugin logged.
type Seen struct {
	Command, Network, Interface, Netns, Args string
	Env                                      []string
	Config                                   json.RawMessage
}

// FaultLog is the file to name as the fault plugin's "log".
const FaultLog = Scratch + "/fault.log"

// Seen returns the calls of one kind ("" for all) in FaultLog, oldest first.
func (h *Host) Seen(verb string) []Seen {
	h.Helper()
	log, _ := os.ReadFile(FaultLog) // no file: no calls
	var calls []Seen
	for line := range bytes.Lines(log) {
		var call Seen
		h.Must(json.Unmarshal(line, &call))
		if verb == "" || call.Command == verb {
			calls = append(calls, call)
		}
	}
	return calls
}
