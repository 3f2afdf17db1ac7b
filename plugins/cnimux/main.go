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
	// A log line to a closed stderr must not end the work half done. Children
	// would inherit signal.Ignore, so the signal is caught and dropped instead.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	// On these ADD rolls back, and DEL runs to its end.
	ctx, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	os.Exit(mux.Serve(ctx, os.Environ(), os.Stdin, os.Stdout, os.Stderr))
}
