# Two groups on different nodes: "client" finds "server" in Nomad's catalogue, and calls it over the overlay.
variable "image" {
  default = "busybox:1.37"
}

job "pair" {
  constraint {
    distinct_hosts = true
  }

  constraint {
    attribute = "${meta.cnimux.networks}"
    operator  = "set_contains"
    value     = "mesh"
  }

  group "server" {
    network {
      mode = "cni/cluster"
      cni {
        args = { CNIMUX_NETWORKS = "mesh" }
      }
    }

    service {
      provider     = "nomad"
      name         = "hello"
      port         = 8080
      address_mode = "alloc"
    }

    task "serve" {
      driver = "docker"
      config {
        image   = var.image
        command = "sh"
        args    = ["-c", "cd /local; echo hello over the overlay >index.html; exec httpd -f -p 8080"]
      }
    }
  }

  group "client" {
    network {
      mode = "cni/cluster"
      cni {
        args = { CNIMUX_NETWORKS = "mesh" }
      }
    }

    task "call" {
      driver = "docker"
      config {
        image   = var.image
        command = "sh"
        args    = ["-c", "while sleep 1; do wget -qO- http://$(cat /local/server); done"]
      }

      template {
        data        = "{{ range nomadService \"hello\" }}{{ .Address }}:{{ .Port }}{{ end }}"
        destination = "local/server"
        change_mode = "noop"
      }
    }
  }
}
