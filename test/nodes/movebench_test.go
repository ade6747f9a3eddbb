//go:build nodes

package nodes

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
)

const (
	benchFiles    = 64
	benchFileSize = 16 << 20
	// Each change is the size of a database's page.
	pageSize = 8 << 10
	mib      = 1 << 20
)

// BenchmarkMove moves 1 GiB, of which 1% changes between the passes, and copies the same with plain rsync.
func BenchmarkMove(b *testing.B) {
	l := startLab(b)
	acked, node := l.startWriter(b)
	dice := rand.NewChaCha8([32]byte{})
	l.scribble(b, node, dice, benchFileSize/pageSize)
	var rates, plainRates, downtimes []float64
	for b.Loop() {
		plainRates = append(plainRates, l.plainRsync(b, node))

		// The budget holds the move between its passes.
		check(b, l.Apply(b.Context(), "---\n{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: hold}, spec: {maxUnavailable: 0, selector: {matchLabels: {app: writer}}}}"))
		move := l.moveCommand(b.Context(), writerClaim, otherThan(node))
		check(b, move.Start())
		rates = append(rates, l.rateOfFirstPass(b, node))
		l.scribble(b, node, dice, benchFileSize/pageSize/100)

		acked.mu.Lock()
		acked.longestGap = 0
		acked.mu.Unlock()
		left := l.dataDir(b, writerClaim)
		check(b, l.Client.PolicyV1().PodDisruptionBudgets(metav1.NamespaceDefault).Delete(b.Context(), "hold", metav1.DeleteOptions{}))
		check(b, move.Wait())
		acked.awaitWrite(b)
		_, gap := acked.read()
		downtimes = append(downtimes, gap.Seconds())
		l.awaitGone(b, node, left)
		node = otherThan(node)
	}
	b.Logf("MiB/s of moves %.0f, and of plain rsync %.0f; seconds down %.1f", rates, plainRates, downtimes)
	b.ReportMetric(median(rates), "move-MiB/s")
	b.ReportMetric(median(plainRates), "rsync-MiB/s")
	b.ReportMetric(median(downtimes), "s-down")
	b.ReportMetric(0, "ns/op")
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// scribble writes so many random pages, evenly spread, into each file of the writer's volume.
func (l *lab) scribble(t testing.TB, node string, dice io.Reader, pages int) {
	dir, page := l.machines[node].path(l.dataDir(t, writerClaim)), make([]byte, pageSize)
	for n := range benchFiles {
		file, err := os.OpenFile(filepath.Join(dir, fmt.Sprint("table-", n)), os.O_WRONLY|os.O_CREATE, 0o600)
		check(t, err)
		for i := range pages {
			_, _ = dice.Read(page) // It never fails.
			_, err := file.WriteAt(page, int64(i*(benchFileSize/pageSize/pages)*pageSize))
			check(t, err)
		}
		check(t, file.Close())
	}
}

// rateOfFirstPass returns the MiB a second that the sender logs last.
func (l *lab) rateOfFirstPass(t testing.TB, node string) float64 {
	var log *os.File
	eventually(t, "the sender logs", func() (err error) {
		found, _ := filepath.Glob(filepath.Join(l.machines[node].logDir, "pods/*-pass0-send_*/mover/0.log"))
		log, err = os.Open(strings.Join(found, "")) // It stays readable once kubelet has removed it.
		return err
	})
	defer log.Close() //nolint:errcheck // It is only read.
	eventually(t, "the first pass is over", func() error {
		claim, err := l.claims().Get(t.Context(), writerClaim, metav1.GetOptions{})
		if status := claim.Annotations["status.csi-node-provisioner.io/move"]; err == nil && !strings.Contains(status, "eviction") {
			return errors.New(status)
		}
		return err
	})
	text, err := io.ReadAll(log)
	check(t, err)
	return float64(mover.LastProgress(text[bytes.LastIndexByte(text, '{'):]).Rate) / mib
}

// plainRsync returns the MiB a second of rsync to a daemon on the other node, with no encryption and the flags that keep as much.
func (l *lab) plainRsync(t testing.TB, node string) float64 {
	from, to := l.machines[node], l.machines[otherThan(node)]
	check(t, os.Mkdir(to.path("tmp/plain"), 0o700))
	defer func() { check(t, os.RemoveAll(to.path("tmp/plain"))) }()
	check(t, os.WriteFile(to.path("tmp/rsyncd.conf"), []byte("[plain]\npath = /tmp/plain\nread only = no\nuid = 0\ngid = 0\nuse chroot = no\n"), 0o600))
	ctx, stop := context.WithCancel(t.Context())
	daemon := to.command(ctx, "rsync", "--daemon", "--no-detach", "--config=/tmp/rsyncd.conf")
	check(t, daemon.Start())
	defer func() { stop(); _ = daemon.Wait() }()

	var took time.Duration
	source := l.dataDir(t, writerClaim) + "/"
	eventually(t, "plain rsync has copied the volume", func() error {
		start := time.Now()
		_, err := output(from.command(ctx, "rsync", "-aHAXS", "--numeric-ids", "--inplace", source, fmt.Sprintf("rsync://10.200.0.1%d/plain", slices.Index(nodeNames, to.name)+1)))
		took = time.Since(start)
		return err
	})
	return benchFiles * benchFileSize / mib / took.Seconds()
}
