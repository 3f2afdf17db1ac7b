// Fault is a CNI plugin that tests script, for what the real ones cannot be
// made to do. With no script it passes its prevResult on. Its keys:
//
//	log    a file that gets one line of JSON for each call
//	on     command → shell script to run instead; the script's output and exit
//	       status are the plugin's, and its standard input is the config
//	while  a file; the scripts apply only while it exists
//	wrap   a real plugin to call where no script applies
//
// Installed under a name such as fault-0.3.1, it speaks no newer CNI version.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

type config struct {
	CNIVersion, Name, Log, While, Wrap string
	On                                 map[string]string
	PrevResult                         json.RawMessage
}

func main() {
	if err := run(os.Getenv("CNI_COMMAND")); err != nil {
		fmt.Fprintln(os.Stderr, "fault:", err)
		os.Exit(1)
	}
}

func run(verb string) error {
	if verb == "" {
		fmt.Println("CNI fault plugin v1.0.0")
		return nil
	}
	var conf config
	stdin, err := io.ReadAll(os.Stdin)
	if err = errors.Join(err, json.Unmarshal(stdin, &conf)); err != nil {
		return err
	}
	if err := logCall(conf, verb, stdin); err != nil {
		return err
	}
	_, missing := os.Stat(conf.While)
	switch script, scripted := conf.On[verb]; {
	case verb == "VERSION":
		return json.NewEncoder(os.Stdout).Encode(map[string]any{"cniVersion": "1.0.0", "supportedVersions": versions()})
	case !slices.Contains(versions(), conf.CNIVersion):
		fmt.Println(`{"code": 1, "msg": "incompatible CNI versions"}`)
		os.Exit(1)
	case scripted && (conf.While == "" || missing == nil):
		return become(stdin, "sh", "-c", script)
	case conf.Wrap != "":
		return become(stdin, filepath.Join(filepath.Dir(os.Args[0]), conf.Wrap))
	case verb == "ADD" && conf.PrevResult != nil:
		fmt.Printf("%s\n", conf.PrevResult)
	case verb == "ADD":
		fmt.Printf(`{"cniVersion": %q}`, conf.CNIVersion)
	}
	return nil
}

func versions() []string {
	all := []string{"0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}
	_, newest, limited := strings.Cut(filepath.Base(os.Args[0]), "-")
	if i := slices.Index(all, newest); i >= 0 {
		return all[:i+1]
	} else if limited {
		return []string{newest}
	}
	return all
}

func logCall(conf config, verb string, stdin []byte) error {
	if conf.Log == "" {
		return nil
	}
	file, err := os.OpenFile(conf.Log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(file).Encode(map[string]any{
		"Command": verb, "Network": conf.Name, "Interface": os.Getenv("CNI_IFNAME"), "Netns": os.Getenv("CNI_NETNS"),
		"Args": os.Getenv("CNI_ARGS"), "Env": os.Environ(), "Config": json.RawMessage(bytes.TrimSpace(stdin)),
	}), file.Close())
}

// become replaces this process with a program that reads stdin afresh.
func become(stdin []byte, argv ...string) error {
	path, err := exec.LookPath(argv[0])
	if err != nil {
		return err
	}
	fd, err := unix.MemfdCreate("config", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	if _, err = unix.Pwrite(fd, stdin, 0); err != nil {
		return err
	}
	if err = unix.Dup3(fd, 0, 0); err != nil {
		return err
	}
	return syscall.Exec(path, argv, os.Environ())
}
