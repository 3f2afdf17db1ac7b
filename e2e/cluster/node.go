package cluster

import (
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/cnimux/cnimux/e2e/rig"
)

// A cluster of several nodes has two switches on the test host:
//
//	Uplink  198.18.0.0/24: the servers from .1, and the nodes from .11
//	LAN     for allocations and neighbours; the nodes have no address on it
//
// Every node has a link of each name.
const (
	Uplink = "uplink0"
	LAN    = "storage0"

	// ServerAddress is the test host's, and so the first server's, on Uplink.
	ServerAddress = "198.18.0.1"
)

// StartSwitched is Start for a cluster whose clients are Nodes.
func StartSwitched(h *rig.Host, options Options) *Cluster {
	h.Helper()
	h.Sh("for name in %s %s; do ip link add $name up type bridge; done", Uplink, LAN)
	// A bridge otherwise takes a port's MAC, and changes it when that port leaves.
	h.Sh("ip link set %s address 02:00:c6:12:00:01", Uplink)
	for i := range max(options.Servers, 1) {
		h.Sh("ip address add 198.18.0.%d/24 dev %s", i+1, Uplink)
	}
	options.Address = ServerAddress
	return Start(h, options)
}

// Neighbour makes a machine on the LAN that Nomad does not know. Its link is eth0.
func (c *Cluster) Neighbour(name string, addresses ...string) *rig.Namespace {
	c.host.Helper()
	peer := c.host.Peer(name, name, addresses...)
	c.host.Sh("ip link set %s master %s", name, LAN)
	return peer
}

// Node is a machine with its own network, host name, /run, /var/lib and
// rig.ConfDir. It shares the rest, rig.Scratch and TLSDir included.
type Node struct {
	Name, Address string
	Net           *rig.Namespace
	Prefix        []string     // a command that becomes its arguments, on the node
	Root          string       // where the test finds the node's files; follow no absolute link, such as /var/run
	Client        *Client      // once StartClients has run
	Agent         *rig.Process // cnimux-agent, once StartAgent has run
	cluster       *Cluster
	holder        *rig.Process
}

// ownFiles uses /var/lib as the place to put the new /run together.
const ownFiles = `
hostname %s
umount -nl /sys
mount -n -t sysfs sysfs /sys
mount -n -t tmpfs -o mode=755 tmpfs /var/lib
for dir in ` + rig.Scratch + ` $TMPDIR; do
	mkdir /var/lib/${dir#/run/}
	mount -n --bind $dir /var/lib/${dir#/run/}
done
mount -n --move /var/lib /run
mount -n -t tmpfs -o mode=755 tmpfs /var/lib
cp -a ` + rig.ConfDir + ` /run/conf
mount -n --bind /run/conf ` + rig.ConfDir + `
echo ready
exec sleep infinity`

// AddNodes makes further nodes, named node1, node2 and so on. Each begins with
// a copy of the test host's rig.ConfDir.
func (c *Cluster) AddNodes(count int) []*Node {
	c.host.Helper()
	var nodes []*Node
	for range count {
		c.nodes++
		nodes = append(nodes, c.addNode(fmt.Sprint("node", c.nodes), fmt.Sprint("198.18.0.", 10+c.nodes)))
	}
	return nodes
}

func (c *Cluster) addNode(name, address string) *Node {
	h := c.host
	h.Helper()
	n := &Node{Name: name, Address: address, Net: h.Namespace(name), cluster: c}
	for _, link := range []string{Uplink, LAN} {
		h.Sh("ip link add %s up master %s type veth peer name %[2]s netns %s", n.port(link), link, name)
	}
	n.Net.Sh("for link in lo %[1]s %[2]s; do ip link set $link up; done; ip address add %[3]s/24 dev %[1]s", Uplink, LAN, address)
	n.holder = n.Net.Start("unshare", "--mount", "--uts", "sh", "-ec", fmt.Sprintf(ownFiles, name))
	h.Eventually(name, Patience, func() error { return holds(h.Read(n.holder.Log), "ready") })
	n.Prefix = strings.Fields(fmt.Sprintf("nsenter --target %d --net --mount --uts", n.holder.Pid))
	n.Root = fmt.Sprintf("/proc/%d/root", n.holder.Pid)
	return n
}

