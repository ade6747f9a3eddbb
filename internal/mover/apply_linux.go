package mover

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// writebackEvery is how much is written to a file before the kernel is asked to start on it. That keeps the flush at a pass's end short.
const writebackEvery = 8 << 20

// An openFile is a file of the target that is being written.
type openFile struct {
	*os.File
	path     string
	contents *contents
	// unflushed counts bytes.
	unflushed int
}

// apply carries out a message that changes the target.
func (t *target) apply(m message) error {
	if m.path == "" || (t.isDevice() && m.path != ".") {
		return errMalformed
	}
	switch m.verb {
	case resize, write, punch:
		return t.changeContents(m)
	case remove, create, link, describe:
		return t.changeTree(m)
	}
	return errMalformed
}

func (t *target) changeTree(m message) error {
	if t.isDevice() || (m.path == "." && m.verb != describe) {
		return errMalformed
	}
	if err := t.closeFile(); err != nil {
		return err
	}
	switch m.verb {
	case remove:
		t.forgetParent()
		return t.root.RemoveAll(m.path)
	case link:
		return t.root.Link(string(m.data), m.path)
	}
	wanted, err := parseMetadata(m.data)
	if err != nil {
		return err
	}
	e, err := t.at(m.path)
	if err != nil {
		return err
	}
	if m.verb == create {
		return t.create(e, m.path, wanted)
	}
	stat, err := e.stat()
	if err != nil {
		return err
	}
	if file := t.files[idOf(&stat)]; file != nil {
		file.changed = unix.Timespec{} // The clock may not have ticked since.
	}
	return e.describe(&stat, wanted)
}

func (t *target) create(e entry, path string, m metadata) error {
	switch m.kind() {
	case unix.S_IFDIR:
		return unix.Mkdirat(e.dir, e.name, 0o700)
	case unix.S_IFLNK:
		return unix.Symlinkat(m.target, e.dir, e.name)
	case unix.S_IFIFO, unix.S_IFSOCK, unix.S_IFCHR, unix.S_IFBLK:
		return unix.Mknodat(e.dir, e.name, m.kind()|0o600, int(m.device))
	case unix.S_IFREG:
		return t.createFile(e, path)
	}
	return errMalformed
}

func (t *target) createFile(e entry, path string) error {
	file, err := e.open(os.O_WRONLY | os.O_CREATE | os.O_EXCL)
	if err != nil {
		return err
	}
	created := &known{}
	t.current = &openFile{File: file, path: path, contents: &created.contents}
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return err
	}
	t.files[idOf(&stat)] = created
	return nil
}

// use makes the file at a path the current one.
func (t *target) use(path string) error {
	if t.current != nil && t.current.path == path {
		return nil
	}
	if err := t.closeFile(); err != nil {
		return err
	}
	file, id, err := t.openForWriting(path)
	if err != nil {
		return err
	}
	if t.files[id] == nil {
		return errors.Join(errStranger, file.Close())
	}
	t.current = &openFile{File: file, path: path, contents: &t.files[id].contents}
	return nil
}

func (t *target) openForWriting(path string) (*os.File, fileID, error) {
	if t.isDevice() {
		device, err := os.OpenFile(t.device, os.O_WRONLY, 0)
		return device, fileID{}, err
	}
	e, err := t.at(path)
	if err != nil {
		return nil, fileID{}, err
	}
	return e.openFile(os.O_WRONLY)
}

func (t *target) closeFile() error {
	file := t.current
	if file == nil {
		return nil
	}
	t.current = nil
	if t.isDevice() {
		return errors.Join(file.Sync(), file.Close()) // A device may forget a failed write when it is closed.
	}
	return at(file.path, file.Close())
}

func (t *target) changeContents(m message) error {
	if err := t.use(m.path); err != nil {
		return err
	}
	if m.verb == resize {
		return t.resize(m.length)
	}
	size, length := t.current.contents.size, m.length
	if m.verb == write {
		length = int64(len(m.data))
	}
	within := m.offset < size && length <= size-m.offset
	wholeChunks := m.offset%t.chunks.size == 0 && (length%t.chunks.size == 0 || length == size-m.offset)
	if length == 0 || !within || !wholeChunks {
		return errMalformed
	}
	if m.verb == write {
		return t.write(m)
	}
	return t.punch(m.offset, length)
}

func (t *target) resize(size int64) error {
	t.current.contents.resize(size, t.chunks)
	if !t.isDevice() {
		return t.current.Truncate(size)
	}
	if size > t.capacity {
		return fmt.Errorf("the source has %d bytes, and the target only %d", size, t.capacity)
	}
	return nil
}

func (t *target) write(m message) error {
	if int64(len(m.data)) > t.chunks.size || t.chunks.sum(m.data) != m.sum {
		return fmt.Errorf("the chunk at %d was damaged on its way", m.offset)
	}
	f, index := t.current, m.offset/t.chunks.size
	wasHole := f.contents.get(index) == hole
	f.contents.set(index, m.sum)
	for data, offset := m.data, m.offset; len(data) > 0; {
		run, zero := leadingRun(data)
		var err error
		switch {
		case !zero || (!wasHole && t.isDevice()):
			_, err = f.WriteAt(run, offset)
		case !wasHole:
			err = f.zero(offset, int64(len(run)))
		}
		if err != nil {
			return err
		}
		data, offset = data[len(run):], offset+int64(len(run))
	}
	if f.unflushed += len(m.data); f.unflushed < writebackEvery {
		return nil
	}
	f.unflushed = 0
	return unix.SyncFileRange(int(f.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE)
}

// leadingRun returns the blocks at the start of data that are all zeros, or else those that are not.
func leadingRun(data []byte) (run []byte, zero bool) {
	blockAt := func(offset int) []byte { return data[offset:min(offset+blockSize, len(data))] }
	zero = isZero(blockAt(0))
	end := len(blockAt(0))
	for end < len(data) && isZero(blockAt(end)) == zero {
		end += len(blockAt(end))
	}
	return data[:end], zero
}

// punch touches only the chunks that hold data, each run of them at once.
func (t *target) punch(offset, length int64) error {
	f, end := t.current, offset+length
	from, to := offset/t.chunks.size, t.chunks.count(end)
	runStart, runEnd := offset, offset
	for index := range f.contents.between(from, to) {
		start := index * t.chunks.size
		if start != runEnd {
			if err := f.zero(runStart, runEnd-runStart); err != nil {
				return err
			}
			runStart = start
		}
		runEnd = start + min(t.chunks.size, end-start)
	}
	f.contents.punch(from, to)
	return f.zero(runStart, runEnd-runStart)
}

// zero frees a range where the file system or the device can do that, and otherwise overwrites it.
func (f *openFile) zero(offset, length int64) error {
	if length == 0 {
		return nil
	}
	err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
	if !errors.Is(err, unix.EOPNOTSUPP) {
		return err
	}
	blank := make([]byte, min(length, minChunk))
	for end := offset + length; offset < end; offset += minChunk {
		if _, err := f.WriteAt(blank[:min(end-offset, minChunk)], offset); err != nil {
			return err
		}
	}
	return nil
}
