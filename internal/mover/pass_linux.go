package mover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

// A sender makes passes over a source.
type sender struct {
	source *volume
	stream *stream
	chunks *chunker
	reader *reader
	proof  *proof
	meter  *meter
	// root is the target, as far as messages have been sent.
	root *node

	room       int64
	maxEntries int
	readAll    bool
	// limiter is nil unless the pass is throttled. throttled is how long it has held the pass up.
	limiter   *rate.Limiter
	throttled time.Duration
	last      bool
}

var errDiffers = errors.New("the copy differs from what was sent, so something else has written to the target, or its file system drops attributes")

// livePass returns how long a last pass would have taken in its place. If ctx ends, the next pass goes on from where it was.
func (s *sender) livePass(ctx context.Context) (time.Duration, error) {
	s.meter.beginPass()
	if err := s.settle(ctx); err != nil {
		return 0, err
	}
	began := time.Now()
	s.throttled = 0
	if err := s.mirror(ctx); err != nil {
		return 0, err
	}
	if _, err := s.awaitDigest(); err != nil {
		return 0, err
	}
	s.meter.endPass()
	return time.Since(began) - s.throttled, nil
}

// settle flushes the source, so that old stamps prove something from now on.
func (s *sender) settle(ctx context.Context) error {
	s.proof.checkClock()
	if !s.proof.stamping || s.readAll {
		return nil
	}
	noted := time.Now()
	flushed := make(chan error, 1)
	go func() { flushed <- s.source.flush() }()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case err := <-flushed:
		s.proof.settled = noted.Add(-s.proof.margin).Round(0)
		return err
	}
}

// lastPass returns nil only if the target is flushed, and equal to a source that has not changed meanwhile.
func (s *sender) lastPass(ctx context.Context) error {
	s.meter.beginPass()
	s.last = true
	s.limiter = nil
	s.proof.checkClock()
	s.proof.settled = time.Time{}
	before, err := s.deviceWrites()
	if err != nil {
		return err
	}
	if err := s.mirror(ctx); err != nil {
		return err
	}
	// The receiver is busy with its digest meanwhile.
	if err := s.checkUnchanged(ctx, before); err != nil {
		return err
	}
	digest, err := s.awaitDigest()
	if err != nil {
		return err
	}
	if err := s.stream.sendNow(message{verb: finish, data: digest}); err != nil {
		return err
	}
	_, err = s.stream.await(finish)
	s.meter.endPass()
	return err
}

// mirror sends all that differs, and asks for the target's digest.
func (s *sender) mirror(ctx context.Context) error {
	found, err := s.scan(ctx)
	if err != nil {
		return err
	}
	if s.room > 0 && found.allocated > s.room {
		s.meter.update(func(status *Status) { status.Excess = found.allocated })
		return fmt.Errorf("the volume holds %d bytes, and the target has room for %d", found.allocated, s.room)
	}
	s.meter.update(func(status *Status) { status.Total = found.unread })
	if err := s.update(ctx, s.root, "."); err != nil {
		return err
	}
	return s.stream.sendNow(message{verb: verify})
}

func (s *sender) awaitDigest() ([]byte, error) {
	ours := newDigest()
	if s.source.isDevice() {
		ours.addContents(&s.root.contents)
	} else {
		s.root.addTo(ours, ".")
	}
	theirs, err := s.stream.await(hasDigest)
	if err == nil && !bytes.Equal(theirs, ours.sum()) {
		return nil, errDiffers
	}
	return ours.sum(), err
}

var errWritten = errors.New("something wrote to the source during the last pass")

// deviceWrites returns a text that changes with every write to the source, or "" if it has none.
func (s *sender) deviceWrites() (string, error) {
	if !s.source.isDevice() {
		return "", nil
	}
	err := s.source.flush() // Only what has left the page cache is counted.
	return sectorsWritten(s.source.device), err
}

// checkUnchanged goes by stamps or by a device's counters. Where neither shows every write, it reads everything again.
func (s *sender) checkUnchanged(ctx context.Context, writesBefore string) error {
	writes, err := s.deviceWrites()
	if err != nil {
		return err
	}
	sent := s.stream.sent
	clockWasSet := s.proof.checkClock()
	found, err := s.scan(ctx)
	if err != nil {
		return err
	}
	if found.changed != "" {
		return at(found.changed, errWritten)
	}
	writesShow := writes != "" || (s.proof.stamping && !clockWasSet)
	if !writesShow {
		if err := s.update(ctx, s.root, "."); err != nil {
			return err
		}
	}
	if writes != writesBefore || s.stream.sent != sent {
		return errWritten
	}
	return nil
}

