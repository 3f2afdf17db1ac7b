// Cnimux-ipam is a CNI IPAM plugin whose addresses are unique in a Nomad cluster.
package main

import "github.com/cnimux/cnimux/internal/ipam"

func main() { ipam.Plugin.Main() }
