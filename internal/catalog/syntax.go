package catalog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/tailscale/hujson"
	"golang.org/x/sys/unix"

	"github.com/cnimux/cnimux/pkg/config"
)

// maxBrackets bounds the depth of hujson's recursion, which has no limit of its own.
const maxBrackets = 20000

// Error is a fault at a place in a file.
type Error struct {
	Path         string
	Line, Column int
	Msg          string
}

func (e *Error) Error() string { return fmt.Sprintf("%s:%d:%d: %s", e.Path, e.Line, e.Column, e.Msg) }

// ErrorAt returns an error that points at the value to which the keys and
// indices lead, or as near to it as exists.
func (f *File) ErrorAt(path []string, msg string) *Error {
	offset := 0
	if root, err := hujson.Parse(f.Text); err == nil {
		value := &root
		for _, step := range path {
			if next := value.Find("/" + strings.NewReplacer("~", "~0", "/", "~1").Replace(step)); next != nil {
				value = next
			} else {
				break
			}
		}
		offset = value.StartOffset
	}
	return f.errorAtOffset(offset, msg)
}

func (f *File) errorAtOffset(offset int, msg string) *Error {
	before := f.Text[:offset]
	return &Error{f.Path, 1 + bytes.Count(before, []byte("\n")), offset - bytes.LastIndexByte(before, '\n'), msg}
}

// Repeats returns an error for each key that an object of a sound file gives again.
func (f *File) Repeats() (repeats []*Error) {
	root, _ := hujson.Parse(f.Text)
	for value := range root.All() {
		object, ok := value.Value.(*hujson.Object)
		if !ok {
			continue
		}
		seen := map[string]bool{}
		for _, member := range object.Members {
			key := member.Name.Value.(hujson.Literal).String()
			if seen[key] {
				repeats = append(repeats, f.errorAtOffset(member.Name.StartOffset, fmt.Sprintf("%.80q is given twice; keep one", key)))
			}
			seen[key] = true
		}
	}
	return repeats
}

// readLimited reads a regular file with four system calls, as every ADD reads
// every file. It does not block on a FIFO, nor read a file over the limit.
func readLimited(path string) ([]byte, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err = unix.Fstat(fd, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, fmt.Errorf("%s: not a regular file", path)
	}
	if stat.Size > config.MaxSize {
		return nil, fmt.Errorf("%s: the file is over the limit of %d MiB", path, config.MaxSize>>20)
	}
	data := make([]byte, stat.Size)
	n, err := unix.Read(fd, data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return data[:n], nil
}

// standardize turns what editors and people write into strict JSON.
func (f *File) standardize() error {
	original := f.Text
	f.Text = toUTF8(f.Text)
	if bytes.Count(f.Text, []byte("["))+bytes.Count(f.Text, []byte("{")) > maxBrackets {
		return &Error{f.Path, 1, 1, "not valid JSON, and too large to mend; run it through a JSON checker"}
	}
	// The newline ends a comment on the last line.
	strict, err := hujson.Standardize(slices.Concat(f.Text, []byte("\n")))
	if err != nil {
		fault := &Error{Path: f.Path, Line: 1, Column: 1, Msg: err.Error()}
		if n, _ := fmt.Sscanf(err.Error(), "hujson: line %d, column %d:", &fault.Line, &fault.Column); n == 2 {
			fault.Msg = errors.Unwrap(err).Error()
		}
		fault.Line = min(fault.Line, 1+bytes.Count(f.Text, []byte("\n")))
		fault.Msg = "not valid JSON: " + fault.Msg + "; look for a missing comma, straight quote or bracket just before"
		return fault
	}
	f.Text = strict[:len(strict)-1]
	f.Lax = !bytes.Equal(f.Text, original)
	return nil
}

// toUTF8 decodes UTF-16, which JSON's ASCII first character gives away even
// without a byte-order mark, and takes stray bytes as Latin-1.
func toUTF8(data []byte) []byte {
	var order binary.ByteOrder
	switch {
	case len(data) < 2:
	case data[0] == 0xFF && data[1] == 0xFE, data[1] == 0:
		order = binary.LittleEndian
	case data[0] == 0xFE && data[1] == 0xFF, data[0] == 0:
		order = binary.BigEndian
	}
	if order != nil {
		units := make([]uint16, len(data)/2)
		for i := range units {
			units[i] = order.Uint16(data[2*i:])
		}
		data = []byte(string(utf16.Decode(units)))
	}
	out := make([]byte, 0, len(data))
	for len(data) > 0 {
		r, size := utf8.DecodeRune(data)
		if r == utf8.RuneError && size == 1 {
			r = rune(data[0])
		}
		out, data = utf8.AppendRune(out, r), data[size:]
	}
	return bytes.TrimLeft(out, "\uFEFF")
}
