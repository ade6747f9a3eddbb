package journal

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func reopen(t *testing.T, dir string) Contents {
	t.Helper()
	disk, contents, err := OpenDisk(t.Context(), dir)
	must(t, err)
	must(t, disk.Close())
	return contents
}

func TestRecordsOutliveTheProcess(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state", "example.com")
	disk, _, err := OpenDisk(t.Context(), dir)
	must(t, err)
	must(t, errors.Join(disk.Put(sample(Creating)), disk.Put(sample(Copy))))
	must(t, errors.Join(disk.Remove("pvc-copy"), disk.Remove("pvc-copy"), disk.Close()))

	if d := diff(Contents{Records: []Record{sample(Creating)}}, reopen(t, dir)); d != "" {
		t.Errorf("(-want +got):\n%s", d)
	}
}

func TestDamagedRecordIsSetAside(t *testing.T) {
	good := readSample(t, Publishing)
	holding := func(data []byte) func(string) error {
		return func(path string) error { return os.WriteFile(path, data, 0o600) }
	}
	for name, damage := range map[string]func(path string) error{
		"empty":       holding(nil),
		"torn":        holding(good[:len(good)/2]),
		"bit flipped": holding(bytes.ReplaceAll(good, []byte("vol-1"), []byte("vol-3"))),
		"misnamed":    holding(readSample(t, Copy)),
		"unreadable":  func(path string) error { return os.Mkdir(path, 0o700) }, // Root would ignore a file's mode.
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			path := filepath.Join(dir, "pvc-publishing.json")
			must(t, damage(path))
			must(t, os.WriteFile(filepath.Join(dir, "pvc-creating.json"), readSample(t, Creating), 0o600))

			for range 2 { // It is reported at every start, until someone removes it.
				got := reopen(t, dir)
				if d := diff([]Record{sample(Creating)}, got.Records); d != "" {
					t.Errorf("the other records (-want +got):\n%s", d)
				}
				if len(got.Unusable) != 1 || !strings.Contains(got.Unusable[0], path+damagedSuffix) {
					t.Errorf("reported %q", got.Unusable)
				}
			}
			_, err := os.Stat(path + damagedSuffix)
			must(t, err)
		})
	}
}

func TestNewerRecordIsLeftAlone(t *testing.T) {
	dir := t.TempDir()
	path, data := filepath.Join(dir, "pvc-new.json"), []byte(`{"version": 99, "crc32": ["not ours to read"]}`)
	must(t, os.WriteFile(path, data, 0o600))

	got := reopen(t, dir)
	if !slices.Equal(got.Newer, []string{"pvc-new"}) || len(got.Unusable) != 1 || len(got.Records) != 0 {
		t.Errorf("found %+v", got)
	}
	if after, err := os.ReadFile(path); !bytes.Equal(after, data) {
		t.Errorf("the record is now %q, %v", after, err)
	}
}

func TestUnfinishedWriteIsRemoved(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, ".pvc-1234.json5678"), []byte("{"), 0o600))
	got := reopen(t, dir)
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 || len(got.Unusable) > 0 {
		t.Errorf("left %v, %v and reported %q", left, err, got.Unusable)
	}
}

func TestSecondOpenerWaitsForTheFirst(t *testing.T) {
	dir := t.TempDir()
	first, _, err := OpenDisk(t.Context(), dir)
	must(t, err)

	var found Contents
	opened := make(chan error)
	go func() {
		second, contents, err := OpenDisk(t.Context(), dir)
		if found = contents; err == nil {
			err = second.Close()
		}
		opened <- err
	}()
	brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, _, err := OpenDisk(brief, dir); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("opening a locked directory returned %v", err)
	}

	must(t, errors.Join(first.Put(sample(Creating)), first.Close()))
	must(t, <-opened)
	if len(found.Records) != 1 {
		t.Errorf("the second found %d records; want the first's last write", len(found.Records))
	}
}

func TestUnusableDirectoryIsAnError(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(file, nil, 0o600))
	if _, _, err := OpenDisk(t.Context(), filepath.Join(file, "state")); err == nil {
		t.Error("it opened")
	}
}

func TestDiskHoldsSecretReferenceButNoValue(t *testing.T) {
	disk, _, err := OpenDisk(t.Context(), t.TempDir())
	must(t, err)
	defer func() { must(t, disk.Close()) }()
	w := newWorld(t, setup{})
	w.a.journal.Store = disk
	w.befall(map[step][]mishap{writePV: {failBefore}})
	_, _ = w.a.provision()

	data, err := os.ReadFile(disk.path(volumeName))
	must(t, err)
	if !bytes.Contains(data, []byte(`"secretRef":{"name":"login"`)) || bytes.Contains(data, []byte(secret["password"])) {
		t.Errorf("the record is %s", data)
	}
}
