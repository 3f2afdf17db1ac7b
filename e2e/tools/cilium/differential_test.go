// Package cilium compares cnimuxctl's check of policies with Cilium's own parser.
// It lies in this module because the product's must not require Cilium, and so it
// runs the cnimuxctl on the path. `make test-cilium` runs it.
package cilium

import (
	"encoding/json"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v2 "github.com/cilium/cilium/pkg/k8s/apis/cilium.io/v2"
	"github.com/cilium/cilium/pkg/option"
	"github.com/cilium/cilium/pkg/policy/utils"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"
)

var (
	seed   = flag.Uint64("seed", 1, "of the inputs")
	inputs = flag.Int("inputs", 3000, "how many files to make")
)

// load takes a file through the steps of Cilium's folder watcher, and returns its rules as JSON.
func load(file string) (rules string, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	converted, err := yaml.YAMLToJSON([]byte(file))
	if err != nil {
		return "", err
	}
	var policy v2.CiliumNetworkPolicy
	if err := json.Unmarshal(converted, &policy); err != nil {
		return "", err
	}
	parsed, err := policy.Parse(slog.New(slog.DiscardHandler), "default")
	if err != nil {
		return "", err
	}
	utils.RulesToPolicyEntries(parsed) // it panics on some addresses that Parse lets by
	out, err := json.Marshal(parsed)
	// An ICMP type is the same as a number and as a string.
	return strings.ReplaceAll(string(out), `"`, ""), err
}

type verdict struct {
	Error    string
	Policies map[string]string
}

func validate(t *testing.T, files []string) (verdicts []verdict) {
	command := exec.Command("cnimuxctl", "policy", "validate", "--json")
	command.Dir, command.Stderr = t.TempDir(), os.Stderr
	for i, file := range files {
		command.Args = append(command.Args, fmt.Sprint(i))
		if err := os.WriteFile(filepath.Join(command.Dir, fmt.Sprint(i)), []byte(file), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	out, exit := command.Output()
	if err := json.Unmarshal(out, &verdicts); err != nil || len(verdicts) != len(files) {
		t.Fatalf("%d verdicts on %d files: %v, %v", len(verdicts), len(files), err, exit)
	}
	return verdicts
}

func TestCiliumLoadsWhateverIsAccepted(t *testing.T) {
	// The agent's defaults. All that it has off, or that may be off, is off: the L7 proxy above all.
	option.Config.EnableICMPRules, option.Config.EnableNonDefaultDenyPolicies = true, true

	g := generator{rand.New(rand.NewPCG(*seed, 0))}
	damaged := func(i int) bool { return i%3 == 0 }
	files := make([]string, *inputs)
	for i := range files {
		if files[i] = g.document(); damaged(i) {
			files[i] = g.damage(files[i])
		}
	}

	var accepted, compared, fatal int
	var distributed strings.Builder
	for i, verdict := range validate(t, files) {
		meant, unloadable := load(files[i])
		if verdict.Error == "" {
			accepted++
		} else if unloadable != nil {
			fatal++
		}
		for name, canonical := range verdict.Policies {
			distributed.WriteString(canonical)
			rules, err := load(canonical)
			if err != nil {
				t.Fatalf("Cilium refuses this with %v:\n%s\nIt came from\n%s", err, canonical, files[i])
			}
			if faults := validation.IsDNS1123Subdomain(name + ".cnimux.yaml"); len(faults) > 0 {
				t.Fatalf("Cilium would pass over the file of %q: %s", name, faults)
			}
			// Two parsers may well read a damaged file differently.
			if unloadable == nil && !damaged(i) {
				if compared++; rules != meant {
					t.Fatalf("the rules of\n%s\nare\n%s\nbut those distributed are\n%s", files[i], meant, rules)
				}
			}
		}
	}

	t.Logf("of %d files, %d are accepted, of which %d were compared rule by rule; %d of the rest would stop Cilium",
		len(files), accepted, compared, fatal)
	if least := len(files) / 5; accepted < least || compared < least/2 || fatal < least {
		t.Error("that is too few to show anything")
	}
	for _, key := range strings.Fields(`namespace annotations specs description enableDefaultDeny log ingress ingressDeny
		egress egressDeny fromEndpoints fromEntities fromCIDR fromCIDRSet toEndpoints toEntities toCIDR toCIDRSet except
		matchLabels matchExpressions values toPorts endPort protocol icmps family`) {
		if !strings.Contains(distributed.String(), key+":") {
			t.Errorf("no accepted file has %s", key)
		}
	}
}
