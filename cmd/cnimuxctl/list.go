package main

import (
	"github.com/urfave/cli/v2"
)

func listCommand() *cli.Command {
	return &cli.Command{
		Name:  "list",
		Usage: "show every allocation's networks and addresses",
		Description: examples(
			"sudo cnimuxctl list", "one line for each interface",
			"sudo cnimuxctl list --json", "the same, with all that inspect shows"),
		Before: arguments(0),
		Action: list,
	}
}

func list(c *cli.Context) error {
	keys, err := keysOf(c)
	if err != nil {
		return err
	}
	all, err := describeAll(c, keys)
	if err != nil {
		return err
	}
	return show(c, all, func(p *page) {
		rows := [][]string{{"ALLOCATION", "STATE", "JOB", "NETWORK", "INTERFACE", "ADDRESSES"}}
		for _, alloc := range all {
			if len(alloc.Attachments) == 0 {
				alloc.Attachments = []attachment{{Network: "-", Interface: "-"}}
			}
			for _, a := range alloc.Attachments {
				rows = append(rows, []string{
					shortID(alloc.ID), alloc.State, alloc.Job.String(), a.Network, a.Interface, a.addresses(),
				})
			}
		}
		p.table(rows, 1)
	})
}

// shortID cuts an allocation's id as Nomad does, and leaves any other whole.
func shortID(id string) string {
	if len(id) == 36 && id[8] == '-' {
		return id[:8]
	}
	return id
}
