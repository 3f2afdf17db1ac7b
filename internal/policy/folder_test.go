package policy

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestAFolderFollowsWhatIsStoredAndSparesTheOperatorsFiles(t *testing.T) {
	dir := t.TempDir()
	db, newer := withPort("port: 1"), withPort("port: 2")
	file := func(stored string) string { return header + string(parseOne(t, stored).Canonical) }
	operators := map[string]string{"db.yaml": "mine", "own.cnimux.yaml": "mine too", "copy.yaml": file(db)}
	for name, content := range operators {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	type files = map[string]string
	for _, step := range []struct {
		name           string
		stored         files
		after          time.Duration
		changes, fault string
		want           string // in db.cnimux.yaml
	}{
		{"put", files{"db": db}, 0, "{[db] []}", "", file(db)},
		{"no change", files{"db": db}, time.Hour, "{[] []}", "", file(db)},
		{"broken", files{"db": withPort("port: x")}, 0, "{[] []}", "is not a port", file(db)},
		{"one fault holds up no other", files{"a": "[", "db": newer}, 0, "{[db] []}", "a: it is not YAML", file(newer)},
		{"a path for a name", files{"../db": db, "db": newer}, 0, "{[] []}", "the policy of that name", file(newer)},
		{"the operator's name", files{"own": named("own", db), "db": newer}, 0, "{[] []}", "did not write it", file(newer)},
		{"delete", nil, time.Hour, "{[] [db]}", "", tombstone},
		{"soon after", nil, 0, "{[] []}", "", tombstone},
		{"put again", files{"db": db}, time.Hour, "{[db] []}", "", file(db)},
		{"delete again", nil, 0, "{[] [db]}", "", tombstone},
		{"long after", nil, time.Hour, "{[] []}", "", ""},
	} {
		stored := map[string][]byte{}
		for name, content := range step.stored {
			stored[name] = []byte(content)
		}
		now := time.Now().Add(step.after - tombstoneLife/2)
		changes, err := Folder(dir).Converge(stored, now)
		if fmt.Sprint(changes) != step.changes || (err == nil) != (step.fault == "") || !strings.Contains(fmt.Sprint(err), step.fault) {
			t.Errorf("%s: the changes %v, and %v", step.name, changes, err)
		}
		got, want := files{}, maps.Clone(operators)
		if step.want != "" {
			want["db.cnimux.yaml"] = step.want
		}
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			got[entry.Name()] = read(t, filepath.Join(dir, entry.Name()))
		}
		if !maps.Equal(got, want) {
			t.Fatalf("%s: the folder has %q", step.name, got)
		}
	}
}

// Cilium exits if its folder is missing, so one that is missing is not Cilium's.
func TestAMissingFolderIsReportedAndNotMade(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "mistyped")
	_, err := Folder(dir).Converge(map[string][]byte{"db": []byte(withRule(""))}, time.Now())
	if _, missing := os.Stat(dir); missing == nil || !strings.Contains(fmt.Sprint(err), "static-cnp-path") {
		t.Errorf("got %v, and the folder: %v", err, missing)
	}
}
