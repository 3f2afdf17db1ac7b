package endpoints

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cnimux/cnimux/internal/cluster"
)

// epoch is before testing/synctest's clock starts.
var epoch = time.Date(1999, 1, 1, 0, 0, 0, 0, time.UTC)

func at(address string, second int) Address {
	since := epoch.Add(time.Duration(second) * time.Second)
	return Address{Network: "lan", Prefix: netip.MustParsePrefix(address + "/24"), Since: since}
}

func of(namespace, job, alloc, node string, addresses ...Address) *Endpoint {
	return &Endpoint{Namespace: namespace, Job: job, Alloc: alloc, NodeID: node, Addresses: addresses, Ready: true}
}

func names(all ...*Endpoint) string {
	var allocs []string
	for _, e := range all {
		if e != nil {
			allocs = append(allocs, e.Alloc)
		}
	}
	slices.Sort(allocs)
	return strings.Join(allocs, " ")
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAnyNameHasAPathAndSelectsOnlyItself(t *testing.T) {
	long := strings.Repeat("é", 5000)
	texts := []string{
		"a", "A", "a-", "a.b", "a~b", "a/b", "ab", "../x", "~marker", "~held", "/", "日本", "中国", long + "1", long + "2",
	}
	var all []Endpoint
	for _, namespace := range texts {
		for _, job := range texts {
			all = append(all, *of(Clip(namespace), Clip(job), fmt.Sprintf("%036d", len(all)), "node"))
		}
	}
	view, valid := NewView([]Scope{{}}, all...), regexp.MustCompile(`^endpoints/[0-9a-f/]{1,118}$`)
	for i, e := range all {
		scope := Scope{texts[i/len(texts)], texts[i%len(texts)]}
		if path := e.Path(); !valid.MatchString(path) || !isEndpoint(path) || !strings.HasPrefix(path, scope.folder().prefix()) {
			t.Errorf("%.40q has the path %s", scope, path)
		}
		equal(t, fmt.Sprintf("%.40q", scope), names(view.Select(scope)...), e.Alloc)
	}
}

func TestWhatAScopeSelectsAndCovers(t *testing.T) {
	child := of("prod", "batch/dispatch-1", "child", "n")
	child.Parent = "batch"
	view := NewView([]Scope{{"prod", "my-db"}, {"test", ""}},
		*child, *of("prod", "My_DB", "odd", "n"), *of("prod", "my-db", "plain", "n"), *of("test", "my-db", "other", "n"))
	for _, row := range []struct {
		scope             Scope
		selected, similar string
		covered           bool
	}{
		{Scope{"prod", "my-db"}, "plain", "odd plain", true},
		{Scope{"PROD", "my.db"}, "", "odd plain", true},
		{Scope{"prod", "batch"}, "child", "child", false},
		{Scope{"prod", "batch/dispatch-1"}, "child", "child", false},
		{Scope{"prod", ""}, "child odd plain", "child odd plain", false},
		{Scope{"test", "absent"}, "", "", true},
		{Scope{"", "my-db"}, "other plain", "child odd other plain", false},
	} {
		got := []any{names(view.Select(row.scope)...), names(view.Similar(row.scope)...), view.Covers(row.scope)}
		equal(t, fmt.Sprint(row.scope), got, []any{row.selected, row.similar, row.covered})
	}
}

func TestWhoHoldsAnAddressInEitherOrder(t *testing.T) {
	claim := func(alloc, node string, second int, local, hostLocal bool) Endpoint {
		address := at("10.0.0.5", second)
		address.Local, address.HostLocal = local, hostLocal
		return *of("ns", "job", alloc, node, address)
	}
	for name, row := range map[string]struct {
		a, b Endpoint
		want string
	}{
		"the newer":                        {claim("a", "n2", 1, false, false), claim("b", "n3", 2, false, false), "b"},
		"the newer, over the node's own":   {claim("a", "n1", 1, false, false), claim("b", "n3", 2, false, false), "b"},
		"the node's own bridge":            {claim("a", "n1", 1, true, true), claim("b", "n2", 2, true, true), "a"},
		"no one on other nodes' bridges":   {claim("a", "n2", 1, true, true), claim("b", "n3", 2, true, true), ""},
		"the node's own from host-local":   {claim("a", "n1", 1, false, true), claim("b", "n2", 2, false, true), "a"},
		"another's from host-local, a LAN": {claim("a", "n2", 1, false, true), claim("b", "n3", 2, true, true), "a"},
		"a tie, the same way on each node": {claim("a", "n2", 1, false, false), claim("b", "n3", 1, false, false), "a"},
	} {
		for _, view := range []*View{NewView(nil, row.a, row.b), NewView(nil, row.b).With(row.a)} {
			equal(t, name, names(view.Holder("n1", netip.MustParseAddr("10.0.0.5"))), row.want)
		}
	}
}

func sample() *Endpoint {
	address := at("10.0.0.5", 1)
	address.Interface, address.Plugin, address.Primary, address.Local, address.HostLocal = "eth0", "bridge", true, true, true
	return &Endpoint{
		Alloc: "5f3a0c1e-0000-4000-8000-000000000001", Namespace: "prod", Job: "db/dispatch-1", Parent: "db", Group: "main", Index: 2,
		NodeID: "node-id", Node: "node-1", Conflist: "multi", Labels: []string{"nomad:job=db"}, Ready: true,
		Meta: map[string]string{"cnimux.ingress": "job=api"}, Addresses: []Address{address},
		Ports: []Port{{"sql", 25432, 5432}}, Services: []string{"postgres"},
	}
}

func TestFormat1StillOpens(t *testing.T) {
	text, err := os.ReadFile("testdata/format-1.json")
	must(t, err)
	const path = "endpoints/" +
		"6754af9632a2745e85c293e5/7bdc25d1694ef984782a16f6/36ccb8af63c695cf19343a02/5f3a0c1e-0000-4000-8000-000000000001"
	items := map[string]string{"format": "1", "endpoint": string(text)}
	variable := &cluster.Variable{Path: path, Modified: time.Now(), Items: items}
	got := decode(variable)
	got.Published = time.Time{}
	equal(t, "the variable", got, sample())

	view, err := Load("testdata/format-1")
	must(t, err)
	equal(t, "the file", []any{view.NodeID(), view.Covers(Scope{"prod", "db"}), view.All()},
		[]any{"node-id", true, []*Endpoint{sample()}})

	variable.Modified = epoch
	equal(t, "a time from a clock that is ahead", decode(variable).Addresses[0].Since, epoch)
	variable.Path = of("other", "db", sample().Alloc, "node-id").Path()
	equal(t, "under another namespace's path", decode(variable).Alloc, "")
	variable.Path, variable.Items["format"] = path, "2"
	equal(t, "a later format", decode(variable).Alloc, "")
}

func TestAViewOfAnySizeComesBackFromDisk(t *testing.T) {
	for _, size := range []int{0, 1, partSize, partSize + 1, 3 * partSize} {
		var all []Endpoint
		for i := range size {
			all = append(all, *of("prod", "db", fmt.Sprint(i), "n", at("10.0.0.5", i)))
		}
		dir, saved := t.TempDir(), NewView([]Scope{{}}, all...)
		must(t, saved.Save(dir))
		loaded, err := Load(dir)
		equal(t, fmt.Sprint(size), []any{loaded.All(), loaded.Covers(Scope{}), err}, []any{saved.All(), true, nil})
	}
}

func TestADamagedFileSaysWhatToDo(t *testing.T) {
	dir := t.TempDir()
	view, err := Load(dir)
	equal(t, "no file", []any{view == nil, err, view.Covers(Scope{}), len(view.All())}, []any{true, nil, false, 0})
	must(t, NewView(nil, *sample()).Save(dir))
	must(t, os.Truncate(filepath.Join(dir, "cluster/endpoints/view"), 100))
	_, err = Load(dir)
	equal(t, fmt.Sprint(err), strings.Contains(fmt.Sprint(err), "restart cnimux-agent"), true)
}

func TestAFileThatCannotBeReadIsNotCalledDamaged(t *testing.T) {
	dir := t.TempDir()
	must(t, os.MkdirAll(file(dir), 0o700))
	_, err := Load(dir)
	equal(t, fmt.Sprint(err), strings.Contains(fmt.Sprint(err), "is a directory"), true)
}

func TestALargeEndpointLosesAnythingButLabels(t *testing.T) {
	e := sample()
	e.Services = slices.Repeat([]string{"service"}, 5000)
	items, err := e.Items()
	must(t, err)
	got := decode(&cluster.Variable{Path: e.Path(), Items: items})
	equal(t, "services, ports and labels", []int{len(got.Services), len(got.Ports), len(got.Labels)}, []int{0, 1, 1})
	e.Labels = e.Services
	_, err = e.Items()
	equal(t, fmt.Sprint(err), strings.Contains(fmt.Sprint(err), "list fewer keys in nomad.meta"), true)
}
