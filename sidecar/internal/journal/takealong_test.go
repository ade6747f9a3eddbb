package journal

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// usedDir returns the handover of a directory with the records of each release, and what a sidecar finds in that.
func usedDir(t *testing.T) (handover, Contents) {
	h := handover{from: filepath.Join(t.TempDir(), "example.com"), to: filepath.Join(t.TempDir(), "state", "example.com")}
	must(t, os.CopyFS(h.from, os.DirFS("testdata/v1")))
	must(t, os.Remove(filepath.Join(h.from, "pvc-creating.json")))
	must(t, os.CopyFS(h.from, os.DirFS("testdata/v2")))
	disk, _, err := OpenDisk(t.Context(), h.from)
	must(t, err)
	// This one notes its file's birth time, so a mere copy of it is stale.
	must(t, errors.Join(disk.Put(sample(Publishing)), disk.Begin(model.JournalRun{ID: "one", Number: 7}), disk.Close()))
	return h, reopen(t, h.from)
}

func checkTakenAlong(t *testing.T, h handover, want Contents) {
	t.Helper()
	must(t, TakeAlong(t.Context(), h.from, h.to))
	if d := diff(want, reopen(t, h.to)); d != "" {
		t.Errorf("(-want +got):\n%s", d)
	}
	_, err := NewInventory(filepath.Join(h.to, inventoryDir)).Recall("pvc-publishing")
	must(t, err)
	for dir, entries := range map[string]int{filepath.Dir(h.from): 0, filepath.Dir(h.to): 1} {
		if left, err := os.ReadDir(dir); err != nil || len(left) != entries {
			t.Errorf("%s holds %v, %v", dir, left, err)
		}
	}
}

func TestStateIsTakenAlongWholeAfterAKillAtEachStep(t *testing.T) {
	probe, _ := usedDir(t)
	for done := range len(probe.steps()) + 1 {
		t.Run(fmt.Sprint(done, " steps"), func(t *testing.T) {
			h, want := usedDir(t)
			must(t, os.MkdirAll(h.to, 0o700))
			for _, step := range h.steps()[:done] {
				must(t, step())
			}
			if exists(h.from) && exists(h.to) && done > 0 {
				t.Error("there are two directories that a sidecar would open")
			}
			if len(want.Records) != len(states) {
				t.Fatalf("the old directory has %d records", len(want.Records))
			}
			checkTakenAlong(t, h, want)
		})
	}
}

func TestCopyIsMadeAgainIfTheOldDirectoryWasUsedSince(t *testing.T) {
	h, _ := usedDir(t)
	must(t, os.MkdirAll(filepath.Dir(h.to), 0o700))
	must(t, copyState(h.from, h.whole()))
	must(t, os.Remove(filepath.Join(h.from, "pvc-discarding.json")))
	checkTakenAlong(t, h, reopen(t, h.from))
}

func TestTakingAlongWaitsForTheOldSidecar(t *testing.T) {
	h, want := usedDir(t)
	old, _, err := OpenDisk(t.Context(), h.from)
	must(t, err)
	brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if err := TakeAlong(brief, h.from, h.to); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("taking a locked directory along returned %v", err)
	}
	must(t, old.Close())
	checkTakenAlong(t, h, want)
}

func TestStateStaysWhereItIs(t *testing.T) {
	for name, c := range map[string]struct {
		prepare    func(h handover) error
		fails      bool
		leftBehind int
	}{
		"if the new place has its own": {leftBehind: len(states), prepare: func(h handover) error {
			return os.CopyFS(h.to, os.DirFS("testdata/v2"))
		}},
		"if the new place is the old one": {prepare: func(h handover) error {
			return os.Symlink(filepath.Dir(h.from), filepath.Dir(h.to))
		}},
		"if the new place is of no use": {fails: true, leftBehind: len(states), prepare: func(h handover) error {
			return os.WriteFile(filepath.Dir(h.to), nil, 0o600)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			h, want := usedDir(t)
			must(t, c.prepare(h))
			if err := TakeAlong(t.Context(), h.from, h.to); (err != nil) != c.fails {
				t.Errorf("it returned %v", err)
			}
			if d := diff(want, reopen(t, h.from)); d != "" {
				t.Errorf("(-want +got):\n%s", d)
			}
			if got := LeftBehind(h.from, h.to); got != c.leftBehind {
				t.Errorf("%d records count as left behind, want %d", got, c.leftBehind)
			}
		})
	}
}
