# The first block names cnimux's conflist. Each further one adds a network.
job "select-by-blocks" {
  group "app" {
    network {
      mode = "cni/secured"
    }
    network {
      mode = "cni/storage"
    }
    network {
      mode = "cni/lan"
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
