// Cnimux-overlay is a CNI plugin for a private network that spans a Nomad cluster's nodes.
package main

import "github.com/cnimux/cnimux/internal/overlay"

func main() { overlay.Plugin.Main() }
