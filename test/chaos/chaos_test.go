package chaos

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed; 0 draws one")
	seeds     = flag.Uint64("seeds", 1, "how many consecutive seeds to run")
	faults    = flag.Int("faults", 24, "faults per seed")
	noJournal = flag.Bool("no-journal", false, "make the sidecars run from memory, to see the test fail")
	patience  = flag.Duration("patience", 3*time.Minute, "how long a healed cluster may take to converge")
)

const (
	tick          = 250 * time.Millisecond
	ticksPerFault = 3
	// Storms are short because the next restart or deletion would hide a stuck claim.
	faultsPerStorm = 12
)

func TestChaos(t *testing.T) {
	if testing.Short() {
		t.Skip("it needs a control plane")
	}
	first := *firstSeed
	if first == 0 {
		first = 1 + rand.Uint64N(1e9)
	}
	plane, total := startPlane(t), &tally{}
	t.Cleanup(func() { t.Logf("%d seeds from %d: %s", *seeds, first, total) })

	for seed := first; seed < first+*seeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, plane, seed)
			defer w.summarize(total)

			for w.struck.sum() < *faults {
				w.storm(min(w.struck.sum()+faultsPerStorm, *faults))
				w.converge(fmt.Sprintf("after %d faults", w.struck.sum()))
			}
			w.awaitIdle()
			for len(w.workloads) > 0 {
				w.remove(0)
			}
			w.converge("after deleting every claim")
		})
	}
}

// storm runs workloads under faults until that many have struck in all, and heals them.
func (w *world) storm(until int) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for ; w.struck.sum() < until; w.now++ {
		<-ticker.C
		w.heal(func(d wound) bool { return d.until <= w.now })
		w.tend()
		w.work()
		if w.now%ticksPerFault == 0 {
			w.strike()
		}
	}
	w.heal(func(wound) bool { return true })
}

// A plane is the control plane that all seeds share.
type plane struct {
	*cluster.Cluster
	logs string

	mu        sync.Mutex
	restarted time.Time
}

func startPlane(t *testing.T) *plane {
	logs, err := os.MkdirTemp("", "chaos-logs-")
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("The logs are kept in %s", logs)
		} else {
			must(t, os.RemoveAll(logs))
		}
	})
	c, err := cluster.Start(t.Context(), cluster.Options{
		LogDir: logs,
		// The binder makes up for a lost race only at its next full pass.
		ControllerManagerArgs: []string{"--pvclaimbinder-sync-period=3s"},
	})
	must(t, err)
	t.Cleanup(func() { must(t, c.Stop()) })
	// Without the policy that keeps claims Bound, so that all that Lost does to them must be repaired.
	must(t, c.InstallMoveAPI(t.Context()))
	return &plane{Cluster: c, logs: logs}
}

// mayRestart rations API server restarts, which are slow and hit every seed.
func (p *plane) mayRestart() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.restarted) < 3*time.Minute {
		return false
	}
	p.restarted = time.Now()
	return true
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
