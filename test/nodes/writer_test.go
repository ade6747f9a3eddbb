//go:build nodes

package nodes

import (
	"bufio"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const writerClaim = "data-writer-0"

// A ledger holds the writes that the writer's pods have acknowledged.
type ledger struct {
	mu    sync.Mutex
	lines []string
	// last is when the latest came, and longestGap the longest time without one.
	last       time.Time
	longestGap time.Duration
}

// startWriter returns the writer's ledger and its node, once it writes.
func (l *lab) startWriter(t testing.TB) (*ledger, string) {
	t.Helper()
	acked := l.applyWriter(t, "testdata/writer.yaml")
	acked.awaitWrite(t)
	return acked, l.awaitRunning(t, "writer-0").Spec.NodeName
}

// applyWriter takes a manifest, and pairs of texts to replace in it.
func (l *lab) applyWriter(t testing.TB, path string, replacements ...string) *ledger {
	t.Helper()
	listener, err := net.Listen("tcp", "10.200.0.1:0")
	check(t, err)
	t.Cleanup(func() { check(t, listener.Close()) })
	acked := &ledger{}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			if line, err := bufio.NewReader(conn).ReadString('\n'); err == nil {
				acked.add(line)
			}
			_ = conn.Close()
		}
	}()

	manifest, err := os.ReadFile(path)
	check(t, err)
	replacements = append(replacements, "LEDGER", strings.Replace(listener.Addr().String(), ":", " ", 1))
	check(t, l.Apply(t.Context(), strings.NewReplacer(replacements...).Replace(string(manifest))))
	return acked
}

// wantAllWrites waits for the writer to write on a node, and checks that it has lost nothing. read is the command that prints its lines.
func (l *lab) wantAllWrites(t testing.TB, acked *ledger, node string, read ...string) {
	t.Helper()
	l.awaitRunningOn(t, "writer-0", node)
	lines := acked.awaitWrite(t)
	log := l.exec(t, metav1.NamespaceDefault, "writer-0", "main", read...) + "\n"
	if lost := slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(log, line) }); len(lost) > 0 {
		t.Errorf("On %s, %d acknowledged writes are missing", node, len(lost))
	}
}

// startTiming forgets the gaps so far.
func (a *ledger) startTiming() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.longestGap = 0
}

func (a *ledger) add(line string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.last.IsZero() {
		a.longestGap = max(a.longestGap, time.Since(a.last))
	}
	a.lines, a.last = append(a.lines, line), time.Now()
}

func (a *ledger) read() (lines []string, longestGap time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.lines), a.longestGap
}

// awaitWrite returns all acknowledged writes, once there is a new one.
func (a *ledger) awaitWrite(t testing.TB) (lines []string) {
	t.Helper()
	before, _ := a.read()
	eventually(t, "the writer writes", func() error {
		if lines, _ = a.read(); len(lines) == len(before) {
			return errors.New("it is silent")
		}
		return nil
	})
	return lines
}
