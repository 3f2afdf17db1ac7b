package result

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"reflect"
	"testing"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
)

func decode(t *testing.T, text string) *types100.Result {
	t.Helper()
	r, err := Decode([]byte(text))
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return r
}

func TestMerge(t *testing.T) {
	const a, b = `{"address": "10.1.0.2/24"}`, `{"address": "10.2.0.2/24"}`
	for name, test := range map[string]struct {
		parts []string // pairs of an interface and its result
		want  string
	}{
		"an address with no interface is tied to its own": {
			[]string{"eth1", `{"ips": [` + a + `]}`, "eth2", `{"interfaces": [{"name": "veth"}], "ips": [{"address": "10.2.0.2/24", "interface": -1}]}`},
			`{"interfaces": [{"name": "eth1", "sandbox": "/ns"}, {"name": "veth"}, {"name": "eth2", "sandbox": "/ns"}],
			"ips": [{"address": "10.1.0.2/24", "interface": 0}, {"address": "10.2.0.2/24", "interface": 2}]}`,
		},
		"an address that would be advertised before the primary's stays out": {
			[]string{"eth0", `{"ips": [` + a + `]}`, "data0", `{"ips": [` + b + `]}`},
			`{"interfaces": [{"name": "eth0", "sandbox": "/ns"}, {"name": "data0", "sandbox": "/ns"}], "ips": [{"address": "10.1.0.2/24", "interface": 0}]}`,
		},
		"unless the primary has none": {
			[]string{"eth0", `{}`, "data0", `{"ips": [` + b + `]}`},
			`{"interfaces": [{"name": "data0", "sandbox": "/ns"}], "ips": [{"address": "10.2.0.2/24", "interface": 0}]}`,
		},
		"a host's link does not hide the sandbox's": {
			[]string{"eth0", `{"ips": [` + a + `]}`, "eth1", `{"interfaces": [{"name": "eth0"}, {"name": "eth1"}], "ips": [{"address": "10.2.0.2/24", "interface": 1}]}`},
			`{"interfaces": [{"name": "eth0", "sandbox": "/ns"}, {"name": "eth1", "sandbox": "/ns"}],
			"ips": [{"address": "10.1.0.2/24", "interface": 0}, {"address": "10.2.0.2/24", "interface": 1}]}`,
		},
		"loopback is never advertised": {[]string{"eth0", `{"ips": [{"address": "127.0.0.1/8"}]}`}, `{}`},
		"DNS keeps its order, without repeats": {
			[]string{"eth0", `{"dns": {"nameservers": ["b", "a"], "search": ["x"]}}`, "eth1", `{"dns": {"nameservers": ["a", "c"], "domain": "d", "search": ["x"]}}`},
			`{"dns": {"nameservers": ["b", "a", "c"], "domain": "d", "search": ["x"]}}`,
		},
	} {
		var parts []Part
		for i := 0; i < len(test.parts); i += 2 {
			parts = append(parts, Part{test.parts[i], decode(t, test.parts[i+1])})
		}
		got, _ := json.Marshal(Merge(nil, "/ns", parts...))
		if want, _ := json.Marshal(decode(t, test.want)); string(got) != string(want) {
			t.Errorf("%s:\n got %s\nwant %s", name, got, want)
		}
	}
}

func TestDecodeRefusesWhatIsNoResult(t *testing.T) {
	for _, text := range []string{"", "null", "[]", `{"ips": [{}]}`, `{"interfaces": [null]}`, `{"routes": [{}]}`, `{"ip4": {}}`, `{"ips": 1}`, `{"code": 11, "msg": "no"}`} {
		if r, err := Decode([]byte(text)); err == nil {
			t.Errorf("%q became %+v", text, r)
		}
	}
}

// randomResult has host links before and after its own, and one address of each family.
func randomResult(random *rand.Rand, n int, owners map[string]string) *types100.Result {
	r, link := &types100.Result{}, fmt.Sprint("eth", n)
	for range random.IntN(3) {
		r.Interfaces = append(r.Interfaces, &types100.Interface{Name: []string{"br0", "eth0", "eth3"}[random.IntN(3)]})
	}
	index := []*int{nil, new(len(r.Interfaces)), new(99)}[random.IntN(3)]
	r.Interfaces = append(r.Interfaces, &types100.Interface{Name: link, Sandbox: "/ns"}, &types100.Interface{Name: "veth"})
	for _, text := range []string{fmt.Sprintf("10.%d.0.2/24", n), fmt.Sprintf("fd00:%d::2/64", n+1)}[:1+random.IntN(2)] {
		ip, subnet, _ := net.ParseCIDR(text)
		r.IPs = append(r.IPs, &types100.IPConfig{Interface: index, Address: net.IPNet{IP: ip, Mask: subnet.Mask}})
		owners[text] = link + " in /ns"
	}
	return r
}

func TestEveryAddressKeepsItsInterfaceInAnyVersions(t *testing.T) {
	random, versions := rand.New(rand.NewPCG(1, 2)), version.All.SupportedVersions()
	through := func(r *types100.Result, among []string) *types100.Result {
		data, err := Encode(r, among[random.IntN(len(among))])
		if err != nil {
			t.Fatal(err)
		}
		return decode(t, string(data))
	}
	for range 1000 {
		want := map[string]string{}
		var prev *types100.Result
		if random.IntN(2) == 0 {
			prev = Merge(nil, "/ns", Part{"eth9", randomResult(random, 9, want)})
		}
		var parts []Part
		for n := range 1 + random.IntN(6) {
			parts = append(parts, Part{fmt.Sprint("eth", n), through(randomResult(random, n, want), versions)})
		}
		merged, got := through(Merge(prev, "/ns", parts...), versions[2:]), map[string]string{}
		byName := map[string]*types100.Interface{} // as Nomad reads it: the last of a name wins
		for _, link := range merged.Interfaces {
			byName[link.Name] = link
		}
		for _, ip := range merged.IPs {
			link := byName[merged.Interfaces[*ip.Interface].Name]
			got[ip.Address.String()] = link.Name + " in " + link.Sandbox
		}
		if !reflect.DeepEqual(got, want) {
			t.Fatalf("\n got %v\nwant %v", got, want)
		}
	}
}
