package mover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/tree"
)

func filled(size int) []byte { return bytes.Repeat([]byte("x"), size) }

func (r *rig) wantCost(read, sent int64) {
	r.t.Helper()
	if r.meter.read.Load() != read || r.meter.sent.Load() != sent {
		r.t.Errorf("the pass read %d bytes and sent %d, want %d and %d", r.meter.read.Load(), r.meter.sent.Load(), read, sent)
	}
}

func wantFailure(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("it ended with %v, want %q", err, text)
	}
}

func TestLastPassOfAnUnchangedTreeReadsAndWritesNothing(t *testing.T) {
	r := newRig(t)
	r.needStamps()
	must(t, tree.Plant(r.from))
	age()
	r.live()
	sent := r.stream.sent
	r.finish()
	r.wantCost(0, 0)
	if r.stream.sent != sent+2 {
		t.Errorf("the last pass took %d messages", r.stream.sent-sent)
	}
}

func TestLastPassReadsWhatChangedAndSendsWhatDiffers(t *testing.T) {
	r := newRig(t)
	r.needStamps()
	table := filled(10 * testChunk)
	must(t, os.WriteFile(r.at("hot"), table, 0o600), os.WriteFile(r.at("cold"), table, 0o600))
	age()
	r.live()
	table[3*testChunk] = 'y'
	must(t, os.WriteFile(r.at("hot"), table, 0o600))
	r.finish()
	r.wantCost(10*testChunk, testChunk)
}

func TestStampsProveNothingInDoubt(t *testing.T) {
	for name, doubt := range map[string]struct {
		before, after func(*rig)
		reads         int64
	}{
		"a young file":           {before: func(r *rig) { r.proof.margin *= 1e4 }, reads: 1},
		"a class that reads all": {before: func(r *rig) { r.readAll = true }, reads: 1},
		"another file system":    {before: func(r *rig) { r.proof.stamping = false }, reads: 2},
		"a clock that was set":   {after: func(r *rig) { r.proof.clockWasSet = once() }, reads: 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.needStamps()
			must(t, os.WriteFile(r.at("file"), filled(100), 0o600), r.start())
			age()
			if doubt.before != nil {
				doubt.before(r)
			}
			r.live()
			if doubt.after != nil {
				doubt.after(r)
			}
			r.finish()
			r.wantCost(doubt.reads*100, 0)
		})
	}
}

func once() func() bool {
	asked := 0
	return func() bool { asked++; return asked == 1 }
}

func mapped(t *testing.T, path string) []byte {
	must(t, os.WriteFile(path, filled(blockSize), 0o600))
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	memory, err := unix.Mmap(int(file.Fd()), 0, blockSize, unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err, file.Close())
	t.Cleanup(func() { must(t, unix.Munmap(memory)) })
	return memory
}

func TestStoreToAPageThatWasDirtyAlreadyArrives(t *testing.T) {
	r := newRig(t)
	memory := mapped(t, r.at("mapped"))
	memory[0]++
	age()
	r.live()
	memory[0]++
	r.finish()
}

func TestStoreToAMappedPageFailsTheLastPass(t *testing.T) {
	r := newRig(t)
	memory := mapped(t, r.at("mapped"))
	memory[0]++
	age()
	must(t, r.start())
	err := r.lastPass(atEachStep(func() error { memory[0]++; return nil }))
	wantFailure(t, err, "wrote to the source")
}

func TestDirectoryThatIsSwappedAndSwappedBackLendsNoContents(t *testing.T) {
	r := newRig(t)
	for _, name := range []string{"a", "b"} {
		must(t, os.Mkdir(r.at(name), 0o700), os.WriteFile(r.at(name+"/file"), []byte(name), 0o600))
	}
	swap := func() {
		must(t, unix.Renameat2(unix.AT_FDCWD, r.at("a"), unix.AT_FDCWD, r.at("b"), unix.RENAME_EXCHANGE))
	}
	age()
	must(t, r.start())
	const lastOfTheScan = 4
	step := 0
	_, err := r.livePass(atEachStep(func() error {
		if step++; step == lastOfTheScan {
			swap()
		}
		return nil
	}))
	must(t, err)
	swap()
	r.finish()
}

func TestFileThatIsCutAndWrittenAgainArrives(t *testing.T) {
	r := newRig(t)
	must(t, os.WriteFile(r.at("file"), filled(100), 0o600), os.WriteFile(r.at("later"), nil, 0o600))
	r.live()
	must(t, os.Truncate(r.at("file"), 50))
	step := 0
	_, err := r.livePass(atEachStep(func() error {
		if step++; step == 2 {
			return context.Canceled
		}
		return nil
	}))
	wantFailure(t, err, "canceled")
	must(t, os.WriteFile(r.at("file"), filled(100), 0o600))
	r.finish()
}

