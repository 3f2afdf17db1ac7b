# eth0 is the operator's bridge; the job adds lan as eth1 and storage as data0.
job "select-by-args" {
  group "app" {
    network {
      mode = "cni/secured"
      cni {
        args = {
          CNIMUX_NETWORKS = "lan,storage@data0"
        }
      }
    }

    task "show" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "ip -brief address; exec sleep infinity"]
      }
    }
  }
}
