# The job adds lan, with an address and a MAC of its choice, as its primary.
job "select-by-meta" {
  group "app" {
    meta = {
      "cnimux.networks" = jsonencode([
        { name = "lan", interface = "lan0", primary = true, ips = ["10.30.0.50/24"], mac = "02:00:00:00:00:50" },
        { name = "storage" },
      ])
    }

    network {
      mode = "cni/secured"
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
