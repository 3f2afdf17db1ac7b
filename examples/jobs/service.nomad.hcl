# The job makes lan its primary, so the catalogue holds its address on lan. The
# mapped port still goes through the bridge.
variable "provider" {
  default = "consul" # or "nomad"
}

job "service" {
  group "app" {
    meta = {
      "cnimux.networks" = jsonencode([{ name = "lan", primary = true }])
    }

    network {
      mode = "cni/secured"
      port "app" {
        to = 8080
      }
    }

    service {
      provider     = var.provider
      name         = "app"
      port         = "app"
      address_mode = "alloc"
    }

    # Only for Consul 1.7, which the tests run: Nomad would ask for 1.8.
    constraint {
      attribute = "${attr.consul.version}"
      operator  = "is_set"
    }

    # probe is the tests' small TCP server. Put your own task here.
    task "serve" {
      driver = "raw_exec"
      config {
        command = "probe"
        args    = ["serve", ":8080"]
      }
    }
  }
}
