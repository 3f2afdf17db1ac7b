// Cnimux is a CNI plugin that gives a Nomad allocation several networks.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/cnimux/cnimux/internal/mux"
)

func main() {
	// SIGPIPE means that the runtime has gone, and is handled like the others:
	// ADD rolls back, and DEL runs to its end.
	ctx, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGPIPE)
	os.Exit(mux.Serve(ctx, os.Environ(), os.Stdin, os.Stdout, os.Stderr))
}
