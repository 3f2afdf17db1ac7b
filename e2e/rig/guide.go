package rig

import (
	"regexp"
	"slices"
	"strings"
)

// Step is a script from a page, with the output that the page shows for it.
type Step struct{ Script, Output string }

// block is a fenced block of a page, without the indentation that it has in a list.
type block struct{ language, text string }

func (h *Host) blocks(name, heading string) (blocks []block) {
	h.Helper()
	page := h.Read(Root() + "/docs/" + name)
	if heading != "" {
		_, page, _ = strings.Cut(page, "\n## "+heading+"\n")
		page, _, _ = strings.Cut(page, "\n## ")
	}
	for _, match := range regexp.MustCompile("(?ms)^( *)```(\\w+)(\n.*?) *```$").FindAllStringSubmatch(page, -1) {
		blocks = append(blocks, block{match[2], strings.ReplaceAll(match[3], "\n"+match[1], "\n")[1:]})
	}
	return blocks
}

// Guide returns each "sh" block of a page of the manual, and each command of its
// "console" blocks. With a heading, it takes only that section. The scripts lose
// their sudo, as a test is root on its host.
func (h *Host) Guide(name, heading string) (steps []Step) {
	h.Helper()
	asRoot := strings.NewReplacer("sudo ", "").Replace
	for _, b := range h.blocks(name, heading) {
		switch b.language {
		case "sh":
			steps = append(steps, Step{Script: asRoot(b.text)})
		case "console":
			for _, exchange := range strings.Split("\n"+b.text, "\n$ ")[1:] {
				command, output, _ := strings.Cut(exchange, "\n")
				steps = append(steps, Step{asRoot(command), strings.TrimSpace(output)})
			}
		}
	}
	if len(steps) == 0 {
		h.Fatalf("%s has no steps under %q", name, heading)
	}
	return steps
}

// Listing returns the first block in a language on a page of the manual.
func (h *Host) Listing(name, language string) string {
	h.Helper()
	blocks := h.blocks(name, "")
	i := slices.IndexFunc(blocks, func(b block) bool { return b.language == language })
	if i < 0 {
		h.Fatalf("%s has no %s", name, language)
	}
	return blocks[i].text
}

// Printed fails the test unless output is what the page shows for a step.
func (h *Host) Printed(step Step, output string) {
	h.Helper()
	if !Shows(step.Output, output) {
		h.Errorf("%s\nprinted:\n%s\nthe guide shows:\n%s", step.Script, output, step.Output)
	}
}

// Shows reports whether output is what a page shows, where "…" stands for any
// text, and a run of spaces for any other.
func Shows(shown, output string) bool {
	pattern := strings.ReplaceAll(regexp.QuoteMeta(shown), "…", ".*")
	pattern = regexp.MustCompile(` +`).ReplaceAllString(pattern, " +")
	return regexp.MustCompile(`(?s)^` + pattern + `$`).MatchString(output)
}
