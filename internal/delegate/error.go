package delegate

import (
	"errors"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
)

// Error is a plugin's failure.
type Error struct {
	Plugin string
	Code   uint
	Cause  string
	// Unfinished: it was killed, crashed or made no sense, so it may hold things.
	Unfinished bool
	// TooOld: it does not speak a version that has the command.
	TooOld bool
	// Unstarted: its binary could not be run.
	Unstarted bool
}

func (e *Error) Error() string {
	if e.Plugin == "" {
		return e.Cause
	}
	return "plugin " + e.Plugin + ": " + e.Cause
}

// Unwrap gives the plugin's code to whoever looks for a CNI error.
func (e *Error) Unwrap() error { return &types.Error{Code: e.Code, Msg: e.Cause} }

// Inconclusive reports whether err says nothing about the attachment: the
// plugin could not be asked, ran out of time, or said to try again later.
func Inconclusive(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && (e.TooOld || e.Unstarted || e.Code == types.ErrTryAgainLater)
}

// Unfinished reports whether the plugin stopped without a chance to clean up.
func Unfinished(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Unfinished
}

// LinkType returns the kind of link that a reference plugin makes, and the
// kernel module that provides it, or "" for any other plugin.
func LinkType(plugin string) (kind, module string) {
	switch plugin {
	case "vlan":
		return "vlan", "8021q"
	case "ptp":
		return "veth", "veth"
	case "bridge", "macvlan", "ipvlan", "dummy":
		return plugin, plugin
	}
	return "", ""
}

// explain names the plugin, and adds the fix for failures that have a usual one.
func explain(plugin string, err error) *Error {
	e, ok := errors.AsType[*Error](err)
	if !ok {
		e = &Error{Code: types.ErrInternal, Cause: err.Error()}
	}
	e.Plugin = plugin
	switch cause := strings.ToLower(e.Cause); {
	case strings.Contains(cause, "operation not supported"), strings.Contains(cause, "unknown device type"):
		if _, module := LinkType(plugin); module != "" {
			e.Cause += "; the kernel module may be missing: try modprobe " + module
		} else {
			e.Cause += "; a kernel module that the plugin needs may be missing"
		}
	case strings.Contains(cause, "link not found") && (strings.HasSuffix(plugin, "vlan") || strings.Contains(cause, "master")):
		e.Cause += `; create that device on the host, or correct "master"`
	case plugin == "vlan" && strings.Contains(cause, "file exists"):
		e.Cause += "; a master has room for one link per VLAN id: to share a VLAN, use macvlan on a host's VLAN device"
	case plugin == "macvlan" && strings.Contains(cause, "address already in use"):
		e.Cause += "; another link on its master has that MAC address: choose another"
	case strings.Contains(cause, "no default route interface found"):
		e.Cause += `; name the host's device in "master"`
	case strings.Contains(cause, "failed to allocate all requested ips"):
		e.Cause += "; ask only for addresses in the network's ranges, and for one in each"
	case strings.Contains(cause, "no ip ranges specified"):
		e.Cause += `; set "subnet" or "ranges" in its "ipam"`
	case strings.Contains(cause, "error dialing dhcp daemon"):
		e.Cause += "; start the plugin's daemon with: dhcp daemon"
	}
	return e
}
