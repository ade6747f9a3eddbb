package mover

import (
	"encoding/hex"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// A vandal changes a tree at random. Many of its tries fail, as when it links a directory, and that is of no account.
type vandal struct {
	*rand.Rand
	dir string
	// mapped are files that it keeps in memory, and stores to.
	mapped [][]byte
	story  []string
}

func newVandal(t testing.TB, seed uint64, dir string) *vandal {
	v := &vandal{Rand: rand.New(rand.NewPCG(seed, 0)), dir: dir}
	t.Cleanup(func() {
		for _, memory := range v.mapped {
			must(t, unix.Munmap(memory))
		}
		if t.Failed() {
			t.Logf("seed %d: %s", seed, strings.Join(v.story, "; "))
		}
	})
	return v
}

func pick[T any](v *vandal, from ...T) T { return from[v.IntN(len(from))] }

// some returns the path of an entry of a type, or else of the root.
func (v *vandal) some(wanted func(fs.FileMode) bool) string {
	var found []string
	_ = filepath.WalkDir(v.dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && wanted(entry.Type()) {
			found = append(found, path)
		}
		return nil
	})
	if len(found) == 0 {
		return v.dir
	}
	return pick(v, found...)
}

func (v *vandal) file() string      { return v.some(fs.FileMode.IsRegular) }
func (v *vandal) directory() string { return v.some(fs.FileMode.IsDir) }
func (v *vandal) anything() string  { return v.some(func(fs.FileMode) bool { return true }) }

// noLink is for the calls that would follow one.
func (v *vandal) noLink() string {
	return v.some(func(mode fs.FileMode) bool { return mode&fs.ModeSymlink == 0 })
}

// vacated returns a path that nothing has now. There are few names, so one kind of entry often follows another.
func (v *vandal) vacated() string {
	path := filepath.Join(v.directory(), pick(v, "a", "a.b", "a b", "b", "c", "z", "-rf", "\n", "\xff\xfe", "é", "...", strings.Repeat("n", 255)))
	if v.IntN(3) == 0 {
		_ = os.RemoveAll(path)
	}
	return path
}

func (v *vandal) size() int64 {
	return pick(v, 0, 1, v.Int64N(100), v.Int64N(blockSize*3), testChunk, 2*testChunk, v.Int64N(testChunk*6), v.Int64N(testChunk*6))
}

// data is random, but often begins or ends with zeros.
func (v *vandal) data(size int64) []byte {
	data := make([]byte, size)
	from, to := pick(v, 0, 0, v.Int64N(size+1)), pick(v, size, size, v.Int64N(size+1))
	if from < to {
		_, _ = rand.NewChaCha8([32]byte{byte(v.Uint32()), byte(v.Uint32())}).Read(data[from:to])
	}
	return data
}

func (v *vandal) withFile(do func(file *os.File, size int64)) {
	if file, err := os.OpenFile(v.file(), os.O_RDWR, 0); err == nil {
		info, _ := file.Stat()
		do(file, info.Size())
		_ = file.Close()
	}
}

// keepingTimes changes a file's contents and not its size, and then puts its time back.
func (v *vandal) keepingTimes(change func(file *os.File, size int64)) {
	v.withFile(func(file *os.File, size int64) {
		info, _ := file.Stat()
		change(file, size)
		_ = os.Chtimes(file.Name(), info.ModTime(), info.ModTime())
	})
}

func (v *vandal) overwrite(file *os.File, size int64) {
	offset := v.Int64N(size + 1)
	_, _ = file.WriteAt(v.data(min(size-offset, v.size()+1)), offset)
}

func (v *vandal) acl() []byte {
	acl, _ := hex.DecodeString(fmt.Sprintf("02000000"+"01000700ffffffff"+"02000%d00d2040000"+"04000400ffffffff"+"10000%d00ffffffff"+"20000000ffffffff", v.IntN(8), v.IntN(8)))
	return acl
}

func (v *vandal) attribute() string {
	return pick(v, "user.a", "user.b", "trusted.a", "system.posix_acl_access", "system.posix_acl_default", "security.capability")
}

func (v *vandal) setAttribute() {
	name, value := v.attribute(), v.data(pick[int64](v, 0, 5, 128, 300))
	if strings.HasPrefix(name, "system") {
		value = v.acl()
	} else if strings.HasPrefix(name, "security") {
		value, _ = hex.DecodeString("01000002" + "00040000" + "000000000000000000000000")
	}
	_ = unix.Lsetxattr(v.anything(), name, value, 0)
}

// forge puts another file in the place of one, with its size, its time and perhaps its inode's number.
func (v *vandal) forge() {
	path := v.file()
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && os.Remove(path) == nil {
		_ = os.WriteFile(path, v.data(info.Size()), info.Mode())
		_ = os.Chtimes(path, info.ModTime(), info.ModTime())
	}
}

