# Stands in for a database: it greets whoever connects.
job "db" {
  group "db" {
    network {
      mode = "cni/policy"
    }

    service {
      provider     = "nomad"
      name         = "db"
      port         = 5432
      address_mode = "alloc"
    }

    task "db" {
      driver = "raw_exec"
      config {
        command = "socat"
        args    = ["TCP-LISTEN:5432,fork,reuseaddr", "SYSTEM:echo hello from db; cat"]
      }
    }
  }
}
