# Its allocations go only to nodes on which storage would attach.
variable "count" {
  default = 2
}

job "placed" {
  group "app" {
    count = var.count

    constraint {
      attribute = "${meta.cnimux.networks}"
      operator  = "set_contains"
      value     = "storage" # for several: "storage,mesh"
    }

    network {
      mode = "cni/cluster"
      cni {
        args = { CNIMUX_NETWORKS = "storage" }
      }
    }

    task "show" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "ip -brief address; exec sleep infinity"]
      }
      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
