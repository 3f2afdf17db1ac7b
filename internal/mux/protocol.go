package mux

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/utils"
	cniversion "github.com/containernetworking/cni/pkg/version"

	"github.com/cnimux/cnimux/internal/text"
	"github.com/cnimux/cnimux/internal/version"
	"github.com/cnimux/cnimux/pkg/config"
)

// commands gives each command its handler, the CNI version that brought it,
// and the variables that it needs.
var commands = map[string]struct {
	run   func(*Call, context.Context) ([]byte, error)
	since string
	needs []string
}{
	"ADD":    {(*Call).add, "0.1.0", []string{"CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME", "CNI_PATH"}},
	"DEL":    {silent((*Call).del), "", []string{"CNI_CONTAINERID", "CNI_IFNAME"}},
	"CHECK":  {silent((*Call).check), "0.4.0", []string{"CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"}},
	"STATUS": {silent((*Call).status), "1.1.0", nil},
	"GC":     {silent((*Call).gc), "1.1.0", nil},
}

func silent(run func(*Call, context.Context) error) func(*Call, context.Context) ([]byte, error) {
	return func(c *Call, ctx context.Context) ([]byte, error) { return nil, run(c, ctx) }
}

// Serve answers one call of the CNI protocol, and returns the exit status.
// It stands in for libcni's skel, which reads input without a limit, loses an
// error's context, and looks at the namespace only after the work is done.
func Serve(ctx context.Context, environ []string, stdin io.Reader, stdout, stderr io.Writer) int {
	c := &Call{Environ: environ, Config: &config.Config{}}
	var out []byte
	err := guard(func() (err error) {
		out, err = c.serve(ctx, stdin, stderr)
		return err
	})
	if err != nil {
		out, _ = json.Marshal(struct {
			CNIVersion string `json:"cniVersion,omitempty"`
			types.Error
		}{c.Config.CNIVersion, types.Error{Code: codeOf(err, types.ErrInternal), Msg: text.Line(err.Error(), 2000)}})
	}
	if len(out) > 0 {
		if _, writeErr := stdout.Write(append(out, '\n')); writeErr != nil {
			return 1
		}
	}
	if err != nil {
		return 1
	}
	return 0
}

func (c *Call) serve(ctx context.Context, stdin io.Reader, stderr io.Writer) ([]byte, error) {
	name, spoken := getenv(c.Environ, "CNI_COMMAND"), cniversion.All.SupportedVersions()
	command, known := commands[name]
	switch {
	case name == "":
		// Nomad takes the first word that parses as a version.
		_, err := fmt.Fprintf(stderr, "CNI cnimux plugin v%s\nCNI protocol versions supported: %s\n", version.Version, strings.Join(spoken, ", "))
		return nil, err
	case name == "VERSION":
		return json.Marshal(cniversion.All)
	case !known:
		return nil, coded(types.ErrInvalidEnvironmentVariables, fmt.Errorf("unknown CNI_COMMAND %.40q", name))
	}
	if err := c.readEnviron(command.needs); err != nil {
		return nil, coded(types.ErrInvalidEnvironmentVariables, err)
	}
	if err := c.readConfig(stdin); err != nil {
		return nil, err
	}
	if since := slices.Index(spoken, command.since); since >= 0 && !slices.Contains(spoken[since:], c.Config.CNIVersion) {
		return nil, coded(types.ErrIncompatibleCNIVersion, fmt.Errorf(`%s does not work with CNI version %.20q; set the conflist's "cniVersion" to one of %s`,
			name, c.Config.CNIVersion, strings.Join(spoken[since:], ", ")))
	}
	c.Log = newLogger(c.Config, stderr).With("command", name, "container", c.ContainerID)
	return command.run(c, ctx)
}

func (c *Call) readEnviron(needs []string) error {
	for _, key := range needs {
		if getenv(c.Environ, key) == "" {
			return fmt.Errorf("%s is not set; cnimux is run by a CNI runtime, and cnimuxctl is for use by hand", key)
		}
	}
	c.ContainerID, c.Netns = getenv(c.Environ, "CNI_CONTAINERID"), getenv(c.Environ, "CNI_NETNS")
	c.Interface, c.Args = getenv(c.Environ, "CNI_IFNAME"), getenv(c.Environ, "CNI_ARGS")
	c.Path = filepath.SplitList(getenv(c.Environ, "CNI_PATH"))
	if needs == nil {
		return nil
	}
	// Both go into the record's file name.
	if err := cmp.Or(utils.ValidateContainerID(c.ContainerID), utils.ValidateInterfaceName(c.Interface)); err != nil {
		return err
	}
	return nil
}

func (c *Call) readConfig(stdin io.Reader) (err error) {
	if c.stdin, err = io.ReadAll(io.LimitReader(stdin, config.MaxSize+1)); err != nil {
		return coded(types.ErrIOFailure, fmt.Errorf("reading the config: %w", err))
	}
	c.Config, err = config.Parse(c.stdin)
	c.Config.CNIVersion = cmp.Or(c.Config.CNIVersion, "0.1.0")
	if err != nil {
		c.invalid = coded(types.ErrInvalidNetworkConfig, fmt.Errorf("cnimux config: %w", firstFault(err)))
	}
	if utils.ValidateNetworkName(c.Config.Name) != nil {
		return cmp.Or(c.invalid, coded(types.ErrInvalidNetworkConfig,
			errors.New(`the conflist needs a "name" of letters, digits, "_", "." and "-"`)))
	}
	return nil
}

// firstFault keeps a message to one cause; cnimuxctl validate shows them all.
func firstFault(err error) error {
	if fault, ok := errors.AsType[*config.Error](err); ok {
		return fault
	}
	return err
}

func newLogger(cfg *config.Config, stderr io.Writer) *slog.Logger {
	var level slog.Level
	if level.UnmarshalText([]byte(cfg.LogLevel)) != nil {
		level = slog.LevelWarn
	}
	options := &slog.HandlerOptions{Level: level}
	log := slog.New(slog.NewTextHandler(stderr, options))
	if !filepath.IsAbs(cfg.LogFile) {
		return log
	}
	file, err := os.OpenFile(cfg.LogFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		log.Warn("logging to stderr, as logFile cannot be opened", "error", err)
		return log
	}
	return slog.New(slog.NewTextHandler(file, options))
}

// codeOf returns the CNI code that is wrapped in err, if any.
func codeOf(err error, otherwise uint) uint {
	if e, ok := errors.AsType[*types.Error](err); ok {
		return e.Code
	}
	return otherwise
}

// coded gives an error a CNI code, unless it has one.
func coded(code uint, err error) error {
	if err == nil {
		return nil
	}
	return &codedError{err, &types.Error{Code: code}}
}

type codedError struct {
	error
	fallback *types.Error
}

func (e *codedError) Unwrap() []error { return []error{e.error, e.fallback} }

// guard turns a panic into an error, so that the work is still undone.
func guard(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			_, stack, _ := strings.Cut(string(debug.Stack()), "\npanic(")
			err = fmt.Errorf("cnimux has a bug; please report this line: panic: %v at %.800s", cause, stack)
		}
	}()
	return work()
}
