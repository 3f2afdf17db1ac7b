package cilium

import (
	"math/rand/v2"
	"slices"
	"strings"
)

// generator writes policies from Cilium's grammar, not from cnimux's, as YAML in
// flow style. Most of its choices are sound, and the odd ones lie at the edges.
type generator struct{ *rand.Rand }

// odds is how many choices there are for each odd one.
const odds = 45

func (g generator) pick(from ...string) string { return from[g.IntN(len(from))] }

// word picks from the first of two lists, and seldom from the second. A "|" parts the words.
func (g generator) word(sound, odd string) string {
	if g.IntN(odds) == 0 {
		return g.pick(strings.Split(odd+`|~|""|[]|{}|true|-1|1.5`, "|")...)
	}
	return g.pick(strings.Split(sound, "|")...)
}

func (g generator) list(item func() string) string {
	count := 1 + g.IntN(2)
	if g.IntN(2*odds) == 0 {
		return g.pick("[]", "~", "[~]", item(), "["+strings.Repeat(item()+", ", 40+g.IntN(2))+"]")
	}
	var items []string
	for range count {
		items = append(items, item())
	}
	return "[" + strings.Join(items, ", ") + "]"
}

func (g generator) words(sound, odd string) string {
	return g.list(func() string { return g.word(sound, odd) })
}

func (g generator) object(members ...string) string {
	members = slices.DeleteFunc(members, func(member string) bool { return member == "" || g.IntN(4*odds) == 0 })
	g.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
	return "{" + strings.Join(members, ", ") + "}"
}

// oneIn returns the member once in so many times.
func (g generator) oneIn(times int, member string) string {
	if g.IntN(times) == 0 {
		return member
	}
	return ""
}

func (g generator) document() string {
	kind, namespace := "CiliumClusterwideNetworkPolicy", ""
	if g.IntN(4) == 0 {
		kind, namespace = "CiliumNetworkPolicy", "namespace: "+g.word("prod|default", "Prod|a.b|a_b")
	}
	metadata := g.object("name: "+g.word(`db|a.b-c|"0"|`+long(50), "Db|a_b|a..b|-a|a/b|"+long(250)), namespace,
		g.oneIn(5, "labels: "+g.labels()), g.oneIn(5, "annotations: {a/b: "+g.text()+"}"),
		g.oneIn(odds, g.pick("uid: 1", "generation: x", "creationTimestamp: never")))
	rules := g.pick("spec: "+g.spec(), "spec: "+g.spec(), "specs: "+g.list(g.spec))
	return "apiVersion: cilium.io/v2\nkind: " + kind + "\nmetadata: " + metadata + "\n" + rules + "\n"
}

func long(length int) string { return strings.Repeat("a", length) }

func (g generator) text() string {
	return g.word(`plain words|"a: b # c"|'it''s'|"\0\a\e\x7f\x85\xa0"|"\u2028\u2029\ufeff\ufffe"|"日本 \U0001F600"|" a\n\n b\t"|`+
		`"---"|"`+strings.Repeat(`word  \n `, 200)+`"`, `no|2026-01-01|!!binary aGk=|!x y|"\ud800"`)
}

func (g generator) spec() string {
	directions := []string{
		"ingress: " + g.list(func() string { return g.rule("from") }),
		"ingressDeny: " + g.list(func() string { return g.rule("from") }),
		"egress: " + g.list(func() string { return g.rule("to") }),
		"egressDeny: " + g.list(func() string { return g.rule("to") }),
	}
	first := g.IntN(len(directions))
	return g.object("endpointSelector: "+g.selector(), directions[first], g.oneIn(4, directions[(first+1+g.IntN(3))%4]),
		g.oneIn(3, "description: "+g.text()),
		g.oneIn(6, "log: {value: "+g.word("audit", long(33))+"}"),
		g.oneIn(6, "enableDefaultDeny: {"+g.pick("ingress", "egress")+": "+g.word("true|false", `no|"true"|True|0`)+"}"),
		g.oneIn(odds, g.pick("nodeSelector: {}", "labels: [{value: x}]", "Ingress: 1")))
}

func (g generator) rule(direction string) string {
	peers := func() string {
		return direction + g.pick(
			"Endpoints: "+g.list(g.selector),
			"Entities: "+g.words("all|world|world-ipv4|world-ipv6|cluster|host|remote-node|init|health|unmanaged|ingress|"+
				"kube-apiserver|none", "Host|node|cluster-mesh"),
			"CIDR: "+g.words(`10.0.0.0/8|10.1.2.3|10.1.2.3/8|0.0.0.0/0|"::/0"|"::"|"2001:DB8::1"|"fd00::/64"`, oddPrefixes),
			"CIDRSet: "+g.list(g.prefixSet))
	}
	ports := "toPorts: " + g.list(func() string {
		return g.object("ports: "+g.list(g.port), g.oneIn(odds, g.pick(
			"rules: {http: [{method: GET}]}", "rules: {dns: [{matchName: a}]}", `serverNames: [""]`, "listener: {name: a}")))
	})
	icmps := "icmps: " + g.list(func() string { return g.object("fields: " + g.list(g.icmp)) })
	return g.object(g.pick(peers(), peers(), ""), g.pick(ports, ports, icmps, ""),
		g.oneIn(odds, g.pick(peers(), icmps, direction+"Nodes: [{}]", direction+"Requires: [{}]", "toFQDNs: [{matchName: '['}]")))
}

