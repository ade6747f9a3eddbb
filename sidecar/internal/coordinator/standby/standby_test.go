package standby

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

type rig struct {
	*fakecluster.Cluster
	throttle  *Throttle
	promoted  chan struct{}
	takeOvers atomic.Int32
	claims    int
}

func start(c *fakecluster.Cluster) *rig {
	r := &rig{Cluster: c, promoted: make(chan struct{})}
	r.throttle = New(Options{View: c.View, Promoted: r.promoted, TakeOver: func(time.Duration) { r.takeOvers.Add(1) }})
	c.Add(fakecluster.Class(nil))
	c.Start(func(context.Context) {})
	return r
}

func (r *rig) claim() *model.Claim {
	r.claims++
	name := fmt.Sprint("data", r.claims)
	r.Add(fakecluster.Pending(name, "a"))
	return r.Claim(name)
}

// coordinatorRoutes has the other process route so many new claims.
func (r *rig) coordinatorRoutes(t *testing.T, count int) {
	for range count {
		if _, err := r.Writer.Route(t.Context(), r.claim(), "a", nil); err != nil {
			t.Fatal(err)
		}
	}
	r.Pass(0)
}

func TestGateOpensAfterASecondUnlessTheCoordinatorIsBusy(t *testing.T) {
	for routed, open := range map[int]bool{0: true, busyRate - 1: true, busyRate: false} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			r := start(c)
			claim := r.claim()
			if wait := loop.Postponed(r.throttle.Admit(claim)); wait != delay {
				t.Fatalf("the first attempt waits %s", wait)
			}
			c.Pass(delay / 2)
			r.coordinatorRoutes(t, routed)
			if c.Pass(delay / 2); (r.throttle.Admit(claim) == nil) != open {
				t.Errorf("with %d claims routed meanwhile, the throttle says %v", routed, r.throttle.Admit(claim))
			}
			if close(r.promoted); r.throttle.Admit(r.claim()) != nil {
				t.Error("it holds the coordinator back")
			}
		})
	}
}

func TestStandbyTakesOverOnlyFromACoordinatorThatRoutesNothing(t *testing.T) {
	for routed, want := range map[int]int32{0: 1, 1: 0} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			r := start(c)
			r.throttle.Landed()
			c.Pass(takeOverAfter)
			r.coordinatorRoutes(t, routed)
			if r.throttle.Landed(); r.takeOvers.Load() != want {
				t.Errorf("with %d claims routed, it took over %d times", routed, r.takeOvers.Load())
			}
		})
	}
}

// A slowCache stands for a process that is kept from running for so long at each check.
type slowCache struct {
	*cache.Cache[model.Claim]
	stall time.Duration
}

func (s slowCache) Trouble(time.Duration) error {
	time.Sleep(s.stall)
	return nil
}

func TestStarvedProcessIsUnfitOnlyIfItCanBeReplaced(t *testing.T) {
	for _, tc := range []struct {
		stall              time.Duration
		replaceable, unfit bool
	}{{0, true, false}, {checkEvery, true, false}, {time.Second, true, true}, {time.Second, false, false}} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			if err := AwaitUnfit(ctx, cache.Set{slowCache{stall: tc.stall}}, 0, func() bool { return tc.replaceable }); (err != nil) != tc.unfit {
				t.Errorf("%+v: %v", tc, err)
			}
		})
	}
}
