package lease

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const interval = 15 * time.Second

// stand starts a candidate, whose term is on for as long as working is true.
func stand(c *fakecluster.Cluster, identity string) (working *atomic.Bool, stop func()) {
	working, leases := &atomic.Bool{}, c.API.CoordinationV1().Leases(fakecluster.Namespace)
	return working, c.Go(NewElection(ElectionOptions{
		Leases: leases, Watch: leases, Driver: fakecluster.Driver, Identity: identity, Interval: interval,
		Lead: func(ctx context.Context) {
			working.Store(true)
			<-ctx.Done()
			working.Store(false)
		},
	}).Run)
}

// heldBy is the Lease of a coordinator that has just been killed.
func heldBy(identity string) *coordinationv1.Lease {
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Namespace: fakecluster.Namespace, Name: names.CoordinatorLease(fakecluster.Driver)},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: &identity, LeaseDurationSeconds: new(int32(17))},
	}
}

func TestLeaderKeepsItsLeaseAndHandsItOverWhenItStops(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		first, stop := stand(c, "a")
		c.Pass(spread)
		second, _ := stand(c, "b")
		for range 600 {
			if c.Pass(time.Second); !first.Load() || second.Load() {
				t.Fatalf("a works: %t, b works: %t", first.Load(), second.Load())
			}
		}
		stop()
		if c.Pass(spread); !second.Load() {
			t.Error("b did not take over at once")
		}
	})
}

func TestSilentLeaderIsReplacedOnlyOnceItsLeaseHasExpired(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(heldBy("a"))
		working, _ := stand(c, "b")
		if c.Pass(16 * time.Second); working.Load() {
			t.Fatal("b took a Lease that had not expired")
		}
		if c.Pass(time.Second + spread); !working.Load() {
			t.Error("b did not take over")
		}
	})
}

func TestRestartedLeaderCarriesOnAtOnce(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(heldBy("a"))
		if working, _ := stand(c, "a"); !working.Load() {
			t.Error("a waits for its own Lease")
		}
	})
}

func TestTermEndsInAnOutageAndANewOneFollows(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		var down atomic.Bool
		c.API.PrependReactor("*", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
			return down.Load(), nil, errors.New("connection refused")
		})
		c.Add(heldBy("a"))
		working, _ := stand(c, "a")
		down.Store(true)
		if c.Pass(16 * time.Second); !working.Load() {
			t.Fatal("one failed renewal ended the term")
		}
		if c.Pass(2 * time.Second); working.Load() {
			t.Fatal("the term outlasted its Lease")
		}
		c.Pass(2 * time.Minute)
		down.Store(false)
		if c.Pass(2 * retryPause); !working.Load() {
			t.Error("no new term began")
		}
	})
}
