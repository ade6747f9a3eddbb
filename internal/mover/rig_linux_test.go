package mover

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/tree"
)

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

const (
	// testChunk lets small files have several chunks, each of several blocks.
	testChunk = 16 << 10
	// testMargin is two ticks of the coarsest clock. No write in these tests is slow to land.
	testMargin = 20 * time.Millisecond
)

// A rig is a sender and a receiver, joined without TLS, whose passes a test makes one by one.
type rig struct {
	t        testing.TB
	from, to string
	block    bool
	// tamper, unless nil, stands between the sender and its connection.
	tamper func(net.Conn) net.Conn

	*sender
	hangUp   func()
	received chan error
}

func newRig(t testing.TB) *rig { return &rig{t: t, from: t.TempDir(), to: t.TempDir()} }

func (r *rig) at(name string) string { return filepath.Join(r.from, name) }

func testChunker(t testing.TB) *chunker {
	chunks, err := newChunker(make([]byte, sumKeySize), testChunk)
	must(t, err)
	return chunks
}

func socketPair(t testing.TB) (ends [2]net.Conn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		ends[i], err = net.FileConn(file)
		must(t, err, file.Close())
	}
	return ends
}

type unbuffered struct{}

func (unbuffered) Flush() error { return nil }

// start gives the rig a new pair of movers, which know nothing of those before.
func (r *rig) start() (err error) {
	_ = r.stop() // The last pair may have been broken on purpose.
	chunks, ends := testChunker(r.t), socketPair(r.t)
	received := make(chan error, 1)
	go func() {
		defer close(received)
		defer ends[1].Close() //nolint:errcheck // It is a test's.
		t, err := openTarget(context.Background(), Config{Path: r.to, Block: r.block}, chunks, newMeter(io.Discard))
		if err == nil {
			defer t.close()
			err = t.serve(newStream(ends[1], unbuffered{}))
		}
		received <- err
	}()
	s, err := Config{Path: r.from, Block: r.block}.newSender(chunks, newMeter(io.Discard))
	must(r.t, err)
	r.sender, r.received = s, received
	r.hangUp = func() { _ = ends[0].Close(); s.source.close() }
	r.t.Cleanup(func() { _ = r.stop() })
	conn := ends[0]
	if r.tamper != nil {
		conn = r.tamper(conn)
	}
	s.proof.margin = testMargin
	s.stream = newStream(conn, unbuffered{})
	s.root, err = learnTarget(s.stream, chunks)
	return err
}

// stop kills the sender, and returns how the receiver has ended.
func (r *rig) stop() error {
	if r.sender == nil {
		return nil
	}
	r.hangUp()
	return <-r.received
}

func (r *rig) live() {
	r.t.Helper()
	if r.sender == nil {
		must(r.t, r.start())
	}
	if _, err := r.livePass(context.Background()); err != nil {
		r.t.Fatal(err, r.stop())
	}
}

// finish makes the last pass, and compares the volumes.
func (r *rig) finish() {
	r.t.Helper()
	if r.sender == nil {
		must(r.t, r.start())
	}
	must(r.t, r.lastPass(context.Background()), r.stop())
	wantSame(r.t, r.from, r.to, r.block)
}

func wantSame(t testing.TB, from, to string, block bool) {
	t.Helper()
	if block {
		want, err := os.ReadFile(from)
		must(t, err)
		got, err := os.ReadFile(to)
		must(t, err)
		if len(got) < len(want) || string(got[:len(want)]) != string(want) {
			t.Fatal("the target differs from the source")
		}
		return
	}
	want, err := tree.Describe(from)
	must(t, err)
	got, err := tree.Describe(to)
	must(t, err)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s differs (-source +copy):\n%s", to, diff)
	}
}

// age returns once all stamps so far are old enough to prove something.
func age() { <-time.After(testMargin + 10*time.Millisecond) }

// needStamps skips a test unless the source's file system gives the proof.
func (r *rig) needStamps() {
	p, err := newProof(r.from)
	must(r.t, err)
	if !p.stamping {
		r.t.Skip("set TMPDIR to a directory on ext4, XFS, btrfs or ZFS to run this test")
	}
}

// steps is a context that calls a function wherever a pass looks whether to go on.
type steps struct {
	context.Context
	each func() error
}

func (s steps) Err() error { return s.each() }

func atEachStep(each func() error) context.Context { return steps{context.Background(), each} }
