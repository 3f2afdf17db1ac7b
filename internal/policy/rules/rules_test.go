package rules_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"go4.org/netipx"

	"github.com/cnimux/cnimux/internal/cluster/endpoints"
	"github.com/cnimux/cnimux/internal/policy"
	"github.com/cnimux/cnimux/internal/policy/rules"
)

func endpoint(namespace, job, address string) endpoints.Endpoint {
	return endpoints.Endpoint{
		Alloc: namespace + job + address, Namespace: namespace, Job: job, Group: job,
		Addresses: []endpoints.Address{{Prefix: netip.MustParsePrefix(address + "/16")}},
		Labels: []string{
			"nomad:namespace=" + namespace, "nomad:job=" + job,
			"k8s:io.kubernetes.pod.namespace=" + namespace, "k8s:io.cilium.k8s.policy.cluster=default",
		},
	}
}

// peers are those of the allocation red/db, each of another kind.
var peers = [][2]string{
	{"api", "10.1.0.3"}, {"web", "10.1.0.4"}, {"blue", "10.1.0.5"}, {"dhcp", "192.168.0.7"}, {"unknown", "10.1.0.99"},
	{"link-local", "fe80::1"}, {"host", "10.1.0.1"}, {"relayed", "10.1.0.1"}, {"node", "192.0.2.9"}, {"world", "198.51.100.1"},
}

func stored(spec string) []byte {
	return []byte("{apiVersion: cilium.io/v2, kind: CiliumClusterwideNetworkPolicy, metadata: {name: p}, spec: {" + spec + "}}")
}

// input takes rules for every allocation, which go by way of JSON as they do on a node's disk.
func input(t *testing.T, settings rules.Settings, spec, meta string) rules.Input {
	t.Helper()
	self := endpoint("red", "db", "10.1.0.2")
	in := rules.Input{
		Settings: settings, Self: &self, Mapped: []rules.Ports{{Protocol: rules.TCP, First: 8080, Last: 8080}},
		View: endpoints.NewView(nil, self, endpoint("red", "api", "10.1.0.3"), endpoint("red", "web", "10.1.0.4"),
			endpoint("blue", "api", "10.1.0.5"), endpoint("blue", "dhcp", "192.168.0.7")),
		Host: []netip.Addr{netip.MustParseAddr("10.1.0.1")}, Nodes: []netip.Addr{netip.MustParseAddr("192.0.2.9")},
		Ranges: []netipx.IPRange{netipx.MustParseIPRange("10.1.0.0-10.1.255.255")},
	}
	if spec != "" {
		loaded, err := policy.Load("p", stored("endpointSelector: {}, "+spec))
		written, _ := json.Marshal([]rules.Policy{loaded})
		if err != nil || json.Unmarshal(written, &in.Policies) != nil {
			t.Fatal(spec, err)
		}
	}
	if meta != "" {
		var err error
		if in.Meta, err = rules.ParseMeta(map[string]string{rules.IngressKey: meta}); err != nil {
			t.Fatal(err)
		}
	}
	return in
}

