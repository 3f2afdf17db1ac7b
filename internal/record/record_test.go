package record

import (
	"testing"
	"time"

	"github.com/cnimux/cnimux/pkg/plan"
)

// A DEL that is sent again must spare the links that the first one spared.
func TestAForeignLinkIsRememberedBeforeAnyPluginHasRun(t *testing.T) {
	store, key := Store(t.TempDir()), Key{Network: "multi", ContainerID: "alloc", Interface: "eth0"}
	saved := New(key, plan.Plan{Attachments: make([]plan.Attachment, 2)})
	saved.Timeout = time.Minute
	saved.Progress[1].Foreign = true
	if err := store.Save(saved); err != nil {
		t.Fatal(err)
	}
	loaded, err := store.Load(key)
	if err != nil {
		t.Fatal(err)
	}
	if loaded.Progress[0].Foreign || !loaded.Progress[1].Foreign {
		t.Errorf("got %+v, want only the second to be foreign", loaded.Progress)
	}
}
