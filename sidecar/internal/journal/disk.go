package journal

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

const (
	recordSuffix  = ".json"
	damagedSuffix = ".damaged"
	runFile       = "run"
	inventoryDir  = "volumes"
)

// A Store keeps records across crashes. A call that returns nil has taken
// effect for good; one that fails has taken effect wholly or not at all.
type Store interface {
	Put(Record) error
	Remove(name string) error
	// Check reports whether a record could be written now.
	Check() error
	// Begin notes that a sidecar has started on the store.
	Begin(model.JournalRun) error
}

// Memory is the Store of a sidecar that has nowhere to write.
type Memory struct{}

// Put does nothing.
func (Memory) Put(Record) error { return nil }

// Remove does nothing.
func (Memory) Remove(string) error { return nil }

// Check does nothing.
func (Memory) Check() error { return nil }

// Begin fails, since nothing will be left of this run.
func (Memory) Begin(model.JournalRun) error { return errors.ErrUnsupported }

// Contents is what a directory held when it was opened.
type Contents struct {
	Records []Record
	// Run is the last that was begun on it. It is zero for a directory that has no run file.
	Run model.JournalRun
	// New says that the directory did not exist.
	New bool
	// Newer names the volumes whose records a newer release wrote. They are left alone.
	Newer []string
	// Unusable has a sentence for each record that is newer, or damaged and set aside.
	Unusable []string
}

// A Disk is a Store with a file per record, in a directory that it has locked.
type Disk struct {
	dir  string
	lock *flock.Flock
}

// OpenDisk locks dir, creating it if need be, and reads it. It waits for any
// other process that holds the lock. An error means that dir is of no use; a
// full disk is no error, as that may pass.
func OpenDisk(ctx context.Context, dir string) (*Disk, Contents, error) {
	d := &Disk{dir: dir, lock: flock.New(dir, flock.SetFlag(os.O_RDONLY))}
	_, absent := os.Stat(dir)
	err := d.makeDir()
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return d, Contents{}, nil
	}
	if err != nil {
		return nil, Contents{}, err
	}
	if err := awaitLock(ctx, d.lock); err != nil {
		return nil, Contents{}, err
	}
	contents, err := d.read()
	if err != nil {
		return nil, Contents{}, errors.Join(err, d.Close())
	}
	contents.New = errors.Is(absent, fs.ErrNotExist)
	return d, contents, nil
}

func awaitLock(ctx context.Context, lock *flock.Flock) error {
	locked, err := lock.TryLock()
	if err == nil && !locked {
		klog.FromContext(ctx).Info("Another sidecar is using the state directory; waiting for it to stop", "dir", lock.Path())
		_, err = lock.TryLockContext(ctx, 100*time.Millisecond)
	}
	if err != nil {
		return fmt.Errorf("lock %s: %w", lock.Path(), err)
	}
	return nil
}

// Close gives up the lock.
func (d *Disk) Close() error { return d.lock.Unlock() }

// Put writes a record and syncs it.
func (d *Disk) Put(r Record) error {
	if err := d.lockLate(); err != nil {
		return err
	}
	if err := writeRecord(d.path(r.Name()), r); err != nil {
		return err
	}
	return syncDir(d.dir)
}

func writeRecord(path string, r Record) error {
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o600))
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // What is left is cleared away at the next start.
	data, err := encode(r, birthTime(file.Name()))
	if err != nil {
		return err
	}
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// Begin writes the run's number and syncs it.
func (d *Disk) Begin(run model.JournalRun) error {
	if err := d.lockLate(); err != nil {
		return err
	}
	data, _ := json.Marshal(run) // A string and a number always encode.
	if err := renameio.WriteFile(filepath.Join(d.dir, runFile), data, 0o600, renameio.WithTempDir(d.dir)); err != nil {
		return err
	}
	return syncDir(d.dir)
}

