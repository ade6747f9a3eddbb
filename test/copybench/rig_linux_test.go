package copybench

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	mib = 1 << 20
	// rsyncRelease is the last whose movers ran rsync.
	rsyncRelease = "bbf4b86"
)

func check(b *testing.B, errs ...error) {
	b.Helper()
	if err := errors.Join(errs...); err != nil {
		b.Fatal(err)
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func ownAddress() string { return fmt.Sprintf("127.%d.%d.1", 1+rand.IntN(250), rand.IntN(250)) }

func newKey(b *testing.B) string {
	dir := b.TempDir()
	for _, half := range []string{mover.SecretHalf, mover.RecordHalf} {
		check(b, os.WriteFile(filepath.Join(dir, half), mover.NewHalf(), 0o600))
	}
	return dir
}

// A pair is a running sender and its receiver.
type pair struct {
	b                *testing.B
	config           mover.Config
	sender, receiver *exec.Cmd
	log              *bufio.Scanner
}

func startPair(b *testing.B, config mover.Config, to string) *pair {
	program, err := cluster.Build(b.Context(), cluster.MoverPackage)
	check(b, err)
	config.Name, config.Address, config.ControlDir = "bench", ownAddress(), newKey(b)
	p := &pair{b: b, config: config}
	p.sender = exec.CommandContext(b.Context(), program, append([]string{"send"}, config.Args()...)...)
	config.Path = to
	p.receiver = exec.CommandContext(b.Context(), program, append([]string{"receive"}, config.Args()...)...)
	p.sender.Stderr, p.receiver.Stderr = os.Stderr, os.Stderr
	log, err := p.sender.StdoutPipe()
	check(b, err, p.receiver.Start(), p.sender.Start())
	p.log = bufio.NewScanner(log)
	return p
}

func (p *pair) await(reached func(mover.Status) bool) {
	for p.log.Scan() {
		if reached(mover.LastStatus(p.log.Bytes())) {
			return
		}
	}
	p.b.Fatal("the sender has ended")
}

func (p *pair) awaitSecondPass() { p.await(func(s mover.Status) bool { return s.Pass > 1 }) }

// awaitRest returns once a pass has found all files old enough to pass over.
func (p *pair) awaitRest() {
	p.await(func(s mover.Status) bool { return s.State == mover.Ready && (s.Read == 0 || p.config.Block) })
}

// finish returns the seconds of the last pass.
func (p *pair) finish() float64 {
	began := time.Now()
	check(p.b, os.WriteFile(filepath.Join(p.config.ControlDir, mover.OrderFile), []byte(mover.LastPass), 0o600))
	p.await(func(s mover.Status) bool { return s.State == mover.Done })
	took := time.Since(began)
	check(p.b, p.sender.Wait(), p.receiver.Wait())
	return took.Seconds()
}

// peakMiB returns the most memory that a running process has had. Its rusage would count ours too.
func peakMiB(b *testing.B, running *exec.Cmd) (peak float64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", running.Process.Pid))
	_, line, _ := strings.Cut(string(status), "VmHWM:")
	_, failed := fmt.Sscan(line, &peak)
	check(b, err, failed)
	return peak / 1024
}

// certified returns a key in the form that the older movers take.
func certified(b *testing.B) string {
	dir := b.TempDir()
	run(b, "openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=mover", "-addext", "subjectAltName=DNS:mover",
		"-keyout", filepath.Join(dir, "tls.key"), "-out", filepath.Join(dir, "tls.crt"))
	return dir
}

// lastPassByRsync returns the seconds that the older movers take.
func lastPassByRsync(b *testing.B, from, to string, block bool) float64 {
	program, err := cluster.BuildRelease(b.Context(), rsyncRelease, cluster.MoverPackage)
	check(b, err)
	args := []string{"--name=bench", "--address=" + ownAddress(), "--key-dir=" + certified(b), "--final", fmt.Sprint("--block=", block)}
	receiver := exec.CommandContext(b.Context(), program, append([]string{"receive", "--path=" + to}, args...)...)
	sender := exec.CommandContext(b.Context(), program, append([]string{"send", "--path=" + from}, args...)...)
	sender.Stderr, receiver.Stderr = os.Stderr, os.Stderr
	check(b, receiver.Start())
	began := time.Now()
	check(b, sender.Run(), receiver.Wait())
	return time.Since(began).Seconds()
}

// plainRsync returns the seconds that a copy to a daemon takes, with no encryption. Like a pass, it ends with a flush.
func plainRsync(b *testing.B, from, to string) float64 {
	address, config := ownAddress(), filepath.Join(b.TempDir(), "rsyncd.conf")
	module := fmt.Sprintf("[plain]\npath = %s\nread only = no\nuid = %d\ngid = %d\nuse chroot = no\n", to, os.Getuid(), os.Getgid())
	check(b, os.WriteFile(config, []byte(module), 0o600))
	daemon := exec.CommandContext(b.Context(), "rsync", "--daemon", "--no-detach", "--address="+address, "--port=8730", "--config="+config)
	check(b, daemon.Start())
	defer func() { _, _ = daemon.Process.Kill(), daemon.Wait() }()
	for tick := time.Tick(10 * time.Millisecond); ; <-tick {
		if conn, err := net.Dial("tcp", address+":8730"); err == nil {
			check(b, conn.Close())
			break
		}
	}
	began := time.Now()
	run(b, "rsync", "-aHAXS", "--numeric-ids", "--inplace", from+"/", "rsync://"+address+":8730/plain")
	flush(b, to)
	return time.Since(began).Seconds()
}

func run(b *testing.B, program string, args ...string) string {
	out, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		b.Fatalf("%s: %v: %s", program, err, out)
	}
	return strings.TrimSpace(string(out))
}

func flush(b *testing.B, dir string) {
	file, err := os.Open(dir)
	check(b, err)
	check(b, unix.Syncfs(int(file.Fd())), file.Close())
}
