package copybench

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
)

const (
	tables    = 256
	tableSize = 16 * mib
	// A page is a database's.
	pageSize = 8 << 10
)

var dice = rand.NewChaCha8([32]byte{})

func scribble(b *testing.B, path string, offset int64, size int) {
	data := make([]byte, size)
	_, _ = dice.Read(data) // It never fails.
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	check(b, err)
	_, err = file.WriteAt(data, offset)
	check(b, err, file.Close())
}

// plant fills a new directory with files, a thousand to a folder.
func plant(b *testing.B, count, size int) (dir string, files []string) {
	dir = b.TempDir()
	for n := range count {
		files = append(files, filepath.Join(dir, fmt.Sprint("folder-", n/1000), fmt.Sprint("file-", n)))
		if n%1000 == 0 {
			check(b, os.Mkdir(filepath.Dir(files[n]), 0o700))
		}
		scribble(b, files[n], 0, size)
	}
	flush(b, dir)
	return dir, files
}

func compare(b *testing.B, ours, theirs []float64, peer string) {
	b.Logf("seconds: ours %.2f, %s %.2f", ours, peer, theirs)
	b.ReportMetric(median(ours), "s")
	b.ReportMetric(median(theirs), peer+"-s")
	b.ReportMetric(0, "ns/op")
}

func BenchmarkFirstPass(b *testing.B) {
	for _, c := range []struct{ files, size int }{{tables, tableSize}, {100_000, 4 << 10}} {
		b.Run(fmt.Sprint(c.files, " files"), func(b *testing.B) {
			from, _ := plant(b, c.files, c.size)
			// ext4 is slow to reuse the inodes that it has just freed, so small files stay until the end.
			discard := func(dir string) {
				if c.size == tableSize {
					check(b, os.RemoveAll(dir))
				}
				flush(b, from)
			}
			var ours, theirs []float64
			for b.Loop() {
				to := b.TempDir()
				theirs = append(theirs, plainRsync(b, from, to))
				discard(to)

				to = b.TempDir()
				p := startPair(b, mover.Config{Path: from}, to)
				began := time.Now()
				p.awaitSecondPass()
				ours = append(ours, time.Since(began).Seconds())
				p.finish()
				discard(to)
			}
			compare(b, ours, theirs, "rsync")
		})
	}
}

// uncache has the next read of some files go to the disk.
func uncache(b *testing.B, patterns ...string) {
	for _, pattern := range patterns {
		paths, err := filepath.Glob(pattern)
		check(b, err)
		for _, path := range paths {
			file, err := os.Open(path)
			check(b, err)
			check(b, file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close())
		}
	}
}

// BenchmarkLastPass changes one page in every 16 MiB of 4 GiB.
func BenchmarkLastPass(b *testing.B) {
	lastPass := func(b *testing.B, config mover.Config, to string, change func()) {
		var ours, theirs []float64
		for b.Loop() {
			p := startPair(b, config, to)
			p.awaitRest()
			change()
			ours = append(ours, p.finish())
			change()
			theirs = append(theirs, lastPassByRsync(b, config.Path, to, config.Block))
		}
		compare(b, ours, theirs, "before")
	}
	for _, cached := range []bool{true, false} {
		b.Run(fmt.Sprint("files, cached=", cached), func(b *testing.B) {
			from, files := plant(b, tables, tableSize)
			to := b.TempDir()
			lastPass(b, mover.Config{Path: from}, to, func() {
				for _, file := range files {
					scribble(b, file, rand.Int64N(tableSize/pageSize)*pageSize, pageSize)
				}
				if !cached {
					uncache(b, from+"/*/*", to+"/*/*")
				}
			})
		})
	}
	b.Run("device", func(b *testing.B) {
		from, to := loopDevice(b, tables*tableSize), loopDevice(b, tables*tableSize)
		for n := range int64(tables) {
			scribble(b, from, n*tableSize, tableSize)
		}
		lastPass(b, mover.Config{Path: from, Block: true}, to, func() {
			for n := range int64(tables) {
				scribble(b, from, n*tableSize+rand.Int64N(tableSize/pageSize)*pageSize, pageSize)
			}
		})
	})
}

func sparseFile(b *testing.B, size int64) string {
	path := filepath.Join(b.TempDir(), "image")
	check(b, os.WriteFile(path, nil, 0o600), os.Truncate(path, size))
	return path
}

func loopDevice(b *testing.B, size int64) string {
	device := run(b, "losetup", "--find", "--show", sparseFile(b, size))
	b.Cleanup(func() { run(b, "losetup", "--detach", device) })
	return device
}

// BenchmarkScale gives the time of the first pass and of a last with nothing to do, and the most memory that each end has had.
func BenchmarkScale(b *testing.B) {
	measure := func(b *testing.B, config mover.Config, to string) {
		p := startPair(b, config, to)
		began := time.Now()
		p.awaitSecondPass()
		b.ReportMetric(time.Since(began).Seconds(), "first-s")
		p.awaitRest()
		b.ReportMetric(peakMiB(b, p.sender), "sender-MiB")
		b.ReportMetric(peakMiB(b, p.receiver), "receiver-MiB")
		b.ReportMetric(p.finish(), "last-s")
		b.ReportMetric(0, "ns/op")
	}
	// A file stands in for the device, whose every byte would have to be read. The movers hold the same for both.
	b.Run("sparse 1 TiB", func(b *testing.B) {
		const size = 1 << 40
		from := sparseFile(b, size)
		for offset := int64(0); offset < size; offset += 64 * mib {
			scribble(b, from, offset+63*mib, pageSize)
		}
		measure(b, mover.Config{Path: from, Block: true, Size: size}, sparseFile(b, size))
	})
	for _, count := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint(count, " files"), func(b *testing.B) {
			from, _ := plant(b, count, 100)
			measure(b, mover.Config{Path: from}, b.TempDir())
		})
	}
}
