# On whichever node it runs, the DHCP server sees the same MAC address and the
# host name "printer". It can have no canary, which would share that address.
job "printer" {
  group "app" {
    network {
      mode = "cni/dhcp"
    }

    # probe is the tests' small TCP server. Put your own task here.
    task "serve" {
      driver = "raw_exec"
      config {
        command = "probe"
        args    = ["serve", ":631"]
      }
    }
  }
}
