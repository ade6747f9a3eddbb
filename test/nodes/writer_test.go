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

	manifest, err := os.ReadFile("testdata/writer.yaml")
	check(t, err)
	check(t, l.Apply(t.Context(), strings.Replace(string(manifest), "LEDGER", strings.Replace(listener.Addr().String(), ":", " ", 1), 1)))
	acked.awaitWrite(t)
	return acked, l.awaitRunning(t, "writer-0").Spec.NodeName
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
