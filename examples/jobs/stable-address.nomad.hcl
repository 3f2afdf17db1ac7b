# Instance 0 always gets 10.30.0.200, instance 1 10.30.0.201, and so on up to 9.
# Every job on the network must pick its address, or one may be given these.
job "stable-address" {
  group "app" {
    count = 2

    # A replacement can start before its predecessor has freed the address.
    reschedule {
      delay = "5s"
    }

    network {
      mode = "cni/secured"
      cni {
        args = {
          CNIMUX_NETWORKS = jsonencode([{ name = "lan", ips = ["10.30.0.20$${NOMAD_ALLOC_INDEX}/24"] }])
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
