package mover

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// metadata is all that is copied of an entry, but for a file's contents.
type metadata struct {
	mode, uid, gid uint32
	modified       unix.Timespec
	// device is that of a device node, and target that of a symbolic link.
	device uint64
	target string
	// attributes are names and values in turn, in the order of the names, each with its length before it.
	attributes string
}

func (m metadata) kind() uint32 { return m.mode & unix.S_IFMT }

// sameEntry reports whether one entry can be given the other's metadata, and need not be made again.
func (m metadata) sameEntry(other metadata) bool {
	return m.kind() == other.kind() && m.device == other.device && m.target == other.target
}

// metadataOf leaves out what a stat does not tell.
func metadataOf(stat *unix.Stat_t) metadata {
	return metadata{mode: stat.Mode, uid: stat.Uid, gid: stat.Gid, modified: stat.Mtim, device: stat.Rdev}
}

func (m metadata) appendTo(b []byte) []byte {
	for _, number := range []uint64{uint64(m.mode), uint64(m.uid), uint64(m.gid), uint64(m.modified.Sec), uint64(m.modified.Nsec), m.device} {
		b = binary.AppendUvarint(b, number)
	}
	return append(appendText(b, m.target), m.attributes...)
}

func parseMetadata(b []byte) (m metadata, err error) {
	var numbers [6]uint64
	for i := range numbers {
		size := 0
		if numbers[i], size = binary.Uvarint(b); size <= 0 {
			return m, errMalformed
		}
		b = b[size:]
	}
	m = metadata{mode: uint32(numbers[0]), uid: uint32(numbers[1]), gid: uint32(numbers[2]), device: numbers[5]}
	m.modified = unix.Timespec{Sec: int64(numbers[3]), Nsec: int64(numbers[4])}
	m.target, b, err = cutText(b)
	m.attributes = string(b)
	return m, err
}

func appendText(b []byte, text string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

func cutText(b []byte) (text string, rest []byte, err error) {
	length, size := binary.Uvarint(b)
	if size <= 0 || length > uint64(len(b)-size) {
		return "", nil, errMalformed
	}
	end := size + int(length)
	return string(b[size:end]), b[end:], nil
}

// maxAttribute is the kernel's limit on an attribute's value, and on a list of their names.
const maxAttribute = 64 << 10

// uncopied are the attributes that belong to the mount, and XFS's second view of ACLs.
var uncopied = []string{"security.selinux", "trusted.SGI_ACL_FILE", "trusted.SGI_ACL_DEFAULT"}

// metadata reads the rest of what a stat has begun to tell.
func (e entry) metadata(stat *unix.Stat_t) (m metadata, err error) {
	m = metadataOf(stat)
	if m.kind() == unix.S_IFLNK {
		target, err := sized(unix.PathMax, func(b []byte) (int, error) { return unix.Readlinkat(e.dir, e.name, b) })
		if err != nil {
			return m, err
		}
		m.target = string(target)
	}
	if m.attributes, err = e.attributes(); err != nil || m.attributes == "" {
		return m, err
	}
	// An ACL and the mode change together, and one from before a change does not go with the other from after it.
	again, err := e.stat()
	if err == nil && again.Mode != stat.Mode {
		return e.metadata(&again)
	}
	return m, err
}

func (e entry) attributes() (string, error) {
	names, err := e.attributeNames()
	if err != nil {
		return "", err
	}
	var packed []byte
	for _, name := range names {
		value, err := sized(maxAttribute, func(b []byte) (int, error) { return unix.Lgetxattr(e.procPath(), name, b) })
		if errors.Is(err, unix.ENODATA) {
			continue
		}
		if err != nil {
			return "", fmt.Errorf("read attribute %q: %w", name, err)
		}
		packed = appendText(appendText(packed, name), string(value))
	}
	return string(packed), nil
}

func (e entry) attributeNames() (names []string, err error) {
	list, err := sized(maxAttribute, func(b []byte) (int, error) { return unix.Llistxattr(e.procPath(), b) })
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return nil, fmt.Errorf("list attributes: %w", err)
	}
	for name := range bytes.SplitSeq(list, []byte{0}) {
		if len(name) > 0 && !slices.Contains(uncopied, string(name)) {
			names = append(names, string(name))
		}
	}
	slices.Sort(names)
	return names, nil
}

// sized tries a small buffer first, as nearly all answers are short or empty.
func sized(limit int, read func([]byte) (int, error)) ([]byte, error) {
	buffer := make([]byte, 128)
	size, err := read(buffer)
	if errors.Is(err, unix.ERANGE) || size == len(buffer) {
		buffer = make([]byte, limit)
		size, err = read(buffer)
	}
	if err != nil {
		return nil, err
	}
	return buffer[:size], nil
}

// describe gives an entry its metadata. The order matters: a new owner clears capabilities and the set-ID bits.
func (e entry) describe(before *unix.Stat_t, m metadata) error {
	if kindOf(before) != m.kind() {
		return errMalformed
	}
	if before.Uid != m.uid || before.Gid != m.gid {
		if err := unix.Fchownat(e.dir, e.name, int(m.uid), int(m.gid), unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return fmt.Errorf("set the owner: %w", err)
		}
	}
	if err := e.setAttributes(m.attributes); err != nil {
		return err
	}
	if m.kind() != unix.S_IFLNK {
		if err := unix.Fchmodat(e.dir, e.name, m.mode&^unix.S_IFMT, 0); err != nil {
			return fmt.Errorf("set the mode: %w", err)
		}
	}
	if err := unix.UtimesNanoAt(e.dir, e.name, []unix.Timespec{{Nsec: unix.UTIME_OMIT}, m.modified}, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return fmt.Errorf("set the time: %w", err)
	}
	return e.checkKept(m)
}

// checkKept names an entry whose file system has rounded or dropped something without a word.
func (e entry) checkKept(want metadata) error {
	after, err := e.stat()
	if err != nil {
		return err
	}
	want.target, want.attributes = "", ""
	if metadataOf(&after) != want {
		return errors.New("the target's file system does not keep its owner, mode or time")
	}
	return nil
}

// setAttributes also removes those that the entry has got from its directory's default ACL.
func (e entry) setAttributes(packed string) error {
	present, err := e.attributes()
	if err != nil || present == packed {
		return err
	}
	has, _ := unpack(present) // We have just packed it.
	wanted, err := unpack(packed)
	if err != nil {
		return err
	}
	// Removal comes first, as an inode has room for only so much.
	for _, a := range has {
		if slices.Contains(wanted, a) {
			continue
		}
		if err := unix.Lremovexattr(e.procPath(), a.name); err != nil {
			return fmt.Errorf("remove attribute %q: %w", a.name, err)
		}
	}
	for _, a := range wanted {
		if slices.Contains(has, a) {
			continue
		}
		if err := unix.Lsetxattr(e.procPath(), a.name, []byte(a.value), 0); err != nil {
			return fmt.Errorf("set attribute %q: %w", a.name, err)
		}
	}
	return nil
}

type attribute struct{ name, value string }

func unpack(packed string) (attributes []attribute, err error) {
	for rest := []byte(packed); len(rest) > 0; {
		var a attribute
		if a.name, rest, err = cutText(rest); err != nil {
			return nil, err
		}
		if a.value, rest, err = cutText(rest); err != nil {
			return nil, err
		}
		if slices.Contains(uncopied, a.name) {
			return nil, errMalformed
		}
		attributes = append(attributes, a)
	}
	return attributes, nil
}
