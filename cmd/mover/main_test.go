//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/tree"
)

// TestMain lets rsync call this program as its remote shell.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "connect" {
		main()
		return
	}
	os.Exit(m.Run())
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newKey(t *testing.T) string {
	dir := t.TempDir()
	for _, half := range []string{mover.SecretHalf, mover.RecordHalf} {
		must(t, os.WriteFile(filepath.Join(dir, half), mover.NewHalf(), 0o600))
	}
	return dir
}

// A pair is the two ends of a pass.
type pair struct{ from, to mover.Pass }

func newPair(t *testing.T) *pair {
	t.Parallel()
	if _, err := exec.LookPath("rsync"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("put rsync on PATH to run this test")
	}
	address := fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(250), rand.IntN(250), 1+rand.IntN(250))
	p := &pair{from: mover.Pass{Name: "pass", Address: address, KeyDir: newKey(t), Path: t.TempDir()}}
	p.to = p.from
	p.to.Path = t.TempDir()
	return p
}

func (p *pair) receive(t *testing.T) <-chan error {
	received, args := make(chan error, 1), p.to.Args()
	go func() { received <- run(t.Context(), append([]string{"receive"}, args...)) }()
	return received
}

func (p *pair) send(t *testing.T, log io.Writer) error {
	return p.from.Send(t.Context(), append([]string{os.Args[0], "connect"}, p.from.Args()...), log)
}

func (p *pair) copy(t *testing.T, final bool) mover.Progress {
	t.Helper()
	var log bytes.Buffer
	p.from.Final, p.to.Final = final, final
	received := p.receive(t)
	must(t, p.send(t, &log))
	must(t, <-received)
	return mover.LastProgress(log.Bytes())
}

func (p *pair) wantSameTrees(t *testing.T) {
	t.Helper()
	want, err := tree.Describe(p.from.Path)
	must(t, err)
	got, err := tree.Describe(p.to.Path)
	must(t, err)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("the copy differs (-source +target):\n%s", diff)
	}
}

func TestTwoPassesKeepEverything(t *testing.T) {
	p := newPair(t)
	at := func(name string) string { return filepath.Join(p.from.Path, name) }
	must(t, tree.Plant(p.from.Path))
	must(t, os.WriteFile(at("punched"), bytes.Repeat([]byte("x"), 8<<20), 0o600))
	if progress := p.copy(t, false); progress.Bytes < 72<<20 || progress.Total != progress.Bytes {
		t.Errorf("the last progress is %+v", progress)
	}
	p.wantSameTrees(t)

	// A file changes under its old size and time, a link parts from its twin, a hole is punched and a file goes.
	info, err := os.Stat(at("plain"))
	must(t, err)
	must(t, errors.Join(
		os.WriteFile(at("plain"), bytes.Repeat([]byte("y"), int(info.Size())), 0), os.Chtimes(at("plain"), time.Time{}, info.ModTime()),
		os.Remove(at("deep/twin")), os.WriteFile(at("deep/twin"), []byte("on its own"), 0o600),
		os.Truncate(at("punched"), 0), os.Truncate(at("punched"), 8<<20),
		os.Remove(at("pipe")), unix.Removexattr(at("plain"), "user.origin"),
	))
	p.copy(t, true)
	p.wantSameTrees(t)
}

func TestBlockPassOverwritesWhatTheTargetHeld(t *testing.T) {
	p := newPair(t)
	p.from.Block, p.to.Block = true, true
	p.from.Path, p.to.Path = filepath.Join(p.from.Path, "device"), filepath.Join(p.to.Path, "device")
	want := slices.Concat([]byte("boot"), make([]byte, 1<<20), []byte("end"))
	must(t, errors.Join(os.WriteFile(p.from.Path, want, 0o600), os.WriteFile(p.to.Path, bytes.Repeat([]byte("z"), len(want)), 0o600)))
	p.copy(t, true)
	if got, _ := os.ReadFile(p.to.Path); !bytes.Equal(got, want) {
		t.Error("the target differs from the source")
	}
}

// onWrite is a log that does something when the pass first reports.
type onWrite func()

func (do onWrite) Write(p []byte) (int, error) { do(); return len(p), nil }

func TestLastPassFailsIfTheSourceChanges(t *testing.T) {
	p := newPair(t)
	must(t, tree.Plant(p.from.Path))
	p.from.Final, p.to.Final = true, true
	p.receive(t)
	err := p.send(t, onWrite(func() { must(t, os.WriteFile(filepath.Join(p.from.Path, "late"), nil, 0o600)) }))
	if err == nil || !strings.Contains(err.Error(), "wrote to the source") {
		t.Errorf("the pass ended with %v", err)
	}
}

func TestReceiverWaitsForItsOwnSender(t *testing.T) {
	p := newPair(t)
	must(t, tree.Plant(p.from.Path))
	received := p.receive(t)
	otherMove, otherVolume := *p, *p
	otherMove.from.KeyDir, otherVolume.from.Name = newKey(t), "another"
	for name, wrong := range map[string]pair{"move": otherMove, "volume": otherVolume} {
		if wrong.send(t, io.Discard) == nil {
			t.Fatalf("the sender of another %s got through", name)
		}
	}
	must(t, p.send(t, io.Discard))
	must(t, <-received)
	p.wantSameTrees(t)
}

func TestMissingSourceIsNoEmptyCopy(t *testing.T) {
	p := newPair(t)
	p.from.Path += "/absent"
	if err := p.send(t, io.Discard); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the pass ended with %v", err)
	}
}

func TestHalfOfTheKeyOpensNothing(t *testing.T) {
	p := newPair(t)
	received := p.receive(t)
	for _, half := range []string{mover.SecretHalf, mover.RecordHalf} {
		known, err := os.ReadFile(filepath.Join(p.to.KeyDir, half))
		must(t, err)
		stranger := *p
		stranger.from.KeyDir = newKey(t)
		must(t, os.WriteFile(filepath.Join(stranger.from.KeyDir, half), known, 0o600))
		if stranger.send(t, io.Discard) == nil {
			t.Fatalf("a sender got through with only %s", half)
		}
	}
	must(t, p.send(t, io.Discard))
	must(t, <-received)
}

// rsync runs a plain rsync against the receiver, with the move's key.
func (p *pair) rsync(t *testing.T, args ...string) error {
	shell := strings.Join(append([]string{os.Args[0], "connect"}, p.from.Args()...), " ")
	return exec.CommandContext(t.Context(), "rsync", append([]string{"--rsh=" + shell}, args...)...).Run()
}

func TestReceiverNeverSends(t *testing.T) {
	p := newPair(t)
	must(t, os.WriteFile(filepath.Join(p.to.Path, "private"), []byte("the tenant's"), 0o600))
	p.receive(t)
	err := p.rsync(t, "--archive", "receiver:target/", p.from.Path)
	if got, _ := os.ReadDir(p.from.Path); err == nil || len(got) > 0 {
		t.Errorf("a pull ended with %v, and got %v", err, got)
	}
}

func TestReceiverRunsNoFlagThatItIsSent(t *testing.T) {
	p := newPair(t)
	outside := filepath.Join(t.TempDir(), "log")
	received := p.receive(t)
	_ = p.rsync(t, "--archive", "--delete-before", "--remote-option=--log-file="+outside, p.from.Path+"/", "receiver:target") // It may well fail.
	<-received
	if _, err := os.Stat(outside); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the receiver wrote where it was told to: %v", err)
	}
}
