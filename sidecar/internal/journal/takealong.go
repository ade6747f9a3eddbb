package journal

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
	"k8s.io/klog/v2"
)

// TakeAlong moves a driver's state from one directory to another that holds nothing yet, which may be
// on another file system. It waits for any sidecar that uses the old one. If it fails or is killed, the
// state is whole: either still in from, or where the next call finds it.
func TakeAlong(ctx context.Context, from, to string) error {
	h := handover{from: from, to: to}
	if !h.due() {
		_ = os.RemoveAll(h.retired()) // No start reads it, so it is harmless if it stays.
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	// Two new sidecars may start at once.
	turn := flock.New(filepath.Dir(to), flock.SetFlag(os.O_RDONLY))
	if err := awaitLock(ctx, turn); err != nil {
		return err
	}
	defer turn.Unlock() //nolint:errcheck // The lock ends with the process in any case.
	if !h.due() {
		return nil
	}
	if exists(from) {
		old := flock.New(from, flock.SetFlag(os.O_RDONLY))
		if err := awaitLock(ctx, old); err != nil {
			return err
		}
		defer old.Unlock() //nolint:errcheck // As above.
	}
	klog.FromContext(ctx).Info("Taking the state along", "from", from, "to", to)
	for _, step := range h.steps() {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// LeftBehind counts the open records in from, where a sidecar on to does not read them.
func LeftBehind(from, to string) (records int) {
	if sameDir(from, to) {
		return 0
	}
	files, _ := os.ReadDir(from) // As a rule it does not exist.
	for _, file := range files {
		if strings.HasSuffix(file.Name(), recordSuffix) {
			records++
		}
	}
	return records
}

// A handover copies the state beside its new place, and then renames first the old directory
// and then the copy. So at no time are there two directories that a sidecar would open.
type handover struct{ from, to string }

// No driver's name starts with a dot.
func beside(dir, suffix string) string {
	return filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir)+suffix)
}

func (h handover) partial() string { return beside(h.to, ".partial") }
func (h handover) whole() string   { return beside(h.to, ".whole") }
func (h handover) retired() string { return beside(h.from, ".retired") }

func (h handover) due() bool {
	held, _ := os.ReadDir(h.to) // If it cannot be read, opening it will say so.
	nested := strings.HasPrefix(h.to, h.from+string(filepath.Separator))
	if len(held) > 0 || nested || sameDir(h.from, h.to) {
		return false
	}
	return exists(h.from) || exists(h.whole())
}

// steps returns what is left to do. While the old directory is there, a sidecar may have used it since any copy was made.
func (h handover) steps() []func() error {
	install := []func() error{
		func() error { return rename(h.whole(), h.to) },
		func() error { return os.RemoveAll(h.retired()) },
	}
	if !exists(h.from) {
		return install
	}
	return append([]func() error{
		h.clear,
		func() error { return copyState(h.from, h.partial()) },
		func() error { return rename(h.partial(), h.whole()) },
		func() error { return rename(h.from, h.retired()) },
	}, install...)
}

// clear removes what an earlier attempt has left, and the empty directory that is in the way.
func (h handover) clear() error {
	if err := os.Remove(h.to); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return errors.Join(os.RemoveAll(h.partial()), os.RemoveAll(h.whole()), os.RemoveAll(h.retired()))
}

// copyState copies a directory, and syncs it. Open records are written anew, since a mere copy of one counts as stale.
func copyState(from, to string) error {
	files, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	if err := os.Mkdir(to, 0o700); err != nil {
		return err
	}
	for _, file := range files {
		source, target := filepath.Join(from, file.Name()), filepath.Join(to, file.Name())
		switch {
		case strings.HasPrefix(file.Name(), "."): // A write that never finished.
		case file.IsDir():
			err = copyState(source, target)
		default:
			err = copyFile(source, target)
		}
		if err != nil {
			return fmt.Errorf("copy %s: %w", source, err)
		}
	}
	return syncDir(to)
}

func copyFile(source, target string) error {
	if record, err := readRecord(source, strings.TrimSuffix(filepath.Base(source), recordSuffix)); err == nil {
		return writeRecord(target, record)
	}
	data, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	return renameio.WriteFile(target, data, 0o600, renameio.WithTempDir(filepath.Dir(target)))
}

func rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return syncDir(filepath.Dir(to))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func sameDir(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}
