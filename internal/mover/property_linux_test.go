package mover

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/tree"
)

var (
	firstSeed = flag.Uint64("seed", 0, "the first seed of the property tests")
	seeds     = flag.Uint64("seeds", 40, "how many seeds each property test runs")
)

func eachSeed(t *testing.T, story func(t *testing.T, seed uint64)) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { story(t, seed) })
	}
}

// stormyPass is a live pass under a vandal, which may be cut short, or have both movers killed.
func (r *rig) stormyPass(v *vandal) {
	pace, left := pick(v, 3, 20, 1000), pick(v, v.IntN(100), 1e6, 1e6)
	v.story = append(v.story, "PASS")
	_, err := r.livePass(atEachStep(func() error {
		if v.IntN(pace) == 0 {
			v.strike(1)
		}
		if left--; left < 0 {
			return context.Canceled
		}
		return nil
	}))
	if err != nil && !errors.Is(err, context.Canceled) {
		r.t.Fatal(err, r.stop())
	}
	if v.IntN(6) == 0 {
		v.story = append(v.story, "KILL")
		must(r.t, r.start())
	}
}

func TestRandomTreesArriveAsRsyncWouldCopyThem(t *testing.T) {
	if _, err := exec.LookPath("rsync"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("put rsync on PATH to run this test")
	}
	eachSeed(t, func(t *testing.T, seed uint64) {
		r := newRig(t)
		v := newVandal(t, seed, r.from)
		v.strike(60)
		must(t, r.start())
		for range v.IntN(5) {
			if v.IntN(3) > 0 {
				age()
			}
			r.stormyPass(v)
			v.strike(v.IntN(25))
		}
		v.store()
		r.finish()

		oracle := t.TempDir()
		if out, err := exec.CommandContext(t.Context(), "rsync", "-aHAXS", "--numeric-ids", "--modify-window=-1", r.from+"/", oracle).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		wantSameAsOracle(t, oracle, r.to)
	})
}

// wantSameAsOracle also checks that the copy has no fewer holes than rsync's, but for blocks of extents and attributes.
func wantSameAsOracle(t *testing.T, oracle, copied string) {
	wantSame(t, oracle, copied, false)
	theirs, err := tree.Allocated(oracle)
	must(t, err)
	ours, err := tree.Allocated(copied)
	must(t, err)
	if ours > theirs+theirs/10+16*blockSize {
		t.Errorf("the copy takes %d bytes, and rsync's %d", ours, theirs)
	}
}

func TestLastPassUnderAWriterFailsOrIsRight(t *testing.T) {
	failed := 0
	eachSeed(t, func(t *testing.T, seed uint64) {
		r := newRig(t)
		v := newVandal(t, seed, r.from)
		v.strike(40)
		age()
		r.live()
		v.strike(10)
		age()
		// A write after the pass has looked at a file for the last time is a write after the pass.
		step, when := 0, v.IntN(r.root.count())
		err := r.lastPass(atEachStep(func() error {
			if step++; step == when {
				v.strike(3)
			}
			return nil
		}))
		if received := r.stop(); err == nil || received == nil {
			must(t, err, received)
			wantSame(t, r.from, r.to, false)
			return
		}
		failed++
		if !errors.Is(err, errWritten) {
			t.Errorf("the pass ended with %v", err)
		}
	})
	if *seeds >= 20 && failed == 0 {
		t.Error("no pass met its writer")
	}
}

func (n *node) count() int {
	count := 1
	for _, child := range n.children {
		count += child.count()
	}
	return count
}

func TestRandomDevicesArrive(t *testing.T) {
	eachSeed(t, func(t *testing.T, seed uint64) {
		r := newRig(t)
		v := newVandal(t, seed, r.from)
		size := 512 * (1 + v.Int64N(4000))
		r.block, r.from, r.to = true, r.at("device"), filepath.Join(r.to, "device")
		must(t, os.WriteFile(r.from, v.data(size), 0o600), os.WriteFile(r.to, v.data(size+512*v.Int64N(3)), 0o600))
		must(t, r.start())
		for range v.IntN(4) {
			left := pick(v, v.IntN(4), 1e6)
			_, err := r.livePass(atEachStep(func() error {
				v.withFile(v.overwrite)
				if left--; left < 0 {
					return context.Canceled
				}
				return nil
			}))
			if !errors.Is(err, context.Canceled) {
				must(t, err)
			}
			if v.IntN(4) == 0 {
				must(t, r.start())
			}
		}
		r.finish()
	})
}

// A faultyConn cuts or damages a connection at one of the bytes that pass in either direction.
type faultyConn struct {
	net.Conn
	// left counts the bytes until then. flip is the damage, or zero for a cut.
	left *int
	flip byte
}

func (c faultyConn) pass(p []byte) (passed []byte, err error) {
	at := *c.left
	*c.left -= len(p)
	if at < 0 || at >= len(p) {
		return p, nil
	}
	if c.flip == 0 {
		return p[:at], io.ErrClosedPipe
	}
	p = bytes.Clone(p)
	p[at] ^= c.flip
	// A damaged length has both ends wait. In a cluster, the move's deadline ends that.
	return p, c.SetDeadline(time.Now().Add(100 * time.Millisecond))
}

