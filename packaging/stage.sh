#!/bin/sh
# stage.sh PROGRAMS FOLDER fills FOLDER with a release: the programs from
# PROGRAMS, and all that ships beside them. A tarball is this folder; install.sh
# and nfpm.yaml install from it. Run it from the top of the checkout.
set -eu
umask 022
mkdir -p "$2/completions" "$2/man" "$2/systemd"
install -m 755 "$1"/cnimux* packaging/install.sh "$2"
install -m 644 LICENSE docs/cnimux.schema.json "$2"
install -m 644 packaging/systemd/* "$2/systemd"
# These run from bin/, since PROGRAMS may be for another architecture.
bin/cnimuxctl man >"$2/man/cnimuxctl.8"
bin/cnimux-agent --man >"$2/man/cnimux-agent.8"
for shell in bash zsh fish; do
	bin/cnimuxctl completion $shell >"$2/completions/cnimuxctl.$shell"
done
