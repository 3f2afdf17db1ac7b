package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// This file finds the allocation that a command line names.

func networkFlag() cli.Flag {
	return &cli.StringFlag{Name: "network", Usage: "choose the conflist `NAME`, if the container is in several"}
}

func allocationIDs(c *cli.Context) (ids []string) {
	keys, _ := keysOf(c)
	for _, key := range keys {
		ids = append(ids, shortID(key.ContainerID))
	}
	return ids
}

// findAllocation returns the one record whose id starts with prefix.
func findAllocation(c *cli.Context, prefix string) (stored, error) {
	keys, err := keysOf(c)
	if err != nil {
		return stored{}, err
	}
	network := c.String("network")
	exact := slices.ContainsFunc(keys, func(key stored) bool { return key.ContainerID == prefix })
	found := slices.DeleteFunc(keys, func(key stored) bool {
		named := key.ContainerID == prefix || !exact && strings.HasPrefix(key.ContainerID, prefix)
		return !named || network != "" && key.Network != network || key.store.Written(key.Key).IsZero()
	})
	switch {
	case len(found) == 0 || prefix == "":
		return stored{}, fmt.Errorf("no allocation's id starts with %q; see cnimuxctl list", prefix)
	case len(found) > 1:
		return stored{}, fmt.Errorf("%q matches %d records, such as %s in %s and %s in %s; give more of the id, or --network",
			prefix, len(found), found[0].ContainerID, found[0].Network, found[1].ContainerID, found[1].Network)
	}
	return found[0], nil
}
