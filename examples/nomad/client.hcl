# Where a Nomad client finds cnimux and its conflists. These are the usual
# places. Child networks go in /opt/cni/config/cnimux.d, which Nomad ignores.
client {
  enabled        = true
  cni_path       = "/opt/cni/bin"
  cni_config_dir = "/opt/cni/config"
}