func (v *vandal) mapFile() {
	if file, err := os.OpenFile(v.vacated(), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644); err == nil {
		_, _ = file.Write(v.data(testChunk))
		if memory, err := unix.Mmap(int(file.Fd()), 0, blockSize, unix.PROT_WRITE, unix.MAP_SHARED); err == nil {
			memory[0]++
			v.mapped = append(v.mapped, memory)
		}
		_ = file.Close()
	}
}

// store writes through every mapping. One whose file has been cut to nothing faults, and is passed over.
func (v *vandal) store() {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	for _, memory := range v.mapped {
		func() {
			defer func() { _ = recover() }()
			memory[0]++
		}()
	}
}

func (v *vandal) notRoot(do func(path string)) {
	if path := v.anything(); path != v.dir {
		do(path)
	}
}

var deeds = []struct {
	name string
	do   func(*vandal)
}{
	{"create", func(v *vandal) { v.create(v.size()) }},
	{"create", func(v *vandal) { v.create(v.size()) }},
	{"create", func(v *vandal) { v.create(pick(v, v.size(), v.size(), minRead*2+v.size())) }},
	{"mkdir", func(v *vandal) { _ = os.Mkdir(v.vacated(), 0o755) }},
	{"mkdir", func(v *vandal) { _ = os.Mkdir(v.vacated(), 0o755) }},
	{"symlink", func(v *vandal) { _ = os.Symlink(pick(v, "a", "..", "/nowhere", strings.Repeat("x/", 64)), v.vacated()) }},
	{"link", func(v *vandal) { _ = os.Link(v.anything(), v.vacated()) }},
	{"link", func(v *vandal) { _ = os.Link(v.file(), v.vacated()) }},
	{"mknod", func(v *vandal) {
		const unassigned = 60 // No driver has this major number.
		_ = unix.Mknod(v.vacated(), pick[uint32](v, unix.S_IFIFO, unix.S_IFSOCK, unix.S_IFCHR, unix.S_IFBLK)|0o640, int(unix.Mkdev(unassigned, v.Uint32N(2))))
	}},
	{"remove", func(v *vandal) { v.notRoot(func(path string) { _ = os.RemoveAll(path) }) }},
	{"rename", func(v *vandal) { v.notRoot(func(path string) { _ = unix.Rename(path, v.vacated()) }) }},
	{"exchange", func(v *vandal) {
		_ = unix.Renameat2(unix.AT_FDCWD, v.anything(), unix.AT_FDCWD, v.anything(), unix.RENAME_EXCHANGE)
	}},
	{"write", func(v *vandal) {
		v.withFile(func(f *os.File, size int64) {
			_, _ = f.WriteAt(v.data(v.size()), pick(v, size, v.size(), size+minRead))
		})
	}},
	{"truncate", func(v *vandal) { v.withFile(func(f *os.File, _ int64) { _ = f.Truncate(v.size()) }) }},
	{"preallocate", func(v *vandal) {
		v.withFile(func(f *os.File, _ int64) { _ = unix.Fallocate(int(f.Fd()), 0, 0, v.size()) })
	}},
	{"overwrite", func(v *vandal) { v.keepingTimes(v.overwrite) }},
	{"overwrite", func(v *vandal) { v.keepingTimes(v.overwrite) }},
	{"punch", func(v *vandal) {
		v.keepingTimes(func(f *os.File, _ int64) {
			_ = unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, v.size(), v.size())
		})
	}},
	{"cut and pad", func(v *vandal) {
		v.keepingTimes(func(f *os.File, size int64) { _, _ = f.Truncate(v.Int64N(size+1)), f.Truncate(size) })
	}},
	{"forge", (*vandal).forge},
	{"map", (*vandal).mapFile},
	{"store", (*vandal).store},
	{"chmod", func(v *vandal) { _ = unix.Chmod(v.noLink(), 0o700|v.Uint32N(0o10000)) }},
	{"chown", func(v *vandal) { _ = os.Lchown(v.anything(), v.IntN(3), v.IntN(3)) }},
	{"touch", func(v *vandal) {
		when := unix.Timespec{Sec: 1 + v.Int64N(2e9), Nsec: v.Int64N(1e9)}
		_ = unix.UtimesNanoAt(unix.AT_FDCWD, v.anything(), []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
	}},
	{"set attribute", (*vandal).setAttribute},
	{"set attribute", (*vandal).setAttribute},
	{"remove attribute", func(v *vandal) { _ = unix.Lremovexattr(v.anything(), v.attribute()) }},
}

func (v *vandal) create(size int64) {
	if file, err := os.OpenFile(v.vacated(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644); err == nil {
		_, _ = file.Write(v.data(size))
		_ = file.Close()
	}
}

func (v *vandal) strike(times int) {
	for range times {
		deed := pick(v, deeds...)
		v.story = append(v.story, deed.name)
		deed.do(v)
	}
}
