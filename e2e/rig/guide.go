package rig

import (
	"regexp"
	"strings"
)

// Step is a script from a page, with the output that the page shows for it.
type Step struct{ Script, Output string }

// Guide returns each "sh" block of a page of the manual, and each command of its
// "console" blocks. With a heading, it takes only that section.
func (h *Host) Guide(name, heading string) (steps []Step) {
	h.Helper()
	page := h.Read(Root() + "/docs/" + name)
	if heading != "" {
		_, page, _ = strings.Cut(page, "\n## "+heading+"\n")
		page, _, _ = strings.Cut(page, "\n## ")
	}
	defer func() {
		if len(steps) == 0 {
			h.Fatalf("%s has no steps under %q", name, heading)
		}
	}()
	for _, block := range regexp.MustCompile("(?ms)^```(sh|console)\n(.*?)^```$").FindAllStringSubmatch(page, -1) {
		if block[1] == "sh" {
			steps = append(steps, Step{Script: block[2]})
			continue
		}
		for _, exchange := range strings.Split("\n"+block[2], "\n$ ")[1:] {
			command, output, _ := strings.Cut(exchange, "\n")
			steps = append(steps, Step{command, strings.TrimSpace(output)})
		}
	}
	return steps
}

// Shows reports whether output is what a page shows, where "…" stands for any
// text, and a run of spaces for any other.
func Shows(shown, output string) bool {
	pattern := strings.ReplaceAll(regexp.QuoteMeta(shown), "…", ".*")
	pattern = regexp.MustCompile(` +`).ReplaceAllString(pattern, " +")
	return regexp.MustCompile(`(?s)^` + pattern + `$`).MatchString(output)
}
