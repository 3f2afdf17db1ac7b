package nomad

import (
	"fmt"
	"maps"
	"strings"

	"github.com/cnimux/cnimux/pkg/config"
	"github.com/cnimux/cnimux/pkg/plan"
)

// allocation is the part of the API's reply that cnimux keeps. The rest of the
// job, which may hold secrets, is never decoded.
type allocation struct {
	ID, Name, Namespace, JobID, TaskGroup string
	Job                                   struct {
		Region, ParentID string
		Meta             map[string]string
		TaskGroups       []group
	}
}

type group struct {
	Name     string
	Meta     map[string]string
	Networks []struct {
		Mode string
		CNI  struct{ Args map[string]string }
	}
}

func (a *allocation) workload(id string) (*plan.Workload, error) {
	for _, g := range a.Job.TaskGroups {
		if g.Name == a.TaskGroup && a.ID == id {
			return a.describe(g), nil
		}
	}
	return nil, fmt.Errorf("the reply from Nomad does not describe allocation %s and its group; check nomad.address", id)
}

func (a *allocation) describe(g group) *plan.Workload {
	w := &plan.Workload{
		Region: a.Job.Region, Namespace: a.Namespace, JobID: a.JobID, Group: a.TaskGroup, AllocID: a.ID,
		Meta: map[string]string{},
	}
	// Nomad names a job's children after it; any other claim to a parent is false.
	if strings.HasPrefix(a.JobID, a.Job.ParentID+"/") {
		w.ParentID = a.Job.ParentID
	}
	maps.Copy(w.Meta, a.Job.Meta)
	maps.Copy(w.Meta, g.Meta)
	if selection, present := w.Meta[plan.SelectionMeta]; present {
		w.Meta[plan.SelectionMeta] = a.interpolate(selection)
	}
	for _, network := range g.Networks {
		block := plan.Block{Args: network.CNI.Args}
		if name, isCNI := strings.CutPrefix(network.Mode, "cni/"); isCNI {
			block.Network = name
		} else if network.Mode == "bridge" {
			block.Network = config.NomadBridge
		}
		for key, value := range block.Args {
			block.Args[key] = a.interpolate(value)
		}
		w.Blocks = append(w.Blocks, block)
	}
	return w
}

// interpolate fills in the one variable that a stable address needs, as the
// API gives text as it was written. An allocation is named job.group[index].
func (a *allocation) interpolate(text string) string {
	index := strings.TrimSuffix(a.Name[strings.LastIndex(a.Name, "[")+1:], "]")
	return strings.ReplaceAll(text, "${NOMAD_ALLOC_INDEX}", index)
}
