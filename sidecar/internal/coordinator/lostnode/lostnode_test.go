package lostnode

import (
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const grace = 10 * time.Minute

var deletes = map[string]string{names.OnNodeLoss: "delete"}

// start begins with claim "data" on a node that does not exist, and one live node that reports strays.
func start(c *fakecluster.Cluster, class map[string]string, policy corev1.PersistentVolumeReclaimPolicy, strays ...string) {
	pvc, pv := fakecluster.Bound("data", "gone")
	pv.Spec.PersistentVolumeReclaimPolicy = policy
	c.Add(pvc, pv, fakecluster.Class(class), fakecluster.Node("live"), fakecluster.Heartbeat("live", model.Report{Unclaimed: &model.Unclaimed{Count: len(strays), IDs: strays}}))
	c.Start(New(Options{
		View: c.View, Client: c.API, Events: c.Events, Metrics: c.Metrics, Grace: grace, MaxPercent: 20, MayDelete: true, Leading: func() bool { return true },
	}).Run)
}

func TestClaimIsDeletedAfterTheGrace(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		start(c, deletes, corev1.PersistentVolumeReclaimDelete)
		if c.Pass(grace - time.Second); c.Claim("data") == nil {
			t.Fatal("it was deleted too soon")
		}
		if c.Pass(3 * time.Second); c.Claim("data") != nil || !c.Said("data", names.LostNodeCleanup) {
			t.Error("it was kept, or deleted in silence")
		}
	})
}

func TestClaimIsKept(t *testing.T) {
	const deletePolicy = corev1.PersistentVolumeReclaimDelete
	for name, want := range map[string]struct {
		setUp func(*fakecluster.Cluster)
		said  names.Reason
	}{
		"unless its class asks": {func(c *fakecluster.Cluster) { start(c, nil, deletePolicy) }, names.NodeLost},
		"under Retain":          {func(c *fakecluster.Cluster) { start(c, deletes, corev1.PersistentVolumeReclaimRetain) }, names.NodeLost},
		"when many nodes are lost": {func(c *fakecluster.Cluster) {
			c.Add(fakecluster.Bound("other", "gone-too"))
			start(c, deletes, deletePolicy)
		}, names.LostNodeBrake},
		"when a live node has its volume": {setUp: func(c *fakecluster.Cluster) { start(c, deletes, deletePolicy, "data") }},
		"when the watch has missed its node's return": {setUp: func(c *fakecluster.Cluster) {
			var returned atomic.Bool
			c.API.PrependReactor("list", "nodes", func(clienttesting.Action) (bool, runtime.Object, error) {
				return returned.Load(), &corev1.NodeList{Items: []corev1.Node{*fakecluster.Node("gone")}}, nil
			})
			start(c, deletes, deletePolicy)
			returned.Store(true)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				want.setUp(c)
				if c.Pass(2 * grace); c.Claim("data") == nil {
					t.Error("it was deleted")
				}
				if want.said != "" && !c.Said("data", want.said) {
					t.Errorf("there is no %s event", want.said)
				}
			})
		})
	}
}
