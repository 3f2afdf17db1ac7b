package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cnimux/cnimux/pkg/config"
)

// splitBlocks undoes Nomad's merging of every block's cni.args into one
// CNI_ARGS. It returns the arguments that all networks share, and an entry for
// each further block, with that block's own arguments.
func (in Input) splitBlocks() (Args, []config.Entry, error) {
	if !in.readsJob() || len(in.Workload.Blocks) < 2 {
		return in.Args, nil, nil
	}
	if blocks := len(in.Workload.Blocks); blocks > config.MaxNetworks+1 {
		return nil, nil, fmt.Errorf("%d network blocks are over the limit of %d; use fewer", blocks, config.MaxNetworks+1)
	}
	shared, sent := slices.Clone(in.Args), map[string]string{}
	for _, arg := range in.Args {
		sent[arg.Key] = arg.Value
	}
	var entries []config.Entry
	for i, block := range in.Workload.Blocks[1:] {
		e := config.Entry{Name: block.Network, Args: blockArgs(block, sent)}
		shared = slices.DeleteFunc(shared, func(arg Arg) bool {
			_, own := e.Args[arg.Key]
			return own
		})
		if e.Name == "" {
			continue
		}
		if err := e.Validate(); err != nil {
			return nil, nil, fmt.Errorf("the job's network block %d: %w", i+2, err)
		}
		entries = append(entries, e)
	}
	return shared, entries, nil
}

// blockArgs returns a block's arguments. The API gives them as written, and
// CNI_ARGS interpolated; Nomad allows each key in only one block.
func blockArgs(block Block, sent map[string]string) map[string]string {
	args := map[string]string{}
	for key, value := range block.Args {
		if interpolated, ok := sent[key]; ok && strings.Contains(value, "${") {
			value = interpolated
		}
		if !isOurs(key) {
			args[key] = value
		}
	}
	return args
}
