#!/usr/bin/env bash
# Attaches two networks to a throwaway namespace, shows them and removes them.
# It works in private network and mount namespaces, so the host is unchanged.
#
#   examples/demo.sh [PLUGIN]    PLUGIN defaults to bin/cnimux; `make demo` builds it
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

die() {
	echo "demo: $*" >&2
	exit 1
}

step() { printf '\n== %s\n' "$*"; }

show() {
	echo "\$ $*"
	"$@"
}

in_demo() { nsenter --net=/run/netns/demo "$@"; }

# Empty folders cover those that plugins write to. The programs may lie under
# one of them, so they come in by descriptors that were opened beforehand.
make_host() {
	mount -n -t tmpfs tmpfs /run
	mount -n -t tmpfs tmpfs /var/lib
	export CNI_PATH=/run/demo/bin NETCONFPATH=/run/demo/config
	mkdir -p "$CNI_PATH" "$NETCONFPATH/cnimux.d"
	install /dev/fd/3 "$CNI_PATH/cnimux"
	install /dev/fd/4/{cnitool,bridge,macvlan,host-local} /dev/fd/5/ping "$CNI_PATH"
	exec 3<&- 4<&- 5<&-
	PATH=$CNI_PATH:$PATH

	ip link set lo up
	ip netns add demo
	ip netns add filer
	ip link add storage0 up type veth peer name eth0 netns filer
	nsenter --net=/run/netns/filer sh -ec 'ip address add 10.20.0.1/24 dev eth0; ip link set eth0 up'
}

write_networks() {
	cat >"$NETCONFPATH/demo.conflist" <<-'EOF'
		{"cniVersion": "1.0.0", "name": "demo", "plugins": [
		  {"type": "cnimux", "networks": ["public", "storage"]}]}
	EOF
	cat >"$NETCONFPATH/cnimux.d/public.conflist" <<-'EOF'
		{"cniVersion": "1.0.0", "name": "public", "plugins": [
		  {"type": "bridge", "bridge": "public0", "isDefaultGateway": true,
		   "ipam": {"type": "host-local", "subnet": "10.10.0.0/24"}}]}
	EOF
	cat >"$NETCONFPATH/cnimux.d/storage.conflist" <<-'EOF'
		{"cniVersion": "1.0.0", "name": "storage", "plugins": [
		  {"type": "macvlan", "master": "storage0",
		   "ipam": {"type": "host-local", "subnet": "10.20.0.0/24"}}]}
	EOF
}

show_state() {
	show in_demo ip -4 -brief address
	show in_demo ip route
	show in_demo ip rule
	echo "leases:  $(find /var/lib/cni/networks -type f -name '10.*' | wc -l)"
	echo "records: $(find /var/lib/cni/cnimux -type f -name '*cnitool*' -size +0 | wc -l)"
}

demo() {
	make_host
	write_networks

	step "One conflist names two ordinary networks"
	(cd "$NETCONFPATH" && tail -n +1 demo.conflist cnimux.d/*)

	step "ADD returns one merged result"
	show cnitool add demo /run/netns/demo
	echo

	step "The namespace has an interface on each network"
	show_state

	step "Packets pass through both"
	show in_demo ping 10.10.0.1
	show in_demo ping 10.20.0.1

	step "CHECK passes, and DEL removes it all"
	show cnitool check demo /run/netns/demo
	show cnitool del demo /run/netns/demo
	show_state
}

require() {
	local pair missing=()
	for pair; do
		[ -x "$(command -v "${pair%=*}")" ] || missing+=("${pair#*=}")
	done
	[ ${#missing[@]} = 0 ] || die "a program is missing; run: sudo apt-get install ${missing[*]}"
}

require ip=iproute2 unshare=util-linux mount=mount
root=$(cd "$(dirname "$0")/.." && pwd)
plugin=${1:-$root/bin/cnimux}
[ -x "$plugin" ] || die "$plugin is missing; run: make demo"

private=(unshare --net --mount)
[ "$EUID" = 0 ] || private+=(--map-root-user)
"${private[@]}" mount -n -t tmpfs tmpfs /run ||
	die "cannot make private namespaces; allow user namespaces, or run as root (in a container, a privileged one)"

plugins=$("$root/e2e/fixture" plugins)
ping=$("$root/e2e/fixture" tool ping)
exec "${private[@]}" bash -euo pipefail -c "$(declare -f); demo" 3<"$plugin" 4<"$plugins" 5<"$ping"
