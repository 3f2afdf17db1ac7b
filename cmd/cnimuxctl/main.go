// Cnimuxctl checks a host's cnimux configuration and shows and tidies what the
// plugin has attached. It runs the plugin's own code, so the two cannot disagree.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/cnimux/cnimux/internal/text"
	"github.com/cnimux/cnimux/internal/version"
)

// errReported ends a command whose output has already said what is wrong.
var errReported = errors.New("reported")

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	app := newApp()
	err := app.RunContext(ctx, flagsFirst(app, os.Args))
	if err == nil {
		return
	}
	if !errors.Is(err, errReported) {
		message := text.Line(err.Error(), 2000)
		if errors.Is(err, os.ErrPermission) {
			message += "; run it as root"
		}
		fmt.Fprintln(os.Stderr, "cnimuxctl:", message)
		if slices.Contains(os.Args, "--json") {
			_ = printJSON(os.Stdout, map[string]string{"error": message})
		}
	}
	os.Exit(1)
}

func newApp() *cli.App {
	app := &cli.App{
		Name:    "cnimuxctl",
		Usage:   "check cnimux's configuration, and see and tidy what it has attached",
		Version: version.Version,
		Description: examples(
			"cnimuxctl validate", "check every conflist before Nomad reads it",
			"cnimuxctl doctor", "check that this host can run them",
			"cnimuxctl list", "show every allocation's addresses"),
		Flags:                commonFlags(),
		Commands:             []*cli.Command{validateCommand(), planCommand(), listCommand(), inspectCommand(), gcCommand(), doctorCommand(), versionCommand(), completionCommand()},
		EnableBashCompletion: true,
		Action:               noCommand,
		OnUsageError:         usageError,
		ExitErrHandler:       func(*cli.Context, error) {},
	}
	for _, command := range app.Commands {
		command.Flags = append(command.Flags, commonFlags()...)
		command.OnUsageError, command.HideHelpCommand = usageError, true
	}
	return app
}

func noCommand(c *cli.Context) error {
	if !c.Args().Present() {
		return cli.ShowAppHelp(c)
	}
	var names []string
	for _, command := range c.App.Commands {
		names = append(names, command.Name)
	}
	if nearest, near := text.Nearest(c.Args().First(), names); near {
		return fmt.Errorf("there is no command %q; did you mean %q?", c.Args().First(), nearest)
	}
	return fmt.Errorf("there is no command %q; choose from %s", c.Args().First(), strings.Join(names, ", "))
}

func usageError(c *cli.Context, err error, _ bool) error {
	return fmt.Errorf("%w; see %s --help", err, c.Command.HelpName)
}

// arguments checks that a command was given as many as it takes.
func arguments(n int) cli.BeforeFunc {
	return func(c *cli.Context) error {
		if c.NArg() != n {
			return fmt.Errorf("usage: %s [options] %s", c.Command.HelpName, c.Command.ArgsUsage)
		}
		return nil
	}
}

// examples formats pairs of a command line and what it does, for the help.
func examples(pairs ...string) string {
	out := "Examples:"
	for pair := range slices.Chunk(pairs, 2) {
		out += fmt.Sprintf("\n  %-52s # %s", pair[0], pair[1])
	}
	return out
}

// flagsFirst rewrites a command line as "command flags arguments": urfave/cli
// reads no flag that follows an argument, and keeps those before a command apart.
func flagsFirst(app *cli.App, args []string) []string {
	if slices.Contains(args, "--generate-bash-completion") {
		return args
	}
	var flags, words []string
	for i := 1; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "--":
			words, i = append(words, args[i+1:]...), len(args)
		case !strings.HasPrefix(arg, "-"):
			words = append(words, arg)
		case !takesValue(app, strings.TrimLeft(arg, "-")):
			flags = append(flags, arg)
		case i+1 == len(args):
			return slices.Concat(args[:1], words[:min(1, len(words))], []string{arg}) // for urfave/cli to refuse
		default:
			flags, i = append(flags, arg, args[i+1]), i+1
		}
	}
	if len(words) > 0 && (words[0] == "help" || words[0] == "h") {
		return slices.Concat(args[:1], words)
	}
	if len(words) == 0 || slices.Contains(flags, "--help") || slices.Contains(flags, "-h") {
		return slices.Concat(args[:1], words[:min(1, len(words))], flags)
	}
	return slices.Concat(args[:1], words[:1], flags, []string{"--"}, words[1:])
}

func takesValue(app *cli.App, name string) bool {
	for _, command := range app.Commands {
		for _, flag := range command.Flags {
			if _, isString := flag.(*cli.StringFlag); isString && slices.Contains(flag.Names(), name) {
				return true
			}
		}
	}
	return false
}
