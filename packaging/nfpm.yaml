# The .deb and .rpm. Sources are named from a folder that stage.sh has filled.
name: cnimux
version: ${VERSION}
arch: ${ARCH}
section: net
priority: optional
license: Apache-2.0
maintainer: The cnimux project
description: |
  CNI plugin that gives a Nomad allocation several networks
  Includes cnimux-ipam, which gives addresses that are unique in the cluster;
  cnimux-overlay, a network across the nodes; cnimux-agent, an optional daemon; and
  cnimuxctl, which checks configs and shows and cleans up attachments.
rpm:
  buildhost: localhost
contents:
  - {src: cnimux, dst: /opt/cni/bin/cnimux}
  - {src: cnimux-ipam, dst: /opt/cni/bin/cnimux-ipam}
  - {src: cnimux-overlay, dst: /opt/cni/bin/cnimux-overlay}
  - {src: cnimuxctl, dst: /usr/bin/cnimuxctl}
  - {src: cnimux-agent, dst: /usr/bin/cnimux-agent}
  - {src: man/cnimuxctl.8, dst: /usr/share/man/man8/cnimuxctl.8}
  - {src: man/cnimux-agent.8, dst: /usr/share/man/man8/cnimux-agent.8}
  - {src: completions/cnimuxctl.bash, dst: /usr/share/bash-completion/completions/cnimuxctl}
  - {src: completions/cnimuxctl.zsh, dst: /usr/share/zsh/vendor-completions/_cnimuxctl, packager: deb}
  - {src: completions/cnimuxctl.zsh, dst: /usr/share/zsh/site-functions/_cnimuxctl, packager: rpm}
  - {src: completions/cnimuxctl.fish, dst: /usr/share/fish/vendor_completions.d/cnimuxctl.fish}
  - {src: systemd/cnimux-gc.service, dst: /usr/lib/systemd/system/cnimux-gc.service}
  - {src: systemd/cnimux-gc.timer, dst: /usr/lib/systemd/system/cnimux-gc.timer}
  - {src: systemd/cnimux-agent.service, dst: /usr/lib/systemd/system/cnimux-agent.service}
  - {dst: /usr/share/cnimux, type: dir}
  - {src: cnimux.schema.json, dst: /usr/share/cnimux/cnimux.schema.json}
  - {src: LICENSE, dst: /usr/share/cnimux/LICENSE}
