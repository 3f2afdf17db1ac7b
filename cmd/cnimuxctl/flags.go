package main

import (
	"log/slog"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"github.com/cnimux/cnimux/internal/audit"
	"github.com/cnimux/cnimux/internal/record"
	"github.com/cnimux/cnimux/pkg/config"
)

// nomadCNIPath is the default of Nomad's cni_path since 1.11.2.
const nomadCNIPath = "/opt/cni/bin:/usr/libexec/cni"

func commonFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "conf-dir", EnvVars: []string{"NETCONFPATH"}, Usage: "look for conflists in `DIRS`", DefaultText: "/opt/cni/config:/etc/cni/net.d"},
		&cli.StringFlag{Name: "cni-path", EnvVars: []string{"CNI_PATH"}, Usage: "look for plugins in `DIRS`", Value: nomadCNIPath},
		&cli.StringFlag{Name: "state-dir", Usage: "read records from `DIR`", DefaultText: config.DefaultStateDir + " and every conflist's stateDir"},
		&cli.BoolFlag{Name: "json", Usage: "print JSON", DisableDefaultText: true},
	}
}

func siteOf(c *cli.Context) audit.Site {
	return audit.Site{
		ConfDirs: filepath.SplitList(c.String("conf-dir")),
		Path:     filepath.SplitList(c.String("cni-path")),
		Log:      slog.New(slog.DiscardHandler),
	}
}

func storesOf(c *cli.Context) []record.Store {
	if dir := c.String("state-dir"); dir != "" {
		return []record.Store{record.Store(dir)}
	}
	var stores []record.Store
	for _, dir := range siteOf(c).StateDirs() {
		stores = append(stores, record.Store(dir))
	}
	return stores
}