// StartClients is StartClient on each node, side by side. Of the options, only Config and Env count.
func (c *Cluster) StartClients(options ClientOptions, nodes ...*Node) {
	c.host.Helper()
	for _, n := range nodes {
		options.Name, options.Prefix, options.Interface, options.Address = n.Name, n.Prefix, Uplink, n.Address
		n.Client = c.configureClient(options)
		n.Client.launch()
	}
	for _, n := range nodes {
		n.AwaitStatus("ready")
		c.host.Eventually("the client on "+n.Name, Patience, n.Client.ready)
	}
}

// Try is Host.Try on the node.
func (n *Node) Try(format string, args ...any) (string, error) {
	return n.cluster.host.Try("%s", prefixed(n.Prefix, fmt.Sprintf(format, args...)))
}

// Sh is Host.Sh on the node.
func (n *Node) Sh(format string, args ...any) string {
	n.cluster.host.Helper()
	return n.cluster.host.Sh("%s", prefixed(n.Prefix, fmt.Sprintf(format, args...)))
}

// Start is Host.Start on the node.
func (n *Node) Start(argv ...string) *rig.Process {
	n.cluster.host.Helper()
	return n.cluster.host.Start(n.Prefix[0], slices.Concat(n.Prefix[1:], argv)...)
}

// Write is Host.Write on the node.
func (n *Node) Write(path, content string) {
	n.cluster.host.Helper()
	n.cluster.host.Write(n.Root+path, content)
}

// ID returns Nomad's id of the node.
func (n *Node) ID() string {
	n.cluster.host.Helper()
	return strings.TrimSpace(n.cluster.host.Read(n.Client.dir() + "/data/client/client-id"))
}

// AwaitStatus waits until the servers hold the node to be "ready", "down" or "disconnected".
func (n *Node) AwaitStatus(status string) {
	n.cluster.host.Helper()
	n.cluster.host.Eventually(n.Name+" to be "+status, Patience, func() error {
		nodes, _, err := n.cluster.API.Nodes().List(nil)
		for _, node := range nodes {
			if node.Name == n.Name {
				return holds(node.Status, status)
			}
		}
		return fmt.Errorf("it is not listed (%w)", err)
	})
}

func (n *Node) port(link string) string { return n.Name + "-" + link }

// Cut silently drops all that the node sends or is sent on Uplink, which
// partitions it from the servers, or on LAN.
func (n *Node) Cut(link string) {
	n.cluster.host.Helper()
	n.cluster.host.Sh("ip link set %s nomaster", n.port(link))
}

// Heal undoes Cut.
func (n *Node) Heal(link string) {
	n.cluster.host.Helper()
	n.cluster.host.Sh("ip link set %s master %s", n.port(link), link)
	n.Sh("ip neighbour flush dev %s", link)
}

// PowerOff ends the node's client, tasks and every other process, and removes
// its allocations' namespaces. Client.Start then completes a reboot.
func (n *Node) PowerOff() {
	h := n.cluster.host
	h.Helper()
	n.Client.Process.Stop(syscall.SIGKILL)
	// The test host's process table holds only what the test started.
	h.Eventually("the processes of "+n.Name+" to end", Patience, func() error {
		_, err := h.Try(`for process in /proc/[0-9]*; do
			if [ $process != /proc/%[1]d ] && [ $process/ns/uts -ef /proc/%[1]d/ns/uts ]; then
				kill -KILL ${process#/proc/} || true
				found=1
			fi
		done; [ -z "$found" ]`, n.holder.Pid)
		return err
	})
	n.Sh("ip -all netns delete; rm -rf /run/cni")
}
