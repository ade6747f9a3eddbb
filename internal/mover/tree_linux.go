package mover

import (
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A survey sums a volume up, so that a change to it shows.
type survey struct {
	// allocated is the bytes without the holes, or zero for a block device.
	bytes, allocated int64
	// changes is a hash of the files' change times. A block device has none.
	changes uint64
}

func (p Pass) survey() (s survey, err error) {
	if p.Block {
		device, err := os.Open(p.Path)
		if err != nil {
			return s, err
		}
		s.bytes, err = device.Seek(0, io.SeekEnd)
		return s, errors.Join(err, device.Close())
	}
	changes := fnv.New64a()
	err = p.walk(func(path string, stat *unix.Stat_t, twin bool) error {
		if stat.Mode&unix.S_IFMT == unix.S_IFREG && !twin {
			s.bytes += stat.Size
			s.allocated += min(stat.Size, stat.Blocks*512)
		}
		_, err := fmt.Fprintln(changes, path, stat.Size, stat.Ctim)
		return err
	})
	s.changes = changes.Sum64()
	return s, err
}

// unlinkTwins leaves each file of the target one name. rsync makes the source's hard links again, but breaks none:
// if two names have parted since the last pass, it would write both files into one.
func (p Pass) unlinkTwins() error {
	if p.Block {
		return nil
	}
	var twins []string
	err := p.walk(func(path string, _ *unix.Stat_t, twin bool) error {
		if twin {
			twins = append(twins, path)
		}
		return nil
	})
	for _, path := range twins {
		err = errors.Join(err, os.Remove(path))
	}
	return err
}

// walk visits all that is in the volume, and says which files it has met under another name. It passes over what vanishes.
func (p Pass) walk(visit func(path string, stat *unix.Stat_t, twin bool) error) error {
	met := map[uint64]bool{}
	return filepath.WalkDir(p.rsyncPath(), func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err == nil {
			err = unix.Lstat(path, &stat)
		}
		if err != nil {
			if path != p.rsyncPath() && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR)) {
				return nil
			}
			return err
		}
		p.meter.visited.Add(1)
		twin := met[stat.Ino]
		if !entry.IsDir() && stat.Nlink > 1 {
			met[stat.Ino] = true
		}
		return visit(path, &stat, twin)
	})
}
