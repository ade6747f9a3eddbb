package rescue

import (
	"testing"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"

	coordinationv1 "k8s.io/api/coordination/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const grace = 30 * time.Second

func start(c *fakecluster.Cluster, leading bool) {
	c.Add(fakecluster.Class(nil), fakecluster.Pending("data", "a"))
	c.Start(New(Options{View: c.View, Client: c.API, Writer: c.Writer, Events: c.Events, Metrics: c.Metrics, Grace: grace, LabelNodes: true, Watched: time.Since, Leading: func() bool { return leading }}).Run)
}

func TestClaimIsRescheduledWhenItsNodeHasHadItsTime(t *testing.T) {
	node := fakecluster.Node("a")
	for name, want := range map[string]struct {
		objects []runtime.Object
		after   time.Duration
		reason  names.Reason
	}{
		"no node":   {nil, 0, names.NodeGone},
		"no driver": {[]runtime.Object{node}, grace, names.NoDriver},
		"silent":    {[]runtime.Object{node, fakecluster.Heartbeat("a", model.Report{State: model.Ready})}, 45 * time.Second, names.SidecarDown},
		"stopped":   {[]runtime.Object{node, fakecluster.Heartbeat("a", model.Report{State: model.Stopped})}, grace, names.SidecarDown},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				c.Add(want.objects...)
				start(c, true)
				if c.Pass(want.after - time.Second); want.after > 0 && c.Claim("data").Selected == "" {
					t.Fatal("it was rescheduled too soon")
				}
				if c.Pass(2 * time.Second); c.Claim("data").Selected != "" || !c.Said("data", want.reason) {
					t.Errorf("it selects %q, and %s was said: %t", c.Claim("data").Selected, want.reason, c.Said("data", want.reason))
				}
			})
		})
	}
}

func TestClaimIsLeftAlone(t *testing.T) {
	for name, setUp := range map[string]func(*fakecluster.Cluster){
		"by a coordinator that is out of touch": func(c *fakecluster.Cluster) { start(c, false) },
		"on another provisioner's node": func(c *fakecluster.Cluster) {
			c.Add(fakecluster.Node("a"), &storagev1.CSINode{
				ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: fakecluster.Driver}}},
			})
			start(c, true)
		},
		"when the watch has missed a heartbeat": func(c *fakecluster.Cluster) {
			c.Add(fakecluster.Node("a"), fakecluster.Heartbeat("a", model.Report{State: model.Ready}))
			c.API.PrependReactor("get", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
				return true, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{ResourceVersion: "newer"}}, nil
			})
			start(c, true)
		},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				setUp(c)
				if c.Pass(10 * time.Minute); c.Claim("data").Selected != "a" {
					t.Error("it was rescheduled")
				}
			})
		})
	}
}

func TestSilentNodeKeepsItsClaimsForAsLongAsItAnswers(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		node, ready := fakecluster.Node("a"), names.ReadyLabel(fakecluster.Driver)
		node.Labels[ready] = "true"
		c.Add(node, fakecluster.Heartbeat("a", model.Report{State: model.Ready}))
		start(c, true)
		withdrawals := 0
		for range 600 {
			if c.Pass(time.Second); c.View.Nodes.Get("a").Labels[ready] == "" {
				withdrawals++
				node.ResourceVersion += "0"
				if _, err := c.API.CoreV1().Nodes().Update(t.Context(), node, metav1.UpdateOptions{}); err != nil {
					t.Fatal(err)
				}
			}
		}
		if c.Claim("data").Selected != "a" || withdrawals < 2 || withdrawals > 6 || !c.Said("a", names.HeartbeatMissing) {
			t.Fatalf("after %d withdrawals, it selects %q; the cause was named: %t", withdrawals, c.Claim("data").Selected, c.Said("a", names.HeartbeatMissing))
		}
		if c.Pass(9 * grace); c.Claim("data").Selected != "" {
			t.Error("it was not rescheduled once the node had stopped answering")
		}
	})
}

func TestOldHeartbeatCountsOnlyIfBothClocksCallItOld(t *testing.T) {
	for name, tc := range map[string]struct {
		noted, stamped time.Duration
		want           placement.NodeState
	}{
		"both":            {time.Hour, time.Hour, placement.Silent},
		"only the node's": {0, time.Hour, placement.Serving},
		"only the server": {time.Hour, 0, placement.Serving},
	} {
		fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
			lease := fakecluster.Heartbeat("a", model.Report{State: model.Ready})
			lease.ManagedFields, lease.Spec.RenewTime = fakecluster.WrittenAt(time.Now().Add(-tc.noted)), &metav1.MicroTime{Time: time.Now().Add(-tc.stamped)}
			c.Add(fakecluster.Node("a"), lease)
			if start(c, true); c.View.NodeState("a") != tc.want {
				t.Errorf("%s: the node is %q", name, c.View.NodeState("a"))
			}
		})
	}
}
