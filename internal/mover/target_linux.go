package mover

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// A target is the volume that a receiver writes. It is read once, at the start, and its sums are kept from then on.
type target struct {
	*volume
	chunks *chunker
	meter  *meter
	// files holds each regular file. A device has the zero ID.
	files map[fileID]*known
	// capacity is that of a device.
	capacity int64
	// current is the file that was written last, or nil.
	current *openFile
}

// known is what a receiver keeps of a regular file.
type known struct {
	contents
	// attributes are as they were read while the file had the time of change changed. Reading them takes longer than all the rest of a digest.
	attributes string
	changed    unix.Timespec
}

// openTarget reads what the volume holds, which may be left from an earlier attempt or, on a device, from an earlier user.
func openTarget(ctx context.Context, c Config, chunks *chunker, m *meter) (*target, error) {
	v, err := openVolume(c.Path, c.Block)
	if err != nil {
		return nil, err
	}
	t := &target{volume: v, chunks: chunks, meter: m, files: map[fileID]*known{}}
	r := &reader{chunks: chunks, meter: m}
	if v.isDevice() {
		err = t.surveyDevice(ctx, r)
	} else {
		err = v.walk(func(_ string, e entry, stat *unix.Stat_t) error { return t.survey(ctx, r, e, stat) })
	}
	if err != nil {
		v.close()
		return nil, fmt.Errorf("read the target: %w", err)
	}
	return t, nil
}

func (t *target) surveyDevice(ctx context.Context, r *reader) error {
	device, size, err := t.openDevice()
	if err != nil {
		return err
	}
	t.capacity = size
	return t.remember(ctx, r, device, fileID{}, size)
}

// survey keeps directories, and one name of each regular file. The rest costs nothing to make again.
func (t *target) survey(ctx context.Context, r *reader, e entry, stat *unix.Stat_t) error {
	t.meter.work.Add(1)
	if kindOf(stat) == unix.S_IFDIR {
		return ctx.Err()
	}
	if kindOf(stat) != unix.S_IFREG || t.files[idOf(stat)] != nil {
		return unix.Unlinkat(e.dir, e.name, 0)
	}
	file, id, err := e.openFile(os.O_RDONLY)
	if err != nil {
		return err
	}
	return t.remember(ctx, r, file, id, stat.Size)
}

// remember reads a file, and closes it.
func (t *target) remember(ctx context.Context, r *reader, file *os.File, id fileID, size int64) error {
	c := &known{contents: contents{size: size}}
	t.files[id] = c
	err := r.read(ctx, file, size, func(index int64, _ []byte, s sum) error {
		c.set(index, s)
		return nil
	})
	return errors.Join(err, file.Close())
}

func (t *target) close() {
	_ = t.closeFile() // It has been closed before, unless the copy has failed.
	t.volume.close()
}

// list tells the sender what the target has. That is names, sizes and sums, and never contents.
func (t *target) list(s *stream) (err error) {
	if t.isDevice() {
		err = t.listFile(s, ".", t.files[fileID{}])
	} else {
		err = t.walk(func(path string, _ entry, stat *unix.Stat_t) error {
			if kindOf(stat) == unix.S_IFDIR {
				return s.send(message{verb: hasDirectory, path: path})
			}
			return t.listFile(s, path, t.files[idOf(stat)])
		})
	}
	if err != nil {
		return err
	}
	return s.sendNow(message{verb: hasNoMore})
}

var errStranger = errors.New("something else has put it on the target")

func (t *target) listFile(s *stream, path string, c *known) error {
	if c == nil {
		return errStranger
	}
	if err := s.send(message{verb: hasFile, path: path, length: c.size}); err != nil {
		return err
	}
	for index, chunkSum := range c.all() {
		if err := s.send(message{verb: hasChunk, offset: index * t.chunks.size, sum: chunkSum}); err != nil {
			return err
		}
	}
	return nil
}

// verify flushes the target, and returns its digest.
func (t *target) verify() ([]byte, error) {
	if err := t.closeFile(); err != nil {
		return nil, err
	}
	var flushing errgroup.Group
	flushing.Go(t.flush)
	d := newDigest()
	err := t.addTo(d)
	return d.sum(), errors.Join(err, flushing.Wait())
}

// addTo takes all but the sums from the disk. It also forgets the files that have been removed.
func (t *target) addTo(d *digest) error {
	if t.isDevice() {
		d.addContents(&t.files[fileID{}].contents)
		return nil
	}
	before := t.files
	t.files = make(map[fileID]*known, len(before))
	firsts := map[fileID]string{}
	return t.walk(func(path string, e entry, stat *unix.Stat_t) error {
		t.meter.work.Add(1)
		id := idOf(stat)
		if first, met := firsts[id]; met {
			d.addTwin(path, first)
			return nil
		}
		if hasTwins(stat) {
			firsts[id] = path
		}
		if kindOf(stat) != unix.S_IFREG {
			m, err := e.metadata(stat)
			d.addEntry(path, m)
			return err
		}
		t.files[id] = before[id]
		return before[id].addTo(d, path, e, stat)
	})
}

// addTo is for a file that may be nil.
func (k *known) addTo(d *digest, path string, e entry, stat *unix.Stat_t) (err error) {
	if k == nil || k.size != stat.Size {
		return errStranger
	}
	if k.changed != stat.Ctim {
		if k.attributes, err = e.attributes(); err != nil {
			return err
		}
		k.changed = stat.Ctim
	}
	m := metadataOf(stat)
	m.attributes = k.attributes
	d.addEntry(path, m)
	d.addContents(&k.contents)
	return nil
}
