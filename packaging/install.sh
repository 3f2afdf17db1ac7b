#!/bin/sh
# Installs cnimux from the folder that holds this script, or removes it.
#
#   [DESTDIR=] [PREFIX=/usr/local] [CNI_BIN_DIR=/opt/cni/bin] ./install.sh [remove]
set -eu
umask 022
from=$(dirname "$0")
: "${DESTDIR:=}" "${PREFIX:=/usr/local}" "${CNI_BIN_DIR:=/opt/cni/bin}"

# put MODE SOURCE TARGET finishes the file in a private folder and renames it
# into place. Nomad runs any executable in its plugin folder, at any moment, and
# must find the old file or the new one, whole.
put() {
	mkdir -p "${3%/*}"
	private=$(mktemp -d "${3%/*}/.cnimux.XXXXXX")
	case $2 in
	*.service) sed "s|=/usr/bin/|=$PREFIX/bin/|" "$from/$2" ;;
	*) cat "$from/$2" ;;
	esac >"$private/new"
	chmod "$1" "$private/new"
	sync "$private/new"
	mv -fT "$private/new" "$3"
	rmdir "$private"
}

remove() { rm -f "$3"; }

case ${1:-} in
'') action=put ;;
remove) action=remove ;;
*) echo "usage: $0 [remove]" >&2 && exit 2 ;;
esac

private=
trap 'rm -rf "$private"' EXIT
trap 'exit 1' HUP INT TERM

while read -r mode source target; do
	"$action" "$mode" "$source" "$DESTDIR$target"
done <<EOF
755 cnimux                       $CNI_BIN_DIR/cnimux
755 cnimux-ipam                  $CNI_BIN_DIR/cnimux-ipam
755 cnimux-overlay               $CNI_BIN_DIR/cnimux-overlay
755 cnimuxctl                    $PREFIX/bin/cnimuxctl
755 cnimux-agent                 $PREFIX/bin/cnimux-agent
644 man/cnimuxctl.8              $PREFIX/share/man/man8/cnimuxctl.8
644 man/cnimux-agent.8           $PREFIX/share/man/man8/cnimux-agent.8
644 completions/cnimuxctl.bash   $PREFIX/share/bash-completion/completions/cnimuxctl
644 completions/cnimuxctl.zsh    $PREFIX/share/zsh/site-functions/_cnimuxctl
644 completions/cnimuxctl.fish   $PREFIX/share/fish/vendor_completions.d/cnimuxctl.fish
644 systemd/cnimux-gc.service    $PREFIX/lib/systemd/system/cnimux-gc.service
644 systemd/cnimux-gc.timer      $PREFIX/lib/systemd/system/cnimux-gc.timer
644 systemd/cnimux-agent.service $PREFIX/lib/systemd/system/cnimux-agent.service
644 cnimux.schema.json           $PREFIX/share/cnimux/cnimux.schema.json
644 LICENSE                      $PREFIX/share/cnimux/LICENSE
EOF
[ "$action" = put ] || rmdir "$DESTDIR$PREFIX/share/cnimux" 2>/dev/null || true
