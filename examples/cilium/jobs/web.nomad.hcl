# Connects to db once, as soon as it starts, and logs db's greeting or "denied".
job "web" {
  group "client" {
    network {
      mode = "cni/policy"
    }

    task "client" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "socat -t 5 - TCP:$DB,connect-timeout=5 || echo denied; exec sleep 3600"]
      }

      template {
        data        = "DB={{ range nomadService \"db\" }}{{ .Address }}:{{ .Port }}{{ end }}"
        destination = "local/db.env"
        env         = true
      }
    }
  }
}
