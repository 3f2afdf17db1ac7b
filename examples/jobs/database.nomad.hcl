# Each instance is in the catalogue twice: as "db" at its address on storage, and
# as "db-admin" at a mapped port of its node.
variable "provider" {
  default = "consul" # or "nomad"
}

job "database" {
  group "db" {
    count = 3

    constraint {
      distinct_hosts = true
    }

    # Only for Consul 1.7, which the tests run: Nomad would ask for 1.8.
    constraint {
      attribute = "${attr.consul.version}"
      operator  = "is_set"
    }

    update {
      min_healthy_time = "1s"
    }

    network {
      mode = "cni/multi"
      port "db" {} # no "to": a service with an address is registered with the node's port
      port "admin" {
        to = 8080
      }
    }

    service {
      provider = var.provider
      name     = "db-admin"
      port     = "admin"

      # The node reaches a mapped port, so this works with either provider.
      check {
        type     = "tcp"
        interval = "2s"
        timeout  = "2s"
      }
    }

    # probe is the tests' small TCP server and client. Put your own tasks here.
    task "db" {
      driver = "raw_exec"
      config {
        command = "probe"
        args    = ["serve", "${CNIMUX_IP_storage}:${NOMAD_PORT_db}"]
      }

      # Again, only for Consul 1.7.
      constraint {
        attribute = "${attr.consul.version}"
        operator  = "is_set"
      }

      template {
        source      = "${NOMAD_ALLOC_DIR}/cnimux.env"
        destination = "local/cnimux.env"
        env         = true
      }

      # It stands in the task: a group's service does not see the template's variables.
      service {
        provider = var.provider
        name     = "db"
        address  = "${CNIMUX_IP_storage}"
        port     = "db"

        # A script runs in the task, so it reaches macvlan, which the node does not. Only Consul has scripts.
        dynamic "check" {
          for_each = var.provider == "consul" ? ["script"] : []
          content {
            type     = "script"
            command  = "probe"
            args     = ["dial", "${CNIMUX_IP_storage}:${NOMAD_PORT_db}"]
            interval = "2s"
            timeout  = "5s"
          }
        }
      }
    }

    task "admin" {
      driver = "raw_exec"
      config {
        command = "probe"
        args    = ["serve", ":8080"]
      }
    }
  }
}