func TestHolesCostNothing(t *testing.T) {
	r := newRig(t)
	image, err := os.Create(r.at("image"))
	must(t, err)
	_, err = image.WriteAt(filled(4*testChunk), 1<<29)
	must(t, err, image.Truncate(1<<40), image.Close())
	r.live()
	r.wantCost(4*testChunk, 4*testChunk)
	if allocated, _ := tree.Allocated(r.to); allocated > 5*testChunk {
		t.Errorf("the copy takes %d bytes", allocated)
	}
}

func TestNextAttemptSendsOnlyWhatTheTargetLacks(t *testing.T) {
	r := newRig(t)
	must(t, os.WriteFile(r.at("first"), filled(4*testChunk), 0o600))
	r.live()
	must(t, os.WriteFile(r.at("second"), filled(testChunk), 0o600), r.start())
	r.live()
	r.wantCost(5*testChunk, testChunk)
	r.finish()
}

func TestLastPassIsNotThrottled(t *testing.T) {
	r := newRig(t)
	must(t, os.WriteFile(r.at("file"), filled(4*testChunk), 0o600), r.start())
	r.limiter = rate.NewLimiter(0, 0)
	r.finish()
}

func TestTreeBeyondALimitFailsTheFirstPass(t *testing.T) {
	for want, exceed := range map[string]func(*rig){
		"more than 5 files":   func(r *rig) { r.maxEntries = 5 },
		"has room for 100000": func(r *rig) { r.room = 100000; must(t, os.WriteFile(r.at("large"), filled(100001), 0o600)) },
		"longer than 8192 bytes": func(r *rig) {
			root, err := os.OpenRoot(r.from)
			must(t, err, root.MkdirAll(strings.Repeat(strings.Repeat("d", 200)+"/", 41), 0o700), root.Close())
		},
	} {
		r := newRig(t)
		must(t, tree.Plant(r.from), r.start())
		exceed(r)
		_, err := r.livePass(t.Context())
		wantFailure(t, err, want)
	}
}

func TestSourceThatIsGoneDoesNotEmptyTheTarget(t *testing.T) {
	r := newRig(t)
	must(t, os.WriteFile(r.at("file"), filled(1), 0o600))
	r.live()
	must(t, os.RemoveAll(r.from))
	if _, err := r.livePass(t.Context()); err == nil {
		t.Error("the pass succeeded")
	}
	_ = r.stop()
	_, err := os.Stat(filepath.Join(r.to, "file"))
	must(t, err)
}

func TestTargetThatSomeoneElseWritesToFailsThePass(t *testing.T) {
	for _, name := range []string{"file", "stranger"} {
		r := newRig(t)
		r.needStamps()
		must(t, os.WriteFile(r.at("file"), filled(1), 0o600))
		age()
		r.live()
		must(t, os.WriteFile(filepath.Join(r.to, name), []byte("y"), 0o600))
		if err, received := r.lastPass(t.Context()), r.stop(); err == nil || received == nil {
			t.Errorf("with %s written, the sender ended with %v and the receiver with %v", name, err, received)
		}
	}
}

func TestDeviceThatIsWrittenToFailsTheLastPass(t *testing.T) {
	r := newRig(t)
	r.block, r.from, r.to = true, r.at("device"), filepath.Join(r.to, "device")
	must(t, os.WriteFile(r.from, filled(testChunk), 0o600), os.WriteFile(r.to, make([]byte, testChunk), 0o600), r.start())
	r.wantWriterNoticed()
}

// wantWriterNoticed changes a part of the device that the last pass has read.
func (r *rig) wantWriterNoticed() {
	device, err := os.OpenFile(r.from, os.O_WRONLY, 0)
	must(r.t, err)
	defer device.Close() //nolint:errcheck // It is a test's.
	step := 0
	err = r.lastPass(atEachStep(func() error {
		step++
		_, err := device.WriteAt(fmt.Append(nil, step), 0)
		return err
	}))
	if !errors.Is(err, errWritten) {
		r.t.Errorf("the pass ended with %v", err)
	}
}

func TestDeviceThatIsTooSmallIsNamed(t *testing.T) {
	r := newRig(t)
	r.block, r.from, r.to = true, r.at("device"), filepath.Join(r.to, "device")
	must(t, os.WriteFile(r.from, filled(1024), 0o600), os.WriteFile(r.to, filled(512), 0o600), r.start())
	_, _ = r.livePass(t.Context())
	wantFailure(t, r.stop(), "the target only 512")
}

func TestSumsOfAnyVolumeFitInMemory(t *testing.T) {
	for volume, want := range map[int64]int64{0: 64 << 10, 512 << 30: 64 << 10, 1 << 40: 128 << 10, 128 << 40: 16 << 20, 1 << 62: 16 << 20} {
		if got := chunkSizeFor(volume); got != want {
			t.Errorf("a volume of %d bytes has chunks of %d, want %d", volume, got, want)
		}
	}
}