// update is the second half of a pass. It sends what the flags of a node, and of those beneath it, ask for.
func (s *sender) update(ctx context.Context, n *node, path string) error {
	if n.absent {
		if err := s.create(n, path); err != nil {
			return err
		}
	}
	if n.unread {
		if err := s.copyContents(ctx, n, path); err != nil {
			return err
		}
	}
	for _, child := range n.children {
		if err := s.update(ctx, child, join(path, child.name)); err != nil {
			return err
		}
	}
	// This comes last, as all of the above changes times, and a write clears capabilities.
	if !n.undescribed || s.source.isDevice() {
		return nil
	}
	n.undescribed = false
	s.meter.work.Add(1)
	return s.stream.send(message{verb: describe, path: path, data: n.metadata.appendTo(nil)})
}

func (s *sender) create(n *node, path string) error {
	n.absent = false
	n.parent.undescribed = true
	if n.first != nil {
		return s.stream.send(message{verb: link, path: path, data: []byte(n.first.path())})
	}
	return s.stream.send(message{verb: create, path: path, data: n.metadata.appendTo(nil)})
}

// copyContents leaves a file that changes under a live pass to the next one.
func (s *sender) copyContents(ctx context.Context, n *node, path string) error {
	if err := s.resize(n, path, n.stamp.size); err != nil {
		return err
	}
	done := s.meter.bytes.Load()
	err := s.copyChunks(ctx, n, path, done)
	if err == nil {
		n.unread = false
	}
	if !vanished(err) && err != nil {
		return at(path, err)
	}
	s.meter.bytes.Store(done + n.stamp.size)
	if err != nil && s.last {
		return at(path, errWritten)
	}
	return nil
}

func (s *sender) copyChunks(ctx context.Context, n *node, path string, done int64) error {
	file, err := s.open(n, path)
	if err != nil {
		return err
	}
	defer file.Close() //nolint:errcheck // It is only read.
	next := int64(0)
	err = s.reader.read(ctx, file, n.stamp.size, func(index int64, data []byte, chunkSum sum) error {
		if err := s.punch(n, path, next, index); err != nil {
			return err
		}
		next = index + 1
		s.meter.bytes.Store(done + index*s.chunks.size)
		if n.contents.get(index) == chunkSum {
			return nil
		}
		if err := s.throttle(ctx, len(data)); err != nil {
			return err
		}
		n.contents.set(index, chunkSum)
		n.undescribed = true
		s.meter.sent.Add(int64(len(data)))
		return s.stream.send(message{verb: write, path: path, offset: index * s.chunks.size, sum: chunkSum, data: data})
	})
	if err != nil {
		return err
	}
	return s.punch(n, path, next, math.MaxInt64)
}

// open returns the very file that was stamped. Its directory may have been swapped for another since, and may be swapped back.
func (s *sender) open(n *node, path string) (*os.File, error) {
	if s.source.isDevice() {
		device, _, err := s.source.openDevice()
		return device, err
	}
	e, err := s.source.at(path)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errReplaced, err)
	}
	file, id, err := e.openFile(os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	if id != n.stamp.id {
		return nil, errors.Join(errReplaced, file.Close())
	}
	if s.last {
		// Should something still have the file mapped, its next store will stamp it.
		err = unix.SyncFileRange(int(file.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WAIT_BEFORE|unix.SYNC_FILE_RANGE_WRITE)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (s *sender) throttle(ctx context.Context, bytes int) error {
	if s.limiter == nil {
		return nil
	}
	began := time.Now()
	err := s.limiter.WaitN(ctx, bytes)
	s.throttled += time.Since(began)
	s.meter.work.Add(1)
	return err
}

func (s *sender) resize(n *node, path string, size int64) error {
	if size == n.contents.size {
		return nil
	}
	n.contents.resize(size, s.chunks)
	n.undescribed = true
	return s.stream.send(message{verb: resize, path: path, length: size})
}

// punch makes holes of the chunks from one index up to another, unless they are.
func (s *sender) punch(n *node, path string, from, to int64) error {
	if !n.contents.punch(from, to) {
		return nil
	}
	n.undescribed = true
	start, end := from*s.chunks.size, n.contents.size
	if to < s.chunks.count(end) {
		end = to * s.chunks.size
	}
	return s.stream.send(message{verb: punch, path: path, offset: start, length: end - start})
}
