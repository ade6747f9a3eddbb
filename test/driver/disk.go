package driver

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// Volume is a volume as the driver stores it.
type Volume struct {
	ID    string `json:"id"`
	Name  string `json:"name"`
	Bytes int64  `json:"bytes"`
	Pool  string `json:"pool"`
	// Path is the directory that holds the data.
	Path string `json:"-"`
	// Block says that the data is the sparse file [BlockFile] under Path.
	Block bool `json:"block,omitempty"`
	// SourceVolume or SourceSnapshot is the ID that the data was copied from.
	SourceVolume      string            `json:"sourceVolume,omitempty"`
	SourceSnapshot    string            `json:"sourceSnapshot,omitempty"`
	MutableParameters map[string]string `json:"mutableParameters,omitempty"`
	Created           time.Time         `json:"created"`
	// Unfilled marks what [Config.LeaveFailedClones] has left.
	Unfilled bool `json:"unfilled,omitempty"`
}

func (v Volume) hasSource() bool { return v.SourceVolume != "" || v.SourceSnapshot != "" }

// Snapshot is a copy of SourceVolume that takes no room from its pool.
type Snapshot = Volume

// BlockFile is the name of a block volume's contents under its Path.
const BlockFile = "block"

// kind is the directory that holds either volumes or snapshots.
type kind string

const (
	volumes   kind = "volumes"
	snapshots kind = "snapshots"

	scratchDir = "scratch"
	recordFile = "record.json"
	dataDir    = "data"
)

// ReadVolumes returns the volumes under a driver's Dir, ordered by name. It
// changes nothing, so the driver may be running, stopped or killed.
func ReadVolumes(dir string) ([]Volume, error) {
	return disk{root: dir}.read(volumes)
}

// disk keeps each volume in <kind>/<id>, as a record beside its data. That
// directory is built and torn down in scratch space and moved by one rename,
// so a crash leaves either a whole volume or none.
type disk struct {
	root   string
	noSync bool
}

func (d disk) home(k kind, id string) string { return filepath.Join(d.root, string(k), id) }

func (d disk) scratch(name string) string { return filepath.Join(d.root, scratchDir, name) }

// prepare makes the layout and discards the work that a crash interrupted.
func (d disk) prepare() error {
	if err := os.RemoveAll(d.scratch("")); err != nil {
		return err
	}
	return errors.Join(
		os.MkdirAll(d.scratch(""), 0o755),
		os.MkdirAll(d.home(volumes, ""), 0o755),
		os.MkdirAll(d.home(snapshots, ""), 0o755),
	)
}

func (d disk) read(k kind) ([]Volume, error) {
	entries, err := os.ReadDir(d.home(k, ""))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var all []Volume
	for _, entry := range entries {
		v, err := readRecord(d.home(k, entry.Name()))
		if errors.Is(err, fs.ErrNotExist) {
			continue // A running driver has just deleted it.
		}
		if err != nil {
			return nil, fmt.Errorf("read %s/%s: %w", k, entry.Name(), err)
		}
		all = append(all, v)
	}
	slices.SortFunc(all, byName)
	return all, nil
}

func byName(a, b Volume) int { return cmp.Compare(a.Name, b.Name) }

func readRecord(home string) (Volume, error) {
	v := Volume{Path: filepath.Join(home, dataDir)}
	record, err := os.ReadFile(filepath.Join(home, recordFile))
	if err == nil {
		err = json.Unmarshal(record, &v)
	}
	return v, err
}

// create stores v, with a copy of the directory source unless that is empty.
func (d disk) create(k kind, v Volume, source string) (Volume, error) {
	draft, home := d.scratch(v.ID), d.home(k, v.ID)
	if err := d.build(draft, v, source); err != nil {
		return Volume{}, errors.Join(err, os.RemoveAll(draft))
	}
	v.Path = filepath.Join(home, dataDir)
	return v, d.rename(draft, home)
}

func (d disk) build(draft string, v Volume, source string) error {
	data := filepath.Join(draft, dataDir)
	if err := os.MkdirAll(data, 0o755); err != nil {
		return err
	}
	// Pods may run as any user, and Mkdir obeys the umask.
	if err := os.Chmod(data, 0o777); err != nil {
		return err
	}
	if source != "" {
		if err := copyTree(data, source); err != nil {
			return err
		}
	}
	if err := sizeBlockFile(data, v); err != nil {
		return err
	}
	if err := d.writeRecord(filepath.Join(draft, recordFile), v); err != nil {
		return err
	}
	return d.sync(draft)
}

func (d disk) update(v Volume) error {
	if err := sizeBlockFile(v.Path, v); err != nil {
		return err
	}
	draft := d.scratch(recordFile)
	if err := d.writeRecord(draft, v); err != nil {
		return err
	}
	return d.rename(draft, filepath.Join(d.home(volumes, v.ID), recordFile))
}

func (d disk) remove(k kind, id string) error {
	if err := os.Rename(d.home(k, id), d.scratch(id)); err != nil {
		return err
	}
	return errors.Join(d.sync(d.home(k, "")), os.RemoveAll(d.scratch(id)))
}

func (d disk) writeRecord(path string, v Volume) error {
	record, err := json.Marshal(v)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path, record, 0o644); err != nil {
		return err
	}
	return d.sync(path)
}

func (d disk) rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return d.sync(filepath.Dir(to))
}

func (d disk) sync(path string) error {
	if d.noSync {
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

func sizeBlockFile(data string, v Volume) error {
	if !v.Block {
		return nil
	}
	file, err := os.OpenFile(filepath.Join(data, BlockFile), os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	return errors.Join(file.Truncate(v.Bytes), file.Close())
}