func compile(t *testing.T, in rules.Input) *rules.Set {
	t.Helper()
	set, err := rules.Compile(in)
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func from(address string, port uint16) rules.Packet {
	return rules.Packet{Direction: rules.Ingress, Peer: netip.MustParseAddr(address), Protocol: rules.TCP, Port: port}
}

func admitted(set *rules.Set, port uint16) string {
	var names []string
	for _, peer := range peers {
		packet := from(peer[1], port)
		if packet.Relayed = peer[0] == "relayed"; set.Verdict(packet).Allowed {
			names = append(names, peer[0])
		}
	}
	return strings.Join(names, " ")
}

const (
	everyone = "api web blue dhcp unknown link-local host relayed node world"
	redAPI   = `[{fromEndpoints: [{matchLabels: {"nomad:namespace": red, "nomad:job": api}}]}]`
	stayOpen = "enableDefaultDeny: {ingress: false}, "
)

var (
	open      = rules.Settings{}
	namespace = rules.Settings{Default: "namespace"}
	closed    = rules.Settings{Default: "closed"}
	withHost  = rules.Settings{Default: "closed", AllowHost: true}
)

func TestWhoIsAdmittedAndWhatMustBeKnown(t *testing.T) {
	for name, test := range map[string]struct {
		settings           rules.Settings
		spec, meta         string
		admitted, followed string
	}{
		"open":                            {open, "", "", everyone, "[]"},
		"namespace":                       {namespace, "", "", "api web host node world", "[{red }]"},
		"closed":                          {closed, "", "", "", "[]"},
		"a default of the future":         {rules.Settings{Default: "other"}, "", "", "", "[]"},
		"allowHost":                       {withHost, "", "", "host", "[]"},
		"allowHost against all":           {withHost, "ingressDeny: [{fromEntities: [all]}]", "none", "host", "[]"},
		"audit":                           {rules.Settings{Default: "closed", Audit: true}, "", "", everyone, "[]"},
		"a policy lifts the default":      {namespace, "ingress: " + redAPI, "", "api", "[{red api}]"},
		"one for egress does not":         {closed, "egress: [{}]", "", "", "[]"},
		"nor one that closes nothing":     {closed, stayOpen + "ingress: " + redAPI, "", "api", "[{red api}]"},
		"a selector that matches nothing": {open, `ingress: [{fromEndpoints: [{matchLabels: {job: x}}]}]`, "", "", "[{ }]"},
		"any allocation":                  {open, "ingress: [{fromEndpoints: [{}]}]", "", "api web blue dhcp", "[{ }]"},
		"the world":                       {open, "ingress: [{fromEntities: [world]}]", "", "world", "[]"},
		"every address":                   {open, `ingress: [{fromCIDR: [0.0.0.0/0, "::/0"]}]`, "", "world", "[]"},
		"nodes":                           {open, "ingress: [{fromEntities: [host, remote-node]}]", "", "host node", "[]"},
		"the cluster": {
			open, "ingress: [{fromEntities: [cluster]}]", "", strings.TrimSuffix(everyone, " world"), "[]",
		},
		"the unknown may be denied": {
			open, stayOpen + "ingressDeny: " + redAPI, "", "web blue dhcp host node world", "[{ }]",
		},
		"a deny within a default": {namespace, stayOpen + "ingressDeny: " + redAPI, "", "web host node world", "[{ }]"},
		"a hashed name": {
			open, `ingress: [{fromEndpoints: [{matchLabels: {namespace: red, job: a-b-5719af18823567701f70e9f3}}]}]`,
			"", "", "[{red }]",
		},
		"a job narrows":     {namespace, "", "job=api port=80", "api", "[{red } {red api}]"},
		"in either case":    {open, "", "NAMESPACE=Blue JOB=API", "blue", "[{Blue API}]"},
		"and cannot widen":  {namespace, "", "namespace=blue, world", "world", "[{blue } {red }]"},
		"nor past a policy": {open, "ingress: " + redAPI, "port=80", "api", "[{red api}]"},
	} {
		in := input(t, test.settings, test.spec, test.meta)
		if got := admitted(compile(t, in), 80); got != test.admitted {
			t.Errorf("%s: it admits %q, want %q", name, got, test.admitted)
		}
		if got := fmt.Sprint(in.Scopes()); got != test.followed {
			t.Errorf("%s: it follows %s, want %s", name, got, test.followed)
		}
	}
}

func TestMappedPortsAreOpenOnlyUnderNamespace(t *testing.T) {
	for want, in := range map[string]rules.Input{
		everyone: input(t, namespace, "", ""), "": input(t, closed, "", ""),
		"api": input(t, namespace, "ingress: "+redAPI, ""), "web": input(t, namespace, "", "job=web"),
	} {
		if got := admitted(compile(t, in), 8080); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestWithDHCPOrARangeForEachNodeTheWorldNeedsTheWholeDirectory(t *testing.T) {
	dhcp, perNode := input(t, namespace, "", ""), input(t, namespace, "", "")
	dhcp.Ranges, perNode.Self.Addresses[0].HostLocal = nil, true
	for _, in := range []rules.Input{dhcp, perNode} {
		if got := in.Scopes(); !slices.Equal(got, []endpoints.Scope{{}}) {
			t.Errorf("it follows %v", got)
		}
	}
}

func TestAStampedPacketInIPv6IsNotTheWorlds(t *testing.T) {
	for spec, want := range map[string]string{
		"ingress: [{fromEntities: [world, cluster]}]":       "true false",
		`ingress: [{fromCIDR: ["2001:db8::/32"]}]`:          "true false",
		"ingress: [{fromEntities: [all]}]":                  "true true",
		stayOpen + "ingressDeny: " + redAPI:                 "true false",
		stayOpen + "ingressDeny: [{fromEntities: [world]}]": "false false",
	} {
		set, plain := compile(t, input(t, open, spec, "")), from("2001:db8::7", 80)
		stamped := plain
		stamped.Relayed = true
		if got := fmt.Sprint(set.Verdict(plain).Allowed, set.Verdict(stamped).Allowed); got != want {
			t.Errorf("%s: got %s, want %s", spec, got, want)
		}
	}
}

func TestAnAddressHasOnlyItsNewestHoldersRights(t *testing.T) {
	older, newer := endpoint("red", "api", "10.1.0.3"), endpoint("blue", "api", "10.1.0.3")
	newer.Addresses[0].Since = time.Unix(1, 0)
	in := input(t, namespace, "", "")
	for _, in.View = range []*endpoints.View{endpoints.NewView(nil, older, newer), endpoints.NewView(nil, newer, older)} {
		if verdict := compile(t, in).Verdict(from("10.1.0.3", 80)); verdict.Allowed {
			t.Error(verdict)
		}
	}
}

func TestEndpointsNodesAndRangesChangeOnlyElements(t *testing.T) {
	in := input(t, namespace, stayOpen+"ingressDeny: "+redAPI+", egress: [{toEntities: [cluster]}]", "job=flush-ruleset, world")
	full := compile(t, in).Table()
	in.View, in.Host, in.Nodes, in.Ranges = nil, nil, nil, nil
	empty := compile(t, in).Table()
	if !reflect.DeepEqual(full.Chains, empty.Chains) || len(full.Sets) != len(empty.Sets) ||
		reflect.DeepEqual(full.Sets, empty.Sets) {
		t.Error("the rules differ, or the sets do not")
	}
	written, _ := json.Marshal(full)
	if !strings.Contains(string(written), "ingress-job1-v4") || strings.Contains(string(written), "flush") {
		t.Errorf("the table lacks the job's rule, or has its text: %s", written)
	}
}

func TestAnOutlineLacksOnlyThePeersThatAreAdmitted(t *testing.T) {
	in := input(t, namespace, stayOpen+"ingressDeny: "+redAPI, "job=web")
	for i := range 300 {
		in.View = in.View.With(endpoint("red", "web", fmt.Sprintf("10.1.%d.%d", 1+i/100, i%100)))
	}
	whole, outline := compile(t, in).Table(), compile(t, in).Outline()
	lacking := map[string]uint32{}
	for i, set := range outline.Sets {
		if len(set.Elements) != len(whole.Sets[i].Elements) {
			lacking[set.Name] = set.Size
		}
	}
	want := map[string]uint32{"ingress-allow1-v4": 4 * 303, "ingress-job1-v4": 4 * 301}
	if !reflect.DeepEqual(whole.Chains, outline.Chains) || !reflect.DeepEqual(lacking, want) {
		t.Errorf("the rules differ, or the sets that lack peers have room for %v and not %v", lacking, want)
	}
}

func TestWordsAndReasons(t *testing.T) {
	set := compile(t, input(t, withHost, `ingress: [{fromEndpoints: [{matchLabels: {"nomad:namespace": red}}],
		toPorts: [{ports: [{port: 80, endPort: 90, protocol: TCP}]}]}],
		ingressDeny: [{fromCIDRSet: [{cidr: 198.51.100.0/24, except: [198.51.100.128/25]}]}]`, "job=api"))
	want := `ingress: allow from its node (policy.allowHost)
ingress: deny from 198.51.100.0/24 except 198.51.100.128/25 (policy p, ingressDeny[0])
ingress: allow from nomad:namespace=red on 80-90/tcp (policy p, ingress[0]; 3 addresses)
ingress: drop the rest (policy p closes its ingress)
ingress: of that, keep only from job=api (cnimux.ingress, rule 1; 1 address)
egress: allow all (no policy closes it)`
	if got := strings.Join(set.Words(), "\n"); got != want {
		t.Errorf("got\n%s", got)
	}
	if got := compile(t, input(t, open, "", "none")).Words()[1]; got != "ingress: of that, keep nothing (cnimux.ingress, rule 1)" {
		t.Error(got)
	}
	for address, want := range map[string]string{
		"10.1.0.3": "p|ingress[0]|allowed: policy p, ingress[0] allows from nomad:namespace=red on 80-90/tcp, " +
			"and cnimux.ingress, rule 1 allows from job=api",
		"10.1.0.4": "|cnimux.ingress|dropped: no rule of the job's cnimux.ingress " +
			"allows 80/tcp from 10.1.0.4 (namespace=red job=web)",
		"10.1.0.99": "p||dropped: policy p closes its ingress, and no rule allows 80/tcp from 10.1.0.99 " +
			"(an unknown allocation); no endpoint has that address yet",
		"198.51.100.1": "p|ingressDeny[0]|dropped: policy p, ingressDeny[0] denies from 198.51.100.0/24 except 198.51.100.128/25",
		"10.1.0.2":     "||allowed: an allocation always reaches itself",
		"10.1.0.1":     "|policy.allowHost|allowed: policy.allowHost allows from its node",
	} {
		if v := set.Verdict(from(address, 80)); v.Policy+"|"+v.Rule+"|"+v.String() != want {
			t.Errorf("%s: got %s|%s|%s", address, v.Policy, v.Rule, v)
		}
	}
}

func TestWhatCannotBeUnderstoodOpensNothing(t *testing.T) {
	const all, asBefore = "ingress: [{fromEntities: [all]}]", "api web host node world"
	for written, want := range map[string]string{
		"": asBefore, "{": asBefore, "[a]": asBefore,
		"spec: [a]": asBefore, "specs: {a: [b]}": asBefore, "&a {spec: *a}": asBefore,
		string(stored("endpointSelector: {matchFuture: x}, " + all)):                   asBefore,
		string(stored("endpointSelector: {matchLabels: {job: x}}, future: 1, " + all)): asBefore,
		string(stored("endpointSelector: {}, future: 1, " + stayOpen + all)):           asBefore,
		string(stored("endpointSelector: {}, future: 1, " + all)):                      "",
		string(stored("endpointSelector: {}, " + stayOpen + "ingressDeny: [{x: 1}]")):  "",
	} {
		loaded, err := policy.Load("p", []byte(written))
		in := input(t, namespace, "", "")
		in.Policies = []rules.Policy{loaded}
		if got := admitted(compile(t, in), 80); err == nil || got != want {
			t.Errorf("%q: %v; it admits %q, want %q", written, err, got, want)
		}
	}
}

func TestPastALimitOnlyTheNodeIsAdmitted(t *testing.T) {
	crowd := make([]endpoints.Endpoint, rules.MaxPeers/rules.MaxMetaRules+1)
	for i := range crowd {
		crowd[i] = endpoint("red", "api", fmt.Sprintf("10.1.%d.%d", 1+i>>8, i&255))
	}
	manyPeers := input(t, rules.Settings{AllowHost: true}, "", strings.Repeat("job=api,", rules.MaxMetaRules))
	manyPeers.View = endpoints.NewView(nil, crowd...)
	forty := "{toPorts: [{ports: [" + strings.Repeat("{port: 80},", 40) + "]}]},"
	manyRules := input(t, withHost, "ingress: ["+strings.Repeat(forty, 9)+"]", "")
	for want, in := range map[string]rules.Input{"over 100000 addresses": manyPeers, "the limit is 1000": manyRules} {
		if set, err := rules.Compile(in); err == nil || !strings.Contains(err.Error(), want) || admitted(set, 80) != "host" {
			t.Errorf("got %v and %q, want %q", err, admitted(set, 80), want)
		}
	}
	if manyRules.Policies[0].Fits() == nil || input(t, open, "ingress: ["+forty+"]", "").Policies[0].Fits() != nil {
		t.Error("only the larger policy is too large")
	}
}
