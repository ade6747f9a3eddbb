package mover

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// A scan is the first half of a pass. It brings the tree into line with the source, and reads no contents.
// It has the target drop all that is gone, so that a volume which is nearly full has room for the second half.
type scan struct {
	*sender
	// firsts holds the first name of each file that has several.
	firsts map[fileID]*node

	entries int
	// changed names an entry that differs from the scan before, or is empty.
	changed string
	// allocated is the size of all the data, and unread that of the files to be read.
	allocated, unread int64
}

func (s *sender) scan(ctx context.Context) (*scan, error) {
	sc := &scan{sender: s, firsts: map[fileID]*node{}}
	if s.source.isDevice() {
		return sc, sc.visitDevice()
	}
	s.source.forgetParent()
	root, err := s.source.at(".")
	if err != nil {
		return nil, err
	}
	stat, err := root.stat()
	if err != nil {
		return nil, err
	}
	if err := sc.note(s.root, root, ".", &stat); err != nil {
		return nil, err
	}
	// That the root has vanished is an error like any other: an empty source would empty the target.
	return sc, sc.visitChildren(ctx, s.root, root, ".")
}

func (sc *scan) visitDevice() error {
	device, size, err := sc.source.openDevice()
	if err != nil {
		return err
	}
	if sc.root.stamp.size != size {
		sc.changed = "."
	}
	sc.root.stamp.size = size
	sc.root.unread = true
	sc.unread = size
	return device.Close()
}

func (sc *scan) visitChildren(ctx context.Context, dir *node, e entry, path string) error {
	// Both lists are in order, so known shrinks from the front as found grows.
	known := dir.children
	found := make([]*node, 0, len(known))
	defer func() { dir.children = append(found, known...) }()
	removeFirst := func() error {
		gone := known[0]
		known = known[1:]
		return sc.remove(gone)
	}

	err := e.eachChild(func(child entry) error {
		for len(known) > 0 && known[0].name < child.name {
			if err := removeFirst(); err != nil {
				return err
			}
		}
		var old *node
		if len(known) > 0 && known[0].name == child.name {
			old, known = known[0], known[1:]
		}
		current, err := sc.visit(ctx, dir, old, child, join(path, child.name))
		if current != nil {
			found = append(found, current)
		}
		return err
	})
	for err == nil && len(known) > 0 {
		err = removeFirst()
	}
	return err
}

// visit returns the node that stands for an entry from now on, even with an error. Both that and old may be nil.
func (sc *scan) visit(ctx context.Context, dir, old *node, e entry, path string) (*node, error) {
	if err := sc.count(ctx, path); err != nil {
		return old, err
	}
	n, err := sc.identify(dir, old, e, path)
	if vanished(err) {
		n, err = nil, nil
		sc.changed = path
	}
	if err != nil {
		return old, at(path, err)
	}
	if old != nil && n != old {
		if err := sc.remove(old); err != nil {
			return n, err
		}
	}
	if n == nil || n.metadata.kind() != unix.S_IFDIR {
		return n, nil
	}
	err = sc.visitChildren(ctx, n, e, path)
	if vanished(err) {
		return nil, sc.remove(n)
	}
	return n, err
}

func (sc *scan) count(ctx context.Context, path string) error {
	sc.entries++
	sc.meter.work.Add(1)
	if sc.entries > sc.maxEntries {
		return fmt.Errorf("the volume has more than %d files, which is the most that can be moved", sc.maxEntries)
	}
	if len(path) > maxPath {
		return at(path, fmt.Errorf("the path is longer than %d bytes, which is the most that can be moved", maxPath))
	}
	return ctx.Err()
}

// identify returns old if the target's entry can be made to match the source's, and otherwise a new node.
func (sc *scan) identify(dir, old *node, e entry, path string) (*node, error) {
	stat, err := e.stat()
	if err != nil {
		return nil, err
	}
	var first *node
	if hasTwins(&stat) {
		first = sc.firsts[idOf(&stat)]
	}
	n := old
	if old == nil || old.first != first {
		n = sc.newNode(dir, e.name, path)
		n.first = first
	}
	if first != nil {
		return n, nil
	}
	err = sc.note(n, e, path, &stat)
	if errors.Is(err, errOtherKind) {
		n = sc.newNode(dir, e.name, path)
		err = sc.note(n, e, path, &stat)
	}
	if err == nil && hasTwins(&stat) {
		sc.firsts[idOf(&stat)] = n
	}
	return n, err
}

func (sc *scan) newNode(dir *node, name, path string) *node {
	sc.changed = path
	return &node{name: name, parent: dir, absent: true}
}

var errOtherKind = errors.New("it is another kind of entry")

// note takes down an entry's stamp and, unless that proves it unchanged, its metadata.
func (sc *scan) note(n *node, e entry, path string, stat *unix.Stat_t) error {
	if n.stamp != stampOf(stat) || n.proven != sc.proof.epoch {
		if err := sc.noteAnew(n, e, path, stat); err != nil {
			return err
		}
	}
	if n.isFile() {
		sc.allocated += min(stat.Size, stat.Blocks*512)
	}
	if n.unread {
		sc.unread += stat.Size
	}
	return nil
}

func (sc *scan) noteAnew(n *node, e entry, path string, stat *unix.Stat_t) error {
	m, err := e.metadata(stat)
	if errors.Is(err, unix.EINVAL) && kindOf(stat) == unix.S_IFLNK {
		return errReplaced
	}
	if err != nil {
		return err
	}
	if m.kind() != kindOf(stat) {
		return errReplaced
	}
	isNew := n.metadata.mode == 0
	if !isNew && !n.metadata.sameEntry(m) {
		return errOtherKind
	}
	restamped := n.stamp != stampOf(stat)
	if restamped || n.metadata != m {
		sc.changed = path
	}
	n.undescribed = n.undescribed || n.metadata != m
	n.metadata = m
	n.stamp = stampOf(stat)
	n.proven = sc.proof.vouch(n.stamp)
	n.unread = n.isFile()
	if !n.isFile() || !restamped {
		return nil
	}
	return sc.shrink(n, e, path, stat)
}

// shrink has the target give up the room that a file no longer takes.
func (sc *scan) shrink(n *node, e entry, path string, stat *unix.Stat_t) error {
	if stat.Size < n.contents.size {
		if err := sc.resize(n, path, stat.Size); err != nil {
			return err
		}
	}
	dense := stat.Blocks*512 >= stat.Size
	if dense || len(n.contents.pages) == 0 {
		return nil
	}
	file, _, err := e.openFile(os.O_RDONLY)
	if err != nil {
		return nil //nolint:nilerr // It is opened again to be read, and fails then.
	}
	defer file.Close() //nolint:errcheck // It is only read.
	next := int64(0)
	for from, to := range sc.reader.extents(file, stat.Size) {
		if err := sc.punch(n, path, next, from/sc.chunks.size); err != nil {
			return err
		}
		next = sc.chunks.count(to)
	}
	return sc.punch(n, path, next, math.MaxInt64)
}

func (sc *scan) remove(n *node) error {
	sc.changed = n.path()
	if n.absent {
		return nil
	}
	n.parent.undescribed = true
	return sc.stream.send(message{verb: remove, path: n.path()})
}