// Wiped reports whether the run that was begun is no longer on the disk. If so, it gives up
// its lock on the old directory, and the next write makes a new one.
func (d *Disk) Wiped() bool {
	if _, err := os.Stat(filepath.Join(d.dir, runFile)); !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	_ = d.lock.Unlock() // The directory that it is on may be gone.
	return true
}

// InventoryDir returns where the node's volumes are remembered.
func (d *Disk) InventoryDir() string { return filepath.Join(d.dir, inventoryDir) }

// Check writes a file the size of a large record, and removes it.
func (d *Disk) Check() error {
	if err := d.lockLate(); err != nil {
		return err
	}
	path := d.path(".check") // If it stays, it is cleared away as an unfinished write.
	err := os.WriteFile(path, make([]byte, 8<<10), 0o600)
	return errors.Join(err, os.Remove(path)) // A write that fails can leave part of the file.
}

// Remove deletes a record. That too is synced: one that came back after a power
// failure could condemn a volume that has been retained since.
func (d *Disk) Remove(name string) error {
	if err := os.Remove(d.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return syncDir(d.dir)
}

func (d *Disk) path(name string) string { return filepath.Join(d.dir, name+recordSuffix) }

func (d *Disk) makeDir() error {
	if err := os.MkdirAll(d.dir, 0o700); err != nil {
		return err
	}
	if err := unix.Access(d.dir, unix.W_OK); err != nil {
		return &fs.PathError{Op: "write to", Path: d.dir, Err: err}
	}
	// The new directories must outlast a power failure as well as the records in them.
	parent := filepath.Dir(d.dir)
	_ = syncDir(parent) // Ones that we may not read, we did not make.
	_ = syncDir(filepath.Dir(parent))
	return nil
}

// lockLate takes the lock if the disk was too full for the directory at start.
func (d *Disk) lockLate() error {
	if d.lock.Locked() {
		return nil
	}
	if err := d.makeDir(); err != nil {
		return err
	}
	if locked, err := d.lock.TryLock(); err != nil || locked {
		return err
	}
	return fmt.Errorf("another sidecar is using %s", d.dir)
}

func (d *Disk) read() (Contents, error) {
	files, err := os.ReadDir(d.dir)
	if err != nil {
		return Contents{}, err
	}
	var contents Contents
	for _, file := range files {
		path := filepath.Join(d.dir, file.Name())
		switch name := file.Name(); {
		case strings.HasPrefix(name, ".") && strings.Contains(name, recordSuffix):
			_ = os.Remove(path) // A write that never finished; harmless if it stays.
		case name == runFile:
			data, _ := os.ReadFile(path)
			_ = json.Unmarshal(data, &contents.Run) // One that is damaged matches no report, which is safe.
		case strings.HasSuffix(name, damagedSuffix):
			contents.Unusable = append(contents.Unusable, fmt.Sprintf("Journal record %s was set aside as damaged", path))
		case strings.HasSuffix(name, recordSuffix):
			contents.add(path, strings.TrimSuffix(name, recordSuffix))
		}
	}
	return contents, nil
}

func (c *Contents) add(path, name string) {
	record, err := readRecord(path, name)
	switch {
	case err == nil:
		c.Records = append(c.Records, record)
	case errors.Is(err, errNewer):
		c.Newer = append(c.Newer, name)
		c.Unusable = append(c.Unusable, fmt.Sprintf("Journal record %s is left alone: %v", path, err))
	default:
		err = errors.Join(err, os.Rename(path, path+damagedSuffix))
		c.Unusable = append(c.Unusable, fmt.Sprintf("Journal record %s was set aside as damaged: %v", path+damagedSuffix, err))
	}
}

func readRecord(path, name string) (Record, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return Record{}, err
	}
	record, born, err := decode(data)
	// A copy of a file is born anew, and a record that was restored may be of any age.
	if actual := birthTime(path); born != 0 && actual != 0 && actual != born {
		record.Stale = true
	}
	if err == nil && record.Name() != name {
		err = fmt.Errorf("it is the record of %s", record.Name())
	}
	return record, err
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
