job "two-networks" {
  group "app" {
    network {
      mode = "cni/multi"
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
