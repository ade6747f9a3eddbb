//go:build nodes

package nodes

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	tableSize = 16 << 20
	// slowPatience is for copying gigabytes.
	slowPatience = 10 * time.Minute
)

var dice = rand.NewChaCha8([32]byte{})

// BenchmarkDowntime gives the longest gap between a pod's acknowledged writes, if one file of 16 MiB changes after the live passes.
func BenchmarkDowntime(b *testing.B) {
	l := startLab(b)
	acked, node := l.startWriter(b)
	volume := func() string { return l.machines[node].path(l.dataDir(b, writerClaim)) }
	for _, c := range []struct {
		name          string
		tables, small int
	}{{"64 MiB", 4, 0}, {"4 GiB", 256, 0}, {"64 MiB and 100000 files", 4, 100_000}} {
		b.Run(c.name, func(b *testing.B) {
			check(b, os.RemoveAll(filepath.Join(volume(), "tables")))
			fill(b, filepath.Join(volume(), "tables"), c.tables, tableSize)
			fill(b, filepath.Join(volume(), "small"), c.small, 100)
			var downtimes []float64
			for b.Loop() {
				downtimes = append(downtimes, l.timeMove(b, acked, node, func() { fill(b, filepath.Join(volume(), "tables"), 1, tableSize) }))
				node = otherThan(node)
				l.wantAllWrites(b, acked, node, "cat", "/data/log")
			}
			reportDowntimes(b, downtimes)
		})
	}
}

// BenchmarkDowntimeOfPostgreSQL needs POSTGRES to name the directory of its programs, beneath /usr.
func BenchmarkDowntimeOfPostgreSQL(b *testing.B) {
	if os.Getenv("POSTGRES") == "" {
		b.Skip("POSTGRES is not set")
	}
	l := startLab(b)
	acked := l.applyWriter(b, "testdata/postgres.yaml", "POSTGRES", os.Getenv("POSTGRES"))
	node := l.awaitRunning(b, "writer-0").Spec.NodeName
	eventuallyWithin(b, slowPatience, "the database is filled", func() error {
		pod, err := l.pods().Get(b.Context(), "writer-0", metav1.GetOptions{})
		if err == nil && pod.Status.ContainerStatuses[0].RestartCount > 0 {
			log, _ := l.kubectl("logs", "writer-0", "--previous")
			b.Fatal(log)
		}
		_, err = os.Stat(filepath.Join(l.machines[node].path(l.dataDir(b, writerClaim)), "ready"))
		return err
	})
	acked.awaitWrite(b)
	b.Log("size:", l.exec(b, metav1.NamespaceDefault, "writer-0", "main", "du", "-sh", "/data/pg/base", "/data/pg/pg_wal"))
	var downtimes []float64
	for b.Loop() {
		downtimes = append(downtimes, l.timeMove(b, acked, node, func() {}))
		node = otherThan(node)
		l.wantAllWrites(b, acked, node, "psql", "-Atc", "select line from acked")
	}
	reportDowntimes(b, downtimes)
}

func reportDowntimes(b *testing.B, seconds []float64) {
	b.Logf("seconds down: %.1f", seconds)
	b.ReportMetric(slices.Sorted(slices.Values(seconds))[len(seconds)/2], "s-down")
	b.ReportMetric(0, "ns/op")
}

// fill writes files of random data, a thousand to a folder.
func fill(t testing.TB, dir string, count, size int) {
	data := make([]byte, size)
	for n := range count {
		folder := filepath.Join(dir, fmt.Sprint(n/1000))
		_, _ = dice.Read(data) // It never fails.
		check(t, errors.Join(os.MkdirAll(folder, 0o700), os.WriteFile(filepath.Join(folder, fmt.Sprint(n)), data, 0o600)))
	}
}

// timeMove moves the writer away from a node, calls change after the live passes, and returns the seconds down.
func (l *lab) timeMove(t testing.TB, acked *ledger, node string, change func()) float64 {
	const budget = "---\n{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: hold}, spec: {maxUnavailable: 0, selector: {matchLabels: {app: writer}}}}"
	check(t, l.Apply(t.Context(), budget))
	left := l.dataDir(t, writerClaim)
	move := l.moveCommand(t.Context(), writerClaim, otherThan(node))
	check(t, move.Start())
	eventuallyWithin(t, slowPatience, "the live passes have caught up", func() error {
		claim, err := l.claims().Get(t.Context(), writerClaim, metav1.GetOptions{})
		if status := claim.Annotations["status.csi-node-provisioner.io/move"]; err == nil && !strings.Contains(status, "eviction") {
			return errors.New(status)
		}
		return err
	})
	change()
	acked.awaitWrite(t)
	acked.startTiming()
	check(t, l.Client.PolicyV1().PodDisruptionBudgets(metav1.NamespaceDefault).Delete(t.Context(), "hold", metav1.DeleteOptions{}))
	check(t, move.Wait())
	acked.awaitWrite(t)
	_, gap := acked.read()
	times, err := l.kubectl("--namespace", releaseNamespace, "get", "volumemoves", "--sort-by=.metadata.creationTimestamp",
		"--output=jsonpath=last pass expected {.items[-1].status.expectedDowntime}, took {.items[-1].status.lastPass}")
	check(t, err)
	t.Log(times)
	l.awaitGone(t, node, left)
	return gap.Seconds()
}
