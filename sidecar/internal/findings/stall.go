package findings

import (
	"cmp"
	"context"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const checkEvery = 2 * time.Second

// Stalls makes sure that no claim waits in silence, even for a cause that nothing else knows.
// It warns of each that has been waiting for longer than the grace.
type Stalls struct {
	// Claims returns the claims that may be waiting, from the cache.
	Claims func() []*model.Claim
	// WaitsFor says what a claim is waiting for, or returns "" if that is in order however long it takes.
	WaitsFor func(*model.Claim) string
	Grace    time.Duration
	Events   *events.Recorder
	// Count is told how many claims have waited beyond the grace.
	Count func(float64)

	since map[types.UID]time.Time
}

// Run checks until ctx ends.
func (m *Stalls) Run(ctx context.Context) {
	m.check()
	for loop.Pause(ctx, checkEvery) {
		m.check()
	}
}

func (m *Stalls) check() {
	since := map[types.UID]time.Time{}
	stalled := 0
	for _, c := range m.Claims() {
		what := m.WaitsFor(c)
		if what == "" {
			continue
		}
		since[c.UID] = cmp.Or(m.since[c.UID], time.Now())
		if time.Since(since[c.UID]) < m.Grace {
			continue
		}
		stalled++
		if m.Events.First(c.Subject(), "stalled") {
			m.Events.Warn(c.Subject(), names.StillPending,
				"The claim has waited more than %s for %s. See its other events, or run: csi-node-provisioner explain pvc/%s -n %s",
				m.Grace, what, c.Name, c.Namespace)
		}
	}
	m.since = since
	m.Count(float64(stalled))
}
