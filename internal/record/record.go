// Package record keeps, on disk, what each ADD planned and how far it got, so
// that DEL and CHECK need nothing else; and it locks each record.
//
// A record is a file of JSON lines. The first holds the whole plan, and is
// durable before any child runs. Each further line notes a step. Those are
// not synced: they survive a killed process, and what they describe does not
// survive a crash of the host. A line that does not parse is passed over.
package record

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/cnimux/cnimux/internal/sandbox"
	"github.com/cnimux/cnimux/pkg/plan"
)

// format is the version of the file's layout. Every version keeps the keys
// "format" and "namespace" in its first line, so that an older binary can
// still tell whether a task is running.
const format = 1

// State is how far a record has come.
type State string

// The states, in the order in which a record passes through them.
const (
	Adding   State = ""
	Ready    State = "ready"
	Deleting State = "deleting"
)

// Record is one ADD.
type Record struct {
	Format int `json:"format"`
	Key
	Namespace sandbox.ID    `json:"namespace"`
	Created   time.Time     `json:"created"`
	Path      []string      `json:"path"` // CNI_PATH
	Timeout   time.Duration `json:"timeout"`
	Parallel  bool          `json:"parallel,omitempty"`
	Slot      int           `json:"slot,omitempty"`
	Cilium    *Cilium       `json:"cilium,omitempty"`
	Plan      plan.Plan     `json:"plan"`

	State    State      `json:"-"`
	Progress []Progress `json:"-"` // one for each attachment

	file string // "" until it is on disk
	mu   sync.Mutex
}

// Cilium is the agent that has the allocation's endpoint, and its labels.
type Cilium struct {
	Socket string   `json:"socket"`
	Labels []string `json:"labels,omitempty"`
}

// Progress is what has happened to one attachment.
type Progress struct {
	Started int              `json:"started,omitempty"` // how many plugins' ADD has begun
	Refused bool             `json:"refused,omitempty"` // the last of them failed in good order
	Result  *types100.Result `json:"result,omitempty"`  // of the last that succeeded
	Link    *sandbox.Link    `json:"link,omitempty"`
	OwnName string           `json:"ownName,omitempty"` // what a plugin called the interface before it was renamed
	NamedBy int              `json:"namedBy,omitempty"` // that plugin
	Skipped string           `json:"skipped,omitempty"` // why an optional network failed
	Foreign bool             `json:"foreign,omitempty"` // the link of its name is someone else's, so DEL must not see it
	Undone  []int            `json:"undone,omitempty"`  // the plugins whose DEL is done
}

type step struct {
	State      State     `json:"state,omitempty"`
	Attachment int       `json:"attachment,omitempty"`
	Progress   *Progress `json:"progress,omitempty"`
}

// New returns a record of a plan on which nothing has been done.
func New(key Key, p plan.Plan) *Record {
	return &Record{Format: format, Key: key, Created: time.Now().UTC(), Plan: p, Progress: make([]Progress, len(p.Attachments))}
}

// Note writes down an attachment's progress. Calls for different attachments may overlap.
func (r *Record) Note(attachment int) error {
	return r.append(step{Attachment: attachment, Progress: &r.Progress[attachment]})
}

// Enter moves the record to a state.
func (r *Record) Enter(state State) error {
	r.State = state
	return r.append(step{State: state})
}

// Saved reports whether the record is on disk.
func (r *Record) Saved() bool { return r.file != "" }

func (r *Record) append(s step) error {
	if !r.Saved() {
		return nil
	}
	line, err := json.Marshal(s)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	file, err := os.OpenFile(r.file, os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		// The newline goes first, to end a line that a full disk cut short.
		_, err = file.Write(append([]byte("\n"), line...))
		err = errors.Join(err, file.Close())
	}
	return unwritable(err)
}

func (r *Record) encode() ([]byte, error) {
	lines := []any{r}
	for i := range r.Progress {
		if p := &r.Progress[i]; p.Started > 0 || p.Foreign || p.Undone != nil {
			lines = append(lines, step{Attachment: i, Progress: p})
		}
	}
	if r.State != Adding {
		lines = append(lines, step{State: r.State})
	}
	var out bytes.Buffer
	for _, line := range lines {
		if err := json.NewEncoder(&out).Encode(line); err != nil {
			return nil, err
		}
	}
	return bytes.TrimSpace(out.Bytes()), nil
}

// Unusable is the error for a record that exists but cannot be followed.
type Unusable struct {
	File      string
	Why       string
	Namespace sandbox.ID // if that much could be read
}

func (u *Unusable) Error() string { return fmt.Sprintf("the record %s %s", u.File, u.Why) }

func decode(file string, data []byte) (*Record, error) {
	first, rest, _ := bytes.Cut(data, []byte("\n"))
	r := &Record{file: file}
	if err := json.Unmarshal(first, r); err != nil || r.Format != format || r.Timeout <= 0 {
		var head struct {
			Format    int
			Namespace sandbox.ID
		}
		if _ = json.Unmarshal(first, &head); head.Format > format {
			return nil, &Unusable{file, fmt.Sprintf("is in format %d, from a newer cnimux; upgrade cnimux again", head.Format), head.Namespace}
		}
		return nil, &Unusable{file, "is damaged", head.Namespace}
	}
	r.Progress = make([]Progress, len(r.Plan.Attachments))
	for line := range bytes.Lines(rest) {
		var s step
		switch {
		case json.Unmarshal(line, &s) != nil:
		case s.Progress == nil:
			r.State = s.State
		case s.Attachment >= 0 && s.Attachment < len(r.Progress):
			r.Progress[s.Attachment] = *s.Progress
		}
	}
	return r, nil
}

// Holds reports whether any of an attachment's plugins still awaits its DEL.
func (r *Record) Holds(attachment int) bool {
	for k := range r.Plan.Attachments[attachment].Network.Plugins {
		if !slices.Contains(r.Progress[attachment].Undone, k) {
			return true
		}
	}
	return false
}

// Abandoned says why the record is only waiting to be undone, or "" if it is not.
func (r *Record) Abandoned() string {
	switch {
	case r.State == Deleting:
		return "its DEL or rollback has not finished"
	case !r.Namespace.Alive():
		return "its namespace is gone"
	}
	return ""
}

// Reset forgets an attachment that has been undone, so that it can be made again.
func (r *Record) Reset(attachment int) { r.Progress[attachment] = Progress{} }
