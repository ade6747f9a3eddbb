package mover

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/tree"
)

func newKey(t *testing.T) string {
	dir := t.TempDir()
	for _, half := range []string{SecretHalf, RecordHalf} {
		must(t, os.WriteFile(filepath.Join(dir, half), NewHalf(), 0o600))
	}
	return dir
}

// A pair is two whole movers, on a loopback address of their own.
type pair struct{ from, to Config }

func newPair(t *testing.T) *pair {
	t.Parallel()
	address := fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(250), rand.IntN(250), 1+rand.IntN(250))
	p := &pair{from: Config{Name: "copy", Address: address, ControlDir: newKey(t), Path: t.TempDir()}}
	p.to = p.from
	p.to.Path = t.TempDir()
	must(t, tree.Plant(p.from.Path))
	return p
}

func (p *pair) receive(t *testing.T, log io.Writer) <-chan error {
	received, config := make(chan error, 1), p.to
	go func() { received <- config.Receive(t.Context(), log) }()
	return received
}

func (p *pair) order() error {
	return os.WriteFile(filepath.Join(p.from.ControlDir, OrderFile), []byte(LastPass), 0o600)
}

// onStatus is a log that calls a function with each status.
type onStatus func(Status)

func (do onStatus) Write(line []byte) (int, error) { do(LastStatus(line)); return len(line), nil }

func TestOnePairMakesLivePassesAndThenTheLast(t *testing.T) {
	p := newPair(t)
	var senderSaid Status
	var receiverSaid bytes.Buffer
	received := p.receive(t, &receiverSaid)
	must(t, p.from.Send(t.Context(), onStatus(func(s Status) {
		if s.State == Ready && senderSaid.State != Ready {
			if s.Pass < 2 || s.Estimate == 0 {
				t.Errorf("the sender is ready with %+v", s)
			}
			if err := errors.Join(os.WriteFile(filepath.Join(p.from.Path, "late"), nil, 0o600), p.order()); err != nil {
				t.Error(err)
			}
		}
		senderSaid = s
	})), <-received)
	wantSame(t, p.from.Path, p.to.Path, false)
	if senderSaid.State != Done || LastStatus(receiverSaid.Bytes()).State != Done {
		t.Errorf("the sender said %+v, and the receiver %s", senderSaid, &receiverSaid)
	}
}

func TestOrderCutsAThrottledPassShort(t *testing.T) {
	p := newPair(t)
	p.from.Bandwidth = 1
	must(t, os.WriteFile(filepath.Join(p.from.Path, "table"), filled(1<<20), 0o600))
	received := p.receive(t, io.Discard)
	must(t, p.from.Send(t.Context(), onStatus(func(s Status) {
		if s.Sent > 0 && s.Pass == 1 {
			_ = p.order() // Without it, the test times out.
		}
	})), <-received)
	wantSame(t, p.from.Path, p.to.Path, false)
}

func TestEachEndSaysWhetherItKnowsTheCause(t *testing.T) {
	p := newPair(t)
	p.from.Room = 1
	var sender, receiver bytes.Buffer
	received := p.receive(t, &receiver)
	_ = p.from.Send(t.Context(), &sender)
	<-received
	if s := LastStatus(sender.Bytes()); s.State != Failed || s.Cut || s.Excess == 0 {
		t.Errorf("the sender said %+v", s)
	}
	if s := LastStatus(receiver.Bytes()); s.State != Failed || !s.Cut {
		t.Errorf("the receiver said %+v", s)
	}
}

func TestReceiverWaitsForItsOwnSender(t *testing.T) {
	p := newPair(t)
	must(t, p.order())
	received := p.receive(t, io.Discard)
	strangers := map[string]Config{}
	for _, half := range []string{SecretHalf, RecordHalf} {
		known, err := os.ReadFile(filepath.Join(p.to.ControlDir, half))
		stranger := p.from
		stranger.ControlDir = newKey(t)
		must(t, err, os.WriteFile(filepath.Join(stranger.ControlDir, half), known, 0o600))
		strangers["only "+half] = stranger
	}
	otherVolume := p.from
	otherVolume.Name = "another"
	strangers["another name"] = otherVolume
	for name, stranger := range strangers {
		ctx, stop := context.WithCancel(t.Context())
		err := stranger.Send(ctx, onStatus(func(s Status) {
			if s.Pass > 0 {
				stop()
			}
		}))
		stop()
		if !errors.Is(err, errCut) {
			t.Fatalf("a sender with %s ended with %v", name, err)
		}
	}
	must(t, p.from.Send(t.Context(), io.Discard), <-received)
	wantSame(t, p.from.Path, p.to.Path, false)
}

func TestMissingSourceIsNoEmptyCopy(t *testing.T) {
	p := newPair(t)
	p.from.Path += "/absent"
	if err := p.from.Send(t.Context(), io.Discard); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("it ended with %v", err)
	}
}

func TestArgsGiveTheConfigBack(t *testing.T) {
	want := Config{Name: "a", Address: "b", Path: "c", ControlDir: "d", Block: true, Size: 1, Room: 2, Bandwidth: 3, ReadAll: true}
	var got Config
	flags := flag.NewFlagSet("mover", flag.ContinueOnError)
	got.AddFlags(flags)
	must(t, flags.Parse(want.Args()))
	if got != want {
		t.Errorf("got %+v", got)
	}
}
