package plan

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cnimux/cnimux/pkg/config"
)

// splitBlocks undoes Nomad's merging of every block's cni.args into one
// CNI_ARGS. It returns the arguments that all networks share, and an entry for
// each further block, with that block's own arguments.
func (in Input) splitBlocks() (Args, []config.Entry, error) {
	if in.Config.Nomad == nil || len(in.Workload.Blocks) < 2 {
		return in.Args, nil, nil
	}
	shared := slices.Clone(in.Args)
	var entries []config.Entry
	for i, block := range in.Workload.Blocks[1:] {
		args, err := in.blockArgs(i + 1)
		if err != nil {
			return nil, nil, err
		}
		shared = slices.DeleteFunc(shared, func(arg Arg) bool {
			_, own := args[arg.Key]
			return own
		})
		if block.Network == "" {
			continue
		}
		e := config.Entry{Name: block.Network, Args: args}
		if err := e.Validate(); err != nil {
			return nil, nil, fmt.Errorf("the job's network block %d: %w", i+2, err)
		}
		entries = append(entries, e)
	}
	first, err := in.blockArgs(0)
	for _, key := range slices.Sorted(maps.Keys(first)) {
		if _, kept := shared.Get(key); !kept {
			shared = append(shared, Arg{key, first[key]})
		}
	}
	return shared, entries, err
}

// blockArgs returns a block's arguments. The API gives them uninterpolated,
// so a value comes from CNI_ARGS unless a later block replaced it there.
func (in Input) blockArgs(i int) (map[string]string, error) {
	args := map[string]string{}
	blocks := in.Workload.Blocks
	for _, key := range slices.Sorted(maps.Keys(blocks[i].Args)) {
		if isOurs(key) {
			continue
		}
		args[key] = blocks[i].Args[key]
		replaced := slices.ContainsFunc(blocks[i+1:], func(b Block) bool {
			_, has := b.Args[key]
			return has
		})
		if sent, ok := in.Args.Get(key); ok && !replaced {
			args[key] = sent
		} else if replaced && strings.Contains(args[key], "${") {
			return nil, fmt.Errorf("the job's network block %d: Nomad interpolates %q only in the last block that sets it; select with %s instead",
				i+1, key, SelectionArg)
		}
	}
	return args, nil
}
