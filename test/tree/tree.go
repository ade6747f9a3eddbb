// Package tree plants a directory with all that a copy can get wrong, and describes one so that two can be compared.
package tree

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Plant fills dir. What takes root is left out without it.
func Plant(dir string) error {
	at := func(name string) string { return filepath.Join(dir, name) }
	write := func(name string, mode fs.FileMode) error {
		return errors.Join(os.WriteFile(at(name), []byte("the contents of "+name), 0o600), os.Chmod(at(name), mode))
	}
	// This ACL gives user 1234 read access, in the kernel's format.
	acl, _ := hex.DecodeString("02000000" + "01000600ffffffff" + "02000400d2040000" + "04000400ffffffff" + "10000400ffffffff" + "20000000ffffffff")
	err := errors.Join(
		os.MkdirAll(at("deep/empty"), 0o750),
		write("plain", 0o640), write("odd \n'name\" *", 0o604), write("linked", 0o644), write("listed", 0o640), write("setuid", 0o755),
		os.Link(at("linked"), at("deep/twin")),
		os.Symlink("/etc/passwd", at("outward")), os.Symlink("nowhere", at("dangling")),
		unix.Mkfifo(at("pipe"), 0o620),
		unix.Setxattr(at("plain"), "user.origin", []byte("planted"), 0), unix.Setxattr(dir, "user.root", []byte("too"), 0),
		unix.Setxattr(at("linked"), "user.rsync.%stat", []byte("no one's but the tenant's"), 0),
		unix.Setxattr(at("listed"), "system.posix_acl_access", acl, 0),
		plantSparse(at("sparse")),
		os.Chtimes(at("plain"), time.Time{}, time.Unix(1e9, 123456789)),
	)
	if os.Geteuid() == 0 {
		netBind, _ := hex.DecodeString("01000002" + "00040000" + "000000000000000000000000")
		err = errors.Join(err,
			os.Chown(dir, 0, 2000), os.Chown(at("plain"), 1001, 1002), os.Lchown(at("dangling"), 7, 8), os.Chown(at("setuid"), 1001, 0),
			unix.Setxattr(at("setuid"), "security.capability", netBind, 0), os.Chown(at("deep"), 1001, 1001))
		_ = unix.Setxattr(at("deep"), "trusted.overlay.opaque", []byte("y"), 0) // Root in a container may not.
	}
	return errors.Join(err, os.Chmod(at("setuid"), fs.ModeSetuid|0o755), os.Chmod(dir, fs.ModeSetgid|0o775))
}

func plantSparse(path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = file.WriteAt([]byte("island"), 32<<20)
	return errors.Join(err, file.Truncate(64<<20), file.Close())
}

// Describe says, for each path under dir, all that a copy must keep.
func Describe(dir string) (map[string]string, error) {
	all, firstName := map[string]string{}, map[uint64]string{}
	return all, filepath.WalkDir(dir+"/", func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err := errors.Join(err, unix.Lstat(path, &stat)); err != nil {
			return err
		}
		name, _ := filepath.Rel(dir, path) // It is beneath dir.
		firstName[stat.Ino] = cmp.Or(firstName[stat.Ino], name)
		contents, err := contentsOf(path, entry, &stat)
		all[name] = fmt.Sprintf("mode %o, owner %d:%d, modified %d, same as %q, %s, %q",
			stat.Mode, stat.Uid, stat.Gid, stat.Mtim.Nano(), firstName[stat.Ino], contents, attributesOf(path))
		return err
	})
}

func contentsOf(path string, entry fs.DirEntry, stat *unix.Stat_t) (string, error) {
	switch entry.Type() {
	case fs.ModeSymlink:
		return os.Readlink(path)
	case 0:
		data, err := os.ReadFile(path)
		return fmt.Sprintf("%d bytes, sum %x", stat.Size, sha256.Sum256(data)), err
	}
	return fmt.Sprint("device ", stat.Rdev), nil
}

// Allocated returns the bytes that the regular files under dir take up.
func Allocated(dir string) (bytes int64, err error) {
	met := map[uint64]bool{}
	err = filepath.WalkDir(dir+"/", func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err := errors.Join(err, unix.Lstat(path, &stat)); err != nil {
			return err
		}
		if entry.Type().IsRegular() && !met[stat.Ino] {
			met[stat.Ino] = true
			bytes += stat.Blocks * 512
		}
		return nil
	})
	return bytes, err
}

func attributesOf(path string) (pairs []string) {
	names, value := make([]byte, 4096), make([]byte, 4096)
	size, _ := unix.Llistxattr(path, names) // An entry that can have none has none.
	for name := range strings.SplitSeq(string(names[:max(size, 0)]), "\x00") {
		if size, err := unix.Lgetxattr(path, name, value); err == nil && name != "security.selinux" && !strings.HasPrefix(name, "trusted.SGI_ACL") {
			pairs = append(pairs, name+"="+string(value[:size]))
		}
	}
	slices.Sort(pairs)
	return pairs
}
