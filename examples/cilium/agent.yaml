# cilium-agent --config=/etc/cilium/agent.yaml

# Nodes and identities are shared through etcd, with no Kubernetes.
enable-k8s: false
kvstore: etcd
kvstore-opt: etcd.address=http://192.0.2.1:2379

# This node's addresses for allocations. Give each node its own range.
ipv4-range: 10.201.0.0/24
enable-ipv6: false
mtu: 1500

# Every *.yaml file in this folder is a policy.
static-cnp-path: /etc/cilium/policies

# Drop a packet whose source is not its endpoint's address. Helm turns this on;
# the agent by itself does not.
enable-source-ip-verification: true

# These need cilium-envoy and cilium-health-responder beside the agent.
enable-l7-proxy: false
enable-health-checking: false
enable-endpoint-health-checking: false
