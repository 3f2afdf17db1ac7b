package endpoints

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/cnimux/cnimux/internal/linux/durable"
)

const fileFormat = 1

// partSize keeps the encoder's own buffer small: for a whole cluster in one part, it takes six times the file's size.
const partSize = 256

// stored is a part of a View on disk. It is a gob because ADD reads it, and JSON takes several times as long.
type stored struct {
	Format    int
	Node      string
	Covered   map[folder]bool
	Endpoints []*Endpoint
	More      bool // a further part follows, which has only endpoints
}

// file is among the agent's other files, to which every state folder leads.
func file(stateDir string) string { return filepath.Join(stateDir, "cluster", "endpoints", "view") }

// Save keeps the view in a state folder. Only the agent does.
func (v *View) Save(stateDir string) error {
	const usualSize = 400
	content := bytes.NewBuffer(make([]byte, 0, usualSize*len(v.all)))
	encoder, rest := gob.NewEncoder(content), v.all
	for part := (stored{Format: fileFormat, Node: v.node, Covered: v.covered}); ; part = (stored{}) {
		count := min(len(rest), partSize)
		part.Endpoints, part.More, rest = rest[:count], count < len(rest), rest[count:]
		if err := encoder.Encode(part); err != nil {
			return err
		} else if !part.More {
			_, err = durable.Ensure(file(stateDir), content.Bytes())
			return err
		}
	}
}

// Saved returns when the agent last saved a view that differed, or zero.
func Saved(stateDir string) time.Time {
	info, err := os.Stat(file(stateDir))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// Load returns the view that the agent last saved, or nil if there is none.
func Load(stateDir string) (*View, error) {
	content, err := os.ReadFile(file(stateDir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var s stored
	decoder := gob.NewDecoder(bytes.NewReader(content))
	for err = decoder.Decode(&s); err == nil && s.More; {
		var part stored
		err = decoder.Decode(&part)
		s.Endpoints, s.More = append(s.Endpoints, part.Endpoints...), part.More
	}
	if err != nil || s.Format != fileFormat {
		return nil, fmt.Errorf("%s is damaged, or of a later release; restart cnimux-agent, which writes it anew", file(stateDir))
	}
	return &View{node: s.Node, covered: s.Covered, all: s.Endpoints}, nil
}
