package mover

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// A volume is a directory or a block device. No path leads out of it, whatever links it has.
type volume struct {
	// root is nil for a block device.
	root   *os.Root
	device string
	// parent is the directory of the entry that was asked for last. The next is mostly its sibling.
	parent     *os.File
	parentPath string
}

func openVolume(path string, block bool) (*volume, error) {
	if block {
		return &volume{device: path}, nil
	}
	root, err := os.OpenRoot(path)
	return &volume{root: root}, err
}

func (v *volume) isDevice() bool { return v.root == nil }

func (v *volume) close() {
	v.forgetParent()
	if v.root != nil {
		_ = v.root.Close() // Nothing is written through it.
	}
}

// forgetParent must be called once a directory may have been removed or renamed.
func (v *volume) forgetParent() {
	if v.parent != nil {
		_ = v.parent.Close() // Nothing is written through it.
		v.parent = nil
	}
}

// at returns the entry at a path. It lasts until the next call.
func (v *volume) at(p string) (entry, error) {
	if dir := path.Dir(p); v.parent == nil || v.parentPath != dir {
		v.forgetParent()
		parent, err := v.root.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
		if err != nil {
			return entry{}, err
		}
		v.parent, v.parentPath = parent, dir
	}
	return entry{dir: int(v.parent.Fd()), name: path.Base(p)}, nil
}

// flush writes all that the volume's file system or device has in memory to its disk.
func (v *volume) flush() error {
	if v.isDevice() {
		device, err := os.Open(v.device)
		if err != nil {
			return err
		}
		return errors.Join(device.Sync(), device.Close())
	}
	dir, err := v.root.Open(".")
	if err != nil {
		return err
	}
	return errors.Join(os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd()))), dir.Close())
}

// openDevice returns the device for reading, and its size. It bypasses the page cache, which
// knows nothing of writes that came by another device, such as a partition.
func (v *volume) openDevice() (*os.File, int64, error) {
	info, err := os.Stat(v.device)
	if err != nil {
		return nil, 0, err
	}
	flags := os.O_RDONLY
	if info.Mode()&fs.ModeDevice != 0 {
		flags |= unix.O_DIRECT
	}
	device, err := os.OpenFile(v.device, flags, 0)
	if err != nil {
		return nil, 0, err
	}
	size, err := device.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, 0, errors.Join(err, device.Close())
	}
	return device, size, nil
}

// An entry is a name in an open directory. None of its methods follows a symbolic link.
type entry struct {
	dir  int
	name string
}

// A fileID tells the names of one file from those of another.
type fileID struct{ device, inode uint64 }

func idOf(stat *unix.Stat_t) fileID { return fileID{stat.Dev, stat.Ino} }

func kindOf(stat *unix.Stat_t) uint32 { return stat.Mode & unix.S_IFMT }

// hasTwins reports whether a file has more than one name.
func hasTwins(stat *unix.Stat_t) bool { return stat.Nlink > 1 && kindOf(stat) != unix.S_IFDIR }

func (e entry) stat() (stat unix.Stat_t, err error) {
	err = unix.Fstatat(e.dir, e.name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	return stat, err
}

// procPath is for the calls on attributes, which take no directory.
func (e entry) procPath() string { return "/proc/self/fd/" + strconv.Itoa(e.dir) + "/" + e.name }

func (e entry) open(flags int) (*os.File, error) {
	fd, err := unix.Openat(e.dir, e.name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), e.name), nil
}

var errReplaced = errors.New("it has been replaced")

// openFile opens a regular file, and nothing else: a device node leads out of the volume, and a pipe blocks.
func (e entry) openFile(flags int) (*os.File, fileID, error) {
	stat, err := e.stat()
	if err != nil {
		return nil, fileID{}, err
	}
	if kindOf(&stat) != unix.S_IFREG {
		return nil, fileID{}, errReplaced
	}
	file, err := e.open(flags | unix.O_NONBLOCK | unix.O_NOCTTY)
	if err != nil {
		return nil, fileID{}, err
	}
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil || kindOf(&stat) != unix.S_IFREG {
		return nil, fileID{}, errors.Join(errReplaced, err, file.Close())
	}
	return file, idOf(&stat), nil
}

// vanished reports whether an error only shows that the workload has changed an entry since it was listed, or has a lease on it.
func vanished(err error) bool {
	causes := []error{errReplaced, errShrunk, unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EWOULDBLOCK}
	return err != nil && slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}

// eachChild visits a directory's entries in the order of their names.
func (e entry) eachChild(visit func(entry) error) error {
	dir, err := e.open(os.O_RDONLY | unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer dir.Close() //nolint:errcheck // It is only read.
	names, err := dir.Readdirnames(0)
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		if err := visit(entry{dir: int(dir.Fd()), name: name}); err != nil {
			return err
		}
	}
	return nil
}

// walk visits all of a volume that nothing else writes to, each directory before its entries.
func (v *volume) walk(visit func(path string, e entry, stat *unix.Stat_t) error) error {
	var descend func(string, entry) error
	descend = func(p string, e entry) error {
		stat, err := e.stat()
		if err == nil {
			err = visit(p, e, &stat)
		}
		if err != nil || kindOf(&stat) != unix.S_IFDIR {
			return at(p, err)
		}
		return e.eachChild(func(child entry) error { return descend(join(p, child.name), child) })
	}
	root, err := v.at(".")
	if err != nil {
		return err
	}
	return descend(".", root)
}

func join(dir, name string) string {
	if dir == "." {
		return name
	}
	return dir + "/" + name
}

// at adds a path to an error, which may be nil.
func at(path string, err error) error {
	if err == nil || path == "" {
		return err
	}
	return fmt.Errorf("%.200q: %w", path, err)
}
