package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/cnimux/cnimux/internal/policy"
)

func policyCommand() *cli.Command {
	return &cli.Command{
		Name:  "policy",
		Usage: "keep Cilium policies for every node",
		Subcommands: []*cli.Command{{
			Name:        "validate",
			Usage:       "check files as put does, without Nomad",
			ArgsUsage:   "FILE...",
			Description: examples("cnimuxctl policy validate policies/*.yaml", "before a merge"),
			Action:      validatePolicies,
		}},
	}
}

// readPolicies checks a file, or standard input for "-".
func readPolicies(path string) ([]policy.Policy, error) {
	file := os.Stdin
	if path != "-" {
		var err error
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	content, err := io.ReadAll(io.LimitReader(file, policy.MaxFile+1))
	if err != nil {
		return nil, err
	}
	return policy.Parse(path, content)
}

// policyFile is validate's verdict on one file.
type policyFile struct {
	File     string            `json:"file"`
	Error    string            `json:"error,omitempty"`
	Warnings []string          `json:"warnings,omitempty"`
	Policies map[string]string `json:"policies,omitempty"` // by name, as they would be distributed
}

func validatePolicies(c *cli.Context) error {
	if !c.Args().Present() {
		return errors.New("name the files to check, or - for standard input")
	}
	var files []policyFile
	var faults, warnings int
	for _, path := range c.Args().Slice() {
		file := policyFile{File: path, Policies: map[string]string{}}
		policies, err := readPolicies(path)
		if err != nil {
			file.Error = err.Error()
			faults++
		}
		for _, p := range policies {
			file.Policies[p.Name] = string(p.Canonical)
			file.Warnings = append(file.Warnings, p.Warnings...)
		}
		warnings += len(file.Warnings)
		files = append(files, file)
	}
	err := show(c, files, func(p *page) {
		for _, file := range files {
			for _, warning := range file.Warnings {
				fmt.Fprintf(p, "%s: ", p.paint("warning"))
				p.line("%s", warning)
			}
			if file.Error != "" {
				fmt.Fprintf(p, "%s: ", p.paint("error"))
				p.line("%s", file.Error)
			}
		}
		p.line("%s: %s, %s", count(len(files), "file"), count(faults, "error"), count(warnings, "warning"))
	})
	if err == nil && faults > 0 {
		return errReported
	}
	return err
}
