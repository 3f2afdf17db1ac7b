# Finds the instances of database.nomad.hcl, and keeps calling each over storage.
variable "provider" {
  default = "consul" # or "nomad"
}

job "database-client" {
  group "client" {
    network {
      mode = "cni/multi"
    }

    task "call" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "while sleep 1; do for db in $(cat local/databases); do echo $db sees $(probe dial $db); done; done"]
      }

      template {
        destination = "local/databases"
        change_mode = "noop"
        data        = <<-EOT
          {{ range ${var.provider == "consul" ? "service" : "nomadService"} "db" }}
          {{ .Address }}:{{ .Port }}
          {{ end }}
        EOT
      }
    }
  }
}
