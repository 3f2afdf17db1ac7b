package main

import (
	"cmp"
	"os"

	"github.com/urfave/cli/v2"

	"github.com/cnimux/cnimux/internal/nomad"
	"github.com/cnimux/cnimux/pkg/config"
)

// clusterFlags are those of a command that works on the shared state, and then its own.
func clusterFlags(own ...cli.Flag) []cli.Flag {
	return append(own, &cli.StringFlag{
		Name: "variables-namespace", Usage: "the shared state is in Nomad namespace `NAME`",
		DefaultText: "as this host's conflists say, else " + config.DefaultVariablesNamespace,
	})
}

func switchFlag(name, usage string) cli.Flag {
	return &cli.BoolFlag{Name: name, Usage: usage, DisableDefaultText: true}
}

// connect reaches Nomad as this host's conflists do, if it has any.
func connect(c *cli.Context) (*nomad.Client, error) {
	site := siteOf(c)
	var found []*config.Nomad
	for _, network := range site.LeasingNetworks() {
		if network.Clustered {
			found = append(found, network.Nomad)
		}
	}
	for _, use := range site.Uses() {
		found = append(found, use.Config.Nomad)
	}
	return connectAs(c, cmp.Or(found...))
}

// connectAs lets Nomad's environment variables win over a conflist's settings,
// so that an operator on a node can use a stronger token than the node's.
func connectAs(c *cli.Context, given *config.Nomad) (*nomad.Client, error) {
	settings := *cmp.Or(given, &config.Nomad{})
	for variable, setting := range map[string]*string{
		"NOMAD_ADDR": &settings.Address, "NOMAD_TOKEN": &settings.TokenFile, "NOMAD_CACERT": &settings.CACert,
		"NOMAD_CLIENT_CERT": &settings.ClientCert, "NOMAD_CLIENT_KEY": &settings.ClientKey,
		"NOMAD_TLS_SERVER_NAME": &settings.TLSServerName,
	} {
		if os.Getenv(variable) != "" {
			*setting = ""
		}
	}
	settings.VariablesNamespace = cmp.Or(c.String("variables-namespace"), settings.VariablesNamespace)
	return nomad.Connect(&settings)
}
