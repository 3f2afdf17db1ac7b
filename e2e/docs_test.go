package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/cnimux/cnimux/e2e/rig"
)

// filesUnder returns the content of each file below dir whose name ends in suffix.
func filesUnder(t *testing.T, dir, suffix string) map[string]string {
	t.Helper()
	files, root := map[string]string{}, os.DirFS(filepath.Join(rig.Root(), dir))
	err := fs.WalkDir(root, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || !strings.HasSuffix(path, suffix) {
			return err
		}
		content, err := fs.ReadFile(root, path)
		files[path] = string(content)
		return err
	})
	if err != nil || len(files) == 0 {
		t.Fatalf("%d files in %s: %v", len(files), dir, err)
	}
	return files
}

func sourceOf(t *testing.T, dir string) (all string) {
	t.Helper()
	for _, content := range filesUnder(t, dir, ".go") {
		all += content
	}
	return all
}

func TestEveryExampleIsUsedByATest(t *testing.T) {
	tests := sourceOf(t, "e2e")
	for name := range filesUnder(t, "examples", "") {
		if !strings.Contains(tests, `"`+name+`"`) {
			t.Errorf("no test names examples/%s", name)
		}
	}
}

func TestTheDocsNameOnlyTestsAndFilesThatExist(t *testing.T) {
	source := sourceOf(t, ".")
	for page, content := range filesUnder(t, ".", ".md") {
		for _, test := range regexp.MustCompile(`\bTest[A-Z]\w+`).FindAllString(content, -1) {
			if !strings.Contains(source, "func "+test+"(") {
				t.Errorf("%s names %s", page, test)
			}
		}
		for _, link := range regexp.MustCompile(`\]\(([^):#]+)[)#]`).FindAllStringSubmatch(content, -1) {
			if _, err := os.Stat(filepath.Join(rig.Root(), filepath.Dir(page), link[1])); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
	}
}