func (c faultyConn) Write(p []byte) (int, error) {
	passed, err := c.pass(p)
	n, failed := c.Conn.Write(passed)
	return n, errors.Join(err, failed)
}

func (c faultyConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	passed, fault := c.pass(p[:n])
	if fault != nil {
		return 0, fault
	}
	return copy(p, passed), err
}

// everyVerb sets a pair of trees up so that one pass has every kind of message, in few bytes.
func (r *rig) everyVerb() {
	target := func(name string) string { return filepath.Join(r.to, name) }
	must(r.t,
		os.Mkdir(r.at("dir"), 0o750), os.WriteFile(r.at("dir/new"), []byte("new"), 0o640), os.Link(r.at("dir/new"), r.at("twin")),
		unix.Setxattr(r.at("dir/new"), "user.a", []byte("b"), 0), os.Symlink("dir", r.at("link")),
		os.WriteFile(r.at("zeroed"), make([]byte, 5), 0o600), os.WriteFile(target("zeroed"), []byte("not zeros"), 0o600),
		os.WriteFile(r.at("same"), []byte("same"), 0o600), os.WriteFile(target("same"), []byte("same"), 0o600),
		os.Mkdir(target("gone"), 0o700),
	)
}

func TestFaultAtAnyByteNeverEndsInAWrongCopy(t *testing.T) {
	dice := rand.New(rand.NewPCG(*firstSeed, 0))
	// With enough seeds, every byte has its turn.
	stride := max(1, 400/int(*seeds))
	for _, damage := range []bool{false, true} {
		for at, struck := dice.IntN(stride), true; struck; at += stride {
			r, left := newRig(t), at
			r.everyVerb()
			conn := faultyConn{left: &left}
			if damage {
				conn.flip = 1 << dice.IntN(8)
			}
			r.tamper = func(plain net.Conn) net.Conn { conn.Conn = plain; return conn }
			err := r.start()
			if err == nil {
				err = r.lastPass(t.Context())
			}
			if received := r.stop(); err == nil || received == nil {
				wantSame(t, r.from, r.to, false)
			}
			struck = left < 0

			// The next attempt goes on from whatever that one has left.
			r.tamper = nil
			must(t, r.start())
			r.finish()
		}
	}
}

// recorder keeps what a sender writes.
type recorder struct {
	net.Conn
	written *bytes.Buffer
}

func (r recorder) Write(p []byte) (int, error) { return io.MultiWriter(r.written, r.Conn).Write(p) }

func encoded(messages ...message) []byte {
	var buffer bytes.Buffer
	s := newStream(&buffer, unbuffered{})
	for _, m := range messages {
		_ = s.sendNow(m) // A buffer takes all.
	}
	return buffer.Bytes()
}

func FuzzReceiver(f *testing.F) {
	r, honest := newRig(f), &bytes.Buffer{}
	r.everyVerb()
	r.tamper = func(conn net.Conn) net.Conn { return recorder{conn, honest} }
	r.finish()
	f.Add(honest.Bytes())

	outward := func(target string) message {
		return message{verb: create, path: "out", data: metadata{mode: unix.S_IFLNK, target: target}.appendTo(nil)}
	}
	file := metadata{mode: unix.S_IFREG | 0o777}.appendTo(nil)
	for _, path := range []string{"out", "out/private", "../outside/private", "out/new"} {
		for _, link := range []message{outward("../outside"), outward("../outside/private")} {
			for _, m := range []message{{verb: remove}, {verb: create, data: file}, {verb: describe, data: file}, {verb: resize, length: 1}} {
				m.path = path
				f.Add(encoded(link, m))
			}
		}
	}
	f.Add(encoded(outward("../outside"), message{verb: link, path: "in", data: []byte("out/private")}, message{verb: resize, path: "in"}))

	f.Fuzz(func(t *testing.T, sent []byte) {
		dir := t.TempDir()
		inside, outside := filepath.Join(dir, "volume"), filepath.Join(dir, "outside")
		must(t, os.Mkdir(inside, 0o700), os.Mkdir(outside, 0o700), os.WriteFile(filepath.Join(outside, "private"), []byte("private"), 0o600))
		before, err := tree.Describe(outside)
		must(t, err)
		target, err := openTarget(t.Context(), Config{Path: inside}, testChunker(t), newMeter(io.Discard))
		must(t, err)
		defer target.close()
		var replies bytes.Buffer
		_ = target.serve(newStream(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(sent), &replies}, unbuffered{}))

		after, err := tree.Describe(outside)
		must(t, err)
		siblings, err := os.ReadDir(dir)
		must(t, err)
		if fmt.Sprint(before) != fmt.Sprint(after) || len(siblings) != 2 {
			t.Errorf("outside the volume, %v has become %v, beside %v", before, after, siblings)
		}
	})
}
