// Cnimux is a CNI plugin that gives a Nomad allocation several networks.
package main

import "github.com/cnimux/cnimux/internal/mux"

func main() { mux.Plugin.Main() }