const oddPrefixes = `10.0.0.0/33|10.0.0/8|010.0.0.0/8|10.0.0.0/08|10.0.0.0/|"fe80::1%eth0"|"fe80::1%a/b"|"fe80::%1/64"|` +
	`"::ffff:10.0.0.1"|"::ffff:10.0.0.0/104"|"::/129"|example.com|" 10.0.0.0/8"`

func (g generator) prefixSet() string {
	if g.IntN(3) == 0 {
		return g.object(`cidr: "fd00::/8"`, g.oneIn(2, "except: "+g.words(`"fd00::/8"|"fd01::1/128"`, `10.0.0.0/8|"fd00::/7"`)))
	}
	return g.object("cidr: "+g.word("10.0.0.0/8|10.9.9.9/8|0.0.0.0/0", "10.0.0.1|"+oddPrefixes),
		g.oneIn(2, "except: "+g.words("10.1.0.0/16|10.0.0.0/8|10.1.2.3/24", `11.0.0.0/16|10.0.0.0/7|10.0.0.1|"::/0"|`+oddPrefixes)),
		g.oneIn(odds, "cidrGroupRef: a"))
}

func (g generator) port() string {
	return g.object("port: "+g.word(`"80"|'1'|"443"|"65535"|"5432"|"53"|"0"|8080`, `"65536"|"010"|"08"|0x50|"1_0"|"+1"|http|"a--b"|1e3`),
		g.oneIn(4, "endPort: "+g.word(`65535|65535|9000|"65535"`, "0|65536|4294967296|0o7|x")),
		g.oneIn(2, "protocol: "+g.word("TCP|UDP|SCTP|ANY|tcp|Any", "ICMP|GRE|VRRP|ſctp|6")))
}

func (g generator) icmp() string {
	return g.object("type: "+g.word(`0|8|255|"3"|EchoRequest|EchoReply|DestinationUnreachable|TimeExceeded|ParameterProblem`,
		`256|Echo|PacketTooBig|echorequest|"00"|99999999999`), g.oneIn(2, "family: "+g.word("IPv4|IPv6", "ipv4|4")))
}

func (g generator) key() string {
	return g.word(`"nomad:namespace"|"nomad:job"|"nomad:meta.A_b"|"k8s:io.kubernetes.pod.namespace"|"reserved:host"|"reserved:init"|`+
		`app|"no"|"nomad:example.com/a"|"s:`+long(63)+`"|"`+strings.Repeat(long(62)+".", 4)+`a/b"`,
		`":a"|"a:"|"a:b:c"|"a-b:c"|$host|a=b|"cidr:a"|A.com/b|a/b/c|/a|a/|é|"a\n"|`+long(64)+"|"+strings.Repeat(long(62)+".", 4)+"aa/b")
}

func (g generator) value() string {
	return g.word(`prod|web|a.b_C-d|""|"1.10"|"no"|db|api|7|`+long(63), `-a|a-|a/b|a b|é|"a\n"|yes|0x1F|`+long(64))
}

func (g generator) labels() string {
	return g.object(g.key()+": "+g.value(), g.oneIn(3, g.key()+": "+g.value()))
}

func (g generator) selector() string {
	return g.object(g.oneIn(2, "matchLabels: "+g.labels()), g.oneIn(3, "matchExpressions: "+g.list(func() string {
		if g.IntN(2) == 0 {
			return g.object("key: "+g.key(), "operator: "+g.word("Exists|DoesNotExist", "In|exists"))
		}
		return g.object("key: "+g.key(), "operator: "+g.word("In|NotIn", "Exists|Gt"), "values: "+g.list(g.value))
	})))
}

// damage cuts out a few bytes, or puts in something that means much to YAML.
func (g generator) damage(file string) string {
	at := g.IntN(len(file))
	if g.IntN(2) == 0 {
		return file[:at] + file[min(at+1+g.IntN(3), len(file)):]
	}
	return file[:at] + g.pick(" ", "\t", "\r\n", "\n---\n", "#", ":", ",", `"`, "'", `\`, "&a ", "*a", "? ", "!!str ", "<<: ",
		"0", "-", ".", "\ufeff", "\u0085", "\u2028", "\xff") + file[at:]
}
