package cluster

import "strings"

// AllocDir returns where the client keeps allocations.
func (c *Client) AllocDir() string { return c.dir() + "/data/alloc" }

// UseDefaultAllocDir makes the client's allocations show in one of the folders where cnimux looks by default.
func (c *Client) UseDefaultAllocDir() {
	c.cluster.host.Helper()
	c.Sh("mkdir -p /var/lib/nomad; ln -s %s /var/lib/nomad/alloc", c.AllocDir())
}

// LoadVariables is the block that gives a task the variables of cnimux.env.
const LoadVariables = `template {
source      = "${NOMAD_ALLOC_DIR}/cnimux.env"
destination = "local/cnimux.env"
env         = true
}`

// WithBlocks returns a task's block with further ones in it.
func WithBlocks(task string, blocks ...string) string {
	return strings.TrimSuffix(task, "}") + strings.Join(blocks, "\n") + "\n}"
}
