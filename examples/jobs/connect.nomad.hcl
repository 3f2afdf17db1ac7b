# web reaches api through the mesh, at 127.0.0.1:9191. Both have two networks.
#
# The sidecars are Consul's built-in proxy, which finds the agent's API on a
# socket: addresses { http = "127.0.0.1 unix:///run/consul.sock" }.
job "connect" {
  group "api" {
    network {
      mode = "cni/multi"
    }

    service {
      name = "api"
      port = "8080"
      connect {
        sidecar_service {}
      }
    }

    # Only for Consul 1.7, which the tests run: Nomad would ask for 1.8.
    constraint {
      attribute = "${attr.consul.version}"
      operator  = "is_set"
    }

    task "proxy" {
      kind   = "connect-proxy:api"
      driver = "raw_exec"
      config {
        command = "consul"
        args = [
          "connect", "proxy", "-http-addr=unix:///run/consul.sock", "-service=api",
          "-service-addr=127.0.0.1:8080", "-listen=:${NOMAD_PORT_connect_proxy_api}",
        ]
      }
    }

    # probe is the tests' small TCP server. Only the proxy can reach it.
    task "serve" {
      driver = "raw_exec"
      config {
        command = "probe"
        args    = ["serve", "127.0.0.1:8080"]
      }
    }
  }

  group "web" {
    network {
      mode = "cni/multi"
    }

    service {
      name = "web"
      connect {
        sidecar_service {}
      }
    }

    constraint {
      attribute = "${attr.consul.version}"
      operator  = "is_set"
    }

    task "proxy" {
      kind   = "connect-proxy:web"
      driver = "raw_exec"
      config {
        command = "consul"
        args    = ["connect", "proxy", "-http-addr=unix:///run/consul.sock", "-service=web", "-upstream=api:9191"]
      }
    }
  }
}
