package lease

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/watch"
	typed "k8s.io/client-go/kubernetes/typed/coordination/v1"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const interval = 15 * time.Second

// A candidate takes part in the election, and resigns with what is sent to unfit.
type candidate struct {
	*Election
	inTerm, working atomic.Bool
	unfit           chan error
	stop            func()
}

func stand(c *fakecluster.Cluster, identity string) *candidate {
	me, leases := &candidate{unfit: make(chan error, 1)}, c.API.CoordinationV1().Leases(fakecluster.Namespace)
	me.Election = NewElection(ElectionOptions{
		Leases: leases, Watch: byName{leases}, Driver: fakecluster.Driver, Identity: identity, Interval: interval,
		Clock: &apiconn.Clock{}, ListSpread: func() time.Duration { return 0 }, Work: me.work,
	})
	me.stop = c.Go(me.Run)
	return me
}

func (me *candidate) work(ctx context.Context, promoted <-chan struct{}) error {
	me.inTerm.Store(true)
	defer me.inTerm.Store(false)
	defer me.working.Store(false)
	for {
		select {
		case <-promoted:
			me.working.Store(true)
			promoted = nil
		case err := <-me.unfit:
			return err
		case <-ctx.Done():
			return nil
		}
	}
}

// byName applies the field selector that the fake client ignores.
type byName struct{ typed.LeaseInterface }

func (b byName) List(ctx context.Context, o metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	list, err := b.LeaseInterface.List(ctx, o)
	if err == nil {
		list.Items = slices.DeleteFunc(list.Items, func(l coordinationv1.Lease) bool { return o.FieldSelector != "metadata.name="+l.Name })
	}
	return list, err
}

func (b byName) Watch(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
	all, err := b.LeaseInterface.Watch(ctx, o)
	if err != nil {
		return nil, err
	}
	named := watch.Filter(all, func(e watch.Event) (watch.Event, bool) {
		return e, o.FieldSelector == "metadata.name="+e.Object.(*coordinationv1.Lease).Name
	})
	context.AfterFunc(ctx, func() {
		for range named.ResultChan() { //nolint:revive // The filter would stay blocked on its last event.
		}
	})
	return named, nil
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
		first := stand(c, "a")
		c.Pass(spread)
		second := stand(c, "b")
		for range 600 {
			if c.Pass(time.Second); !first.working.Load() || second.working.Load() {
				t.Fatalf("a works: %t, b works: %t", first.working.Load(), second.working.Load())
			}
		}
		first.stop()
		if c.Pass(spread); !second.working.Load() {
			t.Error("b did not take over at once")
		}
	})
}

func TestSilentLeaderIsReplacedOnlyOnceItsLeaseHasExpired(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(heldBy("a"))
		working := &stand(c, "b").working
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
		if !stand(c, "a").working.Load() {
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
		working := &stand(c, "a").working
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

// field starts candidates one after another, so that the first leads and the second stands by.
func field(c *fakecluster.Cluster, identities ...string) (all []*candidate) {
	for _, identity := range identities {
		all = append(all, stand(c, identity))
		c.Pass(spread)
	}
	return all
}

func TestOnlyTwoHoldARoleAndTheStandbyIsNext(t *testing.T) {
	for name, depose := range map[string]func(all []*candidate){
		"stopped":    func(all []*candidate) { all[0].stop() },
		"unfit":      func(all []*candidate) { all[0].unfit <- errors.New("is slow") },
		"taken over": func(all []*candidate) { all[1].TakeOver() },
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				c.RefuseStaleLeases()
				all := field(c, "a", "b", "c", "d")
				inTerm := func() int {
					return len(slices.DeleteFunc(slices.Clone(all), func(c *candidate) bool { return !c.inTerm.Load() }))
				}
				if c.Pass(10 * time.Minute); inTerm() != 2 || !all[1].StandingBy() {
					t.Fatalf("%d hold a role, and b stands by: %t", inTerm(), all[1].StandingBy())
				}
				depose(all)
				if c.Pass(time.Millisecond); !all[1].working.Load() {
					t.Fatal("the standby was not promoted at once")
				}
				if c.Pass(interval); inTerm() != 2 || all[0].inTerm.Load() {
					t.Errorf("%d hold a role, and a does: %t", inTerm(), all[0].inTerm.Load())
				}
			})
		})
	}
}

func TestRestartedLeaderYieldsToTheStandby(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		c.Add(heldBy("a"))
		all := field(c, "b", "a")
		if c.Pass(spread); !all[0].working.Load() || !all[1].StandingBy() {
			t.Errorf("b leads: %t, and a stands by: %t", all[0].working.Load(), all[1].StandingBy())
		}
	})
}

func TestSilenceIsInheritedButNotAcrossAnOutage(t *testing.T) {
	for gap, want := range map[time.Duration]time.Duration{5 * time.Second: time.Minute, 5 * time.Minute: 0} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			first := stand(c, "a")
			c.Pass(time.Hour)
			silent := time.Now()
			c.Pass(time.Minute)
			first.stop()
			c.Pass(gap)
			second := field(c, "b")[0]
			if got := second.Watched(silent); !second.Leading() || (got-want).Abs() > interval {
				t.Errorf("after a gap of %s, %s of the silence counts", gap, got)
			}
		})
	}
}
