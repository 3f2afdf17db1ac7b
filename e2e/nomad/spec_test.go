//go:build nomad

package nomad

import (
	"fmt"
	"strings"

	"github.com/cnimux/cnimux/e2e/cluster"
)

// serving returns a job of the given blocks whose task listens on port 8080.
func serving(name string, blocks ...string) string {
	return cluster.Spec(name, append(blocks, cluster.Task("serve", "exec probe serve :8080"))...)
}

// serve runs a job made by serving, and waits until it listens.
func (s *site) serve(name string, blocks ...string) *cluster.Alloc {
	s.h.Helper()
	alloc := s.Run(serving(name, blocks...))
	alloc.AwaitLog("serve", "listening")
	return alloc
}

func network(mode string, blocks ...string) string {
	return fmt.Sprintf("network {\nmode = %q\n%s\n}", mode, strings.Join(blocks, "\n"))
}

const mappedPort = `port "app" { to = 8080 }`

// cniArgs returns a network's cni block, from keys and values by turns.
func cniArgs(pairs ...string) string { return "cni {\nargs = " + object(pairs) + "\n}" }

// meta returns a group's or a job's meta, from keys and values by turns.
func meta(pairs ...string) string { return "meta = " + object(pairs) }

func object(pairs []string) string {
	var fields []string
	for i := 0; i < len(pairs); i += 2 {
		fields = append(fields, fmt.Sprintf("%q = %q", pairs[i], pairs[i+1]))
	}
	return "{ " + strings.Join(fields, ", ") + " }"
}

// inJob adds a line to a spec's job, outside its group.
func inJob(spec, line string) string { return strings.Replace(spec, "{\n", "{\n"+line+"\n", 1) }
