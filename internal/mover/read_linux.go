package mover

import (
	"context"
	"errors"
	"io"
	"iter"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// minRead is small enough to be summed from the processor's cache.
	minRead = 512 << 10
	// readsAtOnce keeps the processors and a disk's queue busy.
	readsAtOnce = 8
)

var errShrunk = errors.New("it shrank while it was read")

// A reader reads and sums the chunks of one file at a time, in parallel.
type reader struct {
	chunks *chunker
	meter  *meter
	slots  [readsAtOnce]slot
}

// A slot holds one read.
type slot struct {
	buffer []byte
	filled sync.WaitGroup

	offset int64
	data   []byte
	sums   []sum
	err    error
}

// A visitor takes the chunk with an index. The data lasts until it returns.
type visitor func(index int64, data []byte, s sum) error

// read visits the chunks that are not all zeros, in order.
func (r *reader) read(ctx context.Context, file *os.File, size int64, visit visitor) error {
	readSize := max(minRead, r.chunks.size)
	started, delivered := 0, 0
	defer func() {
		for ; delivered < started; delivered++ {
			r.slots[delivered%readsAtOnce].filled.Wait()
		}
	}()
	deliverUpTo := func(end int) error {
		for ; delivered < end; delivered++ {
			if err := r.deliver(ctx, &r.slots[delivered%readsAtOnce], visit); err != nil {
				return err
			}
		}
		return nil
	}
	for from, to := range r.extents(file, size) {
		for offset := from; offset < to; offset += readSize {
			if err := deliverUpTo(started - readsAtOnce + 1); err != nil {
				return err
			}
			s := &r.slots[started%readsAtOnce]
			started++
			if s.buffer == nil {
				s.buffer = make([]byte, readSize) // At this size it begins on a page, as O_DIRECT needs.
			}
			s.offset, s.data = offset, s.buffer[:min(readSize, to-offset)]
			if size <= readSize {
				r.fill(s, file)
			} else {
				s.filled.Go(func() { r.fill(s, file) })
			}
		}
	}
	return deliverUpTo(started)
}

func (r *reader) fill(s *slot, file *os.File) {
	s.sums = s.sums[:0]
	if _, s.err = file.ReadAt(s.data, s.offset); s.err != nil {
		return
	}
	for chunk := range slices.Chunk(s.data, int(r.chunks.size)) {
		s.sums = append(s.sums, r.chunks.sum(chunk))
	}
}

func (r *reader) deliver(ctx context.Context, s *slot, visit visitor) error {
	s.filled.Wait()
	if errors.Is(s.err, io.EOF) {
		return errShrunk
	}
	if s.err != nil {
		return s.err
	}
	r.meter.read.Add(int64(len(s.data)))
	r.meter.work.Add(1)
	for n, chunkSum := range s.sums {
		start := int64(n) * r.chunks.size
		if chunkSum == hole {
			continue
		}
		if err := visit((s.offset+start)/r.chunks.size, s.data[start:min(start+r.chunks.size, int64(len(s.data)))], chunkSum); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// extents yields the ranges of a file that may hold data, in whole chunks. Where holes cannot be asked for, that is all of it.
func (r *reader) extents(file *os.File, size int64) iter.Seq2[int64, int64] {
	return func(yield func(from, to int64) bool) {
		if size <= r.chunks.size {
			yield(0, size)
			return
		}
		for from := int64(0); from < size; {
			data, err := file.Seek(from, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) || data >= size {
				return
			}
			if err == nil {
				from = data - data%r.chunks.size
			}
			to := size
			if end, err := file.Seek(max(from, data), unix.SEEK_HOLE); err == nil && end < size {
				to = min(r.chunks.count(max(end, from+1))*r.chunks.size, size)
			}
			if !yield(from, to) {
				return
			}
			from = to
		}
	}
}
