package result

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types020 "github.com/containernetworking/cni/pkg/types/020"
	types100 "github.com/containernetworking/cni/pkg/types/100"
)

// Decode reads a result of any CNI version. It goes by the content, as old
// plugins often state no version, or not the one they print.
func Decode(data []byte) (*types100.Result, error) {
	if !bytes.HasPrefix(bytes.TrimSpace(data), []byte("{")) {
		return nil, errors.New("a result must be a JSON object")
	}
	var both struct {
		types100.Result
		IP4, IP6 *types020.IPConfig
		Code     uint
	}
	if err := json.Unmarshal(data, &both); err != nil {
		return nil, err
	}
	if both.Code != 0 {
		return nil, errors.New("a result must not hold an error code")
	}
	r := &both.Result
	r.CNIVersion = types100.ImplementedSpecVersion
	for _, old := range []*types020.IPConfig{both.IP4, both.IP6} {
		if old != nil {
			r.IPs = append(r.IPs, &types100.IPConfig{Address: old.IP, Gateway: old.Gateway})
			for i := range old.Routes {
				r.Routes = append(r.Routes, &old.Routes[i])
			}
		}
	}
	if slices.Contains(r.Interfaces, nil) ||
		slices.ContainsFunc(r.IPs, func(ip *types100.IPConfig) bool { return ip == nil || ip.Address.IP == nil }) ||
		slices.ContainsFunc(r.Routes, func(route *types.Route) bool { return route == nil || route.Dst.IP == nil }) {
		return nil, errors.New("a result must not hold an empty interface, address or route")
	}
	return r, nil
}

// Encode writes a result in the given CNI version. Versions before 0.3.0 have
// room for only the first address of each family.
func Encode(r *types100.Result, version string) ([]byte, error) {
	current := *r
	current.CNIVersion = types100.ImplementedSpecVersion
	converted, err := current.GetAsVersion(version)
	if err != nil {
		return nil, fmt.Errorf("the result cannot be put in CNI version %s: %w", version, err)
	}
	return json.Marshal(converted)
}
