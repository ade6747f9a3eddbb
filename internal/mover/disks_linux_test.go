//go:build disks

package mover

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/tree"
)

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", program, err, out)
	}
	return strings.TrimSpace(string(out))
}

func image(t *testing.T, size int64) string {
	path := filepath.Join(t.TempDir(), "image")
	must(t, os.WriteFile(path, nil, 0o600), os.Truncate(path, size))
	return path
}

func loopDevice(t *testing.T, file string) string {
	device := run(t, "losetup", "--find", "--show", file)
	t.Cleanup(func() { run(t, "losetup", "--detach", device) })
	return device
}

func mounted(t *testing.T, args ...string) string {
	dir := t.TempDir()
	run(t, "mount", append(args, dir)...)
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func fileSystem(t *testing.T, kind string, size int64, options ...string) string {
	file := image(t, size)
	run(t, "mkfs."+kind, append(options, "-q", file)...)
	return mounted(t, "-o", "loop", file)
}

func TestEveryOtherTestOnEachFileSystem(t *testing.T) {
	for kind, dir := range map[string]func(*testing.T) string{
		"ext4":  func(t *testing.T) string { return fileSystem(t, "ext4", 2<<30) },
		"xfs":   func(t *testing.T) string { return fileSystem(t, "xfs", 2<<30) },
		"tmpfs": func(t *testing.T) string { return mounted(t, "-t", "tmpfs", "-o", "size=1g", "tmpfs") },
	} {
		t.Run(kind, func(t *testing.T) {
			t.Setenv("TMPDIR", dir(t))
			run(t, os.Args[0], "-test.skip=OnEachFileSystem|OnDisk", "-seed="+strconv.FormatUint(*firstSeed, 10), "-seeds="+strconv.FormatUint(*seeds, 10))
		})
	}
}

func TestOnDiskTreeGoesFromExt4ToXFSAndBack(t *testing.T) {
	ext4, xfs := fileSystem(t, "ext4", 1<<30), fileSystem(t, "xfs", 1<<30)
	must(t, tree.Plant(ext4))
	(&rig{t: t, from: ext4, to: xfs}).finish()
	(&rig{t: t, from: xfs, to: fileSystem(t, "ext4", 1<<30)}).finish()
}

func TestOnDiskNearlyFullVolumeChangesAndStillFits(t *testing.T) {
	r := &rig{t: t, from: fileSystem(t, "ext4", 64<<20), to: fileSystem(t, "ext4", 64<<20)}
	var space unix.Statfs_t
	must(t, unix.Statfs(r.from, &space))
	third := int(space.Bavail) * int(space.Bsize) * 85 / 300
	for _, name := range []string{"x", "y", "z"} {
		must(t, os.WriteFile(r.at(name), filled(third), 0o600))
	}
	r.live()
	// The new file comes first in a walk, and takes the room that each of the others gives up in its own way.
	must(t, os.Remove(r.at("x")), os.Truncate(r.at("y"), 1), os.Truncate(r.at("z"), 0), os.Truncate(r.at("z"), int64(third)))
	must(t, os.WriteFile(r.at("a"), filled(3*third), 0o600))
	r.finish()
}

func TestOnDiskTargetThatCannotHoldTheTreeFailsTheFirstPass(t *testing.T) {
	for want, prepare := range map[string]func(*rig){
		"no space left": func(r *rig) {
			r.to = fileSystem(t, "ext4", 64<<20, "-N", "16")
			for n := range 200 {
				must(t, os.WriteFile(r.at(strconv.Itoa(n)), nil, 0o600))
			}
		},
		`set attribute "user.large"`: func(r *rig) {
			r.from, r.to = fileSystem(t, "xfs", 1<<30), fileSystem(t, "ext4", 64<<20)
			must(t, unix.Setxattr(r.from, "user.large", filled(30000), 0))
		},
		"does not keep its owner, mode or time": func(r *rig) {
			r.to = fileSystem(t, "ext4", 64<<20, "-I", "128")
			must(t, tree.Plant(r.from))
		},
	} {
		r := newRig(t)
		prepare(r)
		must(t, r.start())
		if _, err := r.livePass(t.Context()); err == nil {
			t.Error("the pass succeeded")
		}
		wantFailure(t, r.stop(), want)
	}
}

func TestOnDiskLoopDeviceArrivesAtTheCostOfItsData(t *testing.T) {
	const size = 256 << 20
	backing := image(t, size)
	r := &rig{t: t, block: true, from: loopDevice(t, image(t, size)), to: loopDevice(t, backing)}
	scribble := func(device string, data []byte, offset int64) {
		file, err := os.OpenFile(device, os.O_WRONLY, 0)
		must(t, err)
		_, err = file.WriteAt(data, offset)
		must(t, err, file.Close())
	}
	scribble(r.to, filled(32<<20), 7)
	scribble(r.from, filled(4<<20), 100<<20)
	r.live()
	r.wantCost(size, 4<<20)
	scribble(r.from, []byte("changed"), 101<<20)
	r.finish()
	r.wantCost(size, testChunk)
	if allocated, _ := tree.Allocated(filepath.Dir(backing)); allocated > 5<<20 {
		t.Errorf("the target takes %d bytes", allocated)
	}

	must(t, r.start())
	r.wantWriterNoticed()
}
