//go:build bench

package bench

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cnimux/cnimux/e2e/cluster"
	"github.com/cnimux/cnimux/e2e/rig"
)

func TestNomadsChain(t *testing.T)  { measure(t, bench.nomadsChain) }
func TestFiftyOnNomad(t *testing.T) { measure(t, bench.fiftyOnNomad) }

// nomadsChain races nomad-bridge against the four plugins that Nomad runs for mode = "bridge".
func (b bench) nomadsChain() {
	const ports = `"runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"},
		{"hostPort": 8080, "containerPort": 80, "protocol": "udp"}]}`
	var own contender
	for _, plugin := range []struct{ name, keys string }{
		{"loopback", `"unused": 0`},
		{"bridge", `"bridge": "nomad", "ipMasq": true, "isGateway": true, "forceAddress": true, "ipam": {"type": "host-local",
			"ranges": [[{"subnet": "172.26.64.0/20"}]], "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/var/run/cni"}`},
		{"firewall", `"backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"`},
		{"portmap", `"snat": true, ` + ports},
	} {
		config := fmt.Sprintf(`{"cniVersion": "0.4.0", "name": "nomad", "type": %q, %s, %s}`, plugin.name, plugin.keys, chained)
		own = append(own, call{rig.BinDir + "/" + plugin.name, config, "eth0"})
	}
	s := race(b.Host, 30, own, cnimux(b.disk, `"nomad-bridge"`, ", "+ports))
	fmt.Println("ADD+DEL with one mapped port, by Nomad's own chain:", spread(" ms", len(s[0]), func(i int) float64 { return s[0][i].both }))
	fmt.Println("by nomad-bridge:", spread("×", len(s[0]), func(i int) float64 { return s[1][i].both / s[0][i].both }))
}

// fiftyOnNomad times a job of fifty allocations, each with a mapped port, from
// its submission until all run, and from its stop until every namespace is gone.
func (b bench) fiftyOnNomad() {
	b.Network("storage", `{"type": "macvlan", "master": "lan0", "ipam": {"type": "host-local", "subnet": "10.20.0.0/24"}}`)
	b.Write(rig.ConfDir+"/multi.conflist", `{"cniVersion": "1.0.0", "name": "multi", "plugins": [
		{"type": "cnimux", "capabilities": {"portMappings": true}, "networks": ["nomad-bridge", "storage"]}]}`)
	c := cluster.Start(b.Host, cluster.Options{})
	c.StartClient(cluster.ClientOptions{})
	modes := []string{"bridge", "cni/multi"}
	var start, stop [2][]float64
	run := func(name, mode string, count int) (started, stopped float64) {
		network := fmt.Sprintf("count = %d\nnetwork {\nmode = %q\nport \"app\" { to = 80 }\n}", count, mode)
		begun := time.Now()
		job := c.Submit(cluster.Spec(name, network, strings.Replace(cluster.Task("idle", "exec sleep 600"), "memory = 64", "memory = 16", 1)))
		job.Running(count)
		running := time.Now()
		job.Stop()
		return running.Sub(begun).Seconds(), time.Since(running).Seconds()
	}
	run("warm", modes[0], 1)
	n := rounds(3)
	for round := range n {
		for turn := range modes {
			i := (round + turn) % len(modes)
			started, stopped := run(fmt.Sprintf("job%d-%d", round, turn), modes[i], 50)
			start[i], stop[i] = append(start[i], started), append(stop[i], stopped)
		}
	}
	for _, phase := range []struct {
		name    string
		seconds [2][]float64
	}{{"Starting", start}, {"Stopping", stop}} {
		fmt.Printf("%s 50 allocations: %s in bridge mode; %s on cni/multi with two networks\n", phase.name,
			spread(" s", n, func(i int) float64 { return phase.seconds[0][i] }),
			spread("×", n, func(i int) float64 { return phase.seconds[1][i] / phase.seconds[0][i] }))
	}
}
