package state_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/nodetest"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

func TestANodeKeepsOnlyTheClaimsThatItMayHaveWorkOn(t *testing.T) {
	foreign := fakecluster.Pending("foreign", "a")
	foreign.Annotations[names.StorageProvisioner] = "other.example.com"
	everyNode := fakecluster.Pending("every-node", "b")
	everyNode.Annotations[names.EveryNode] = "true"
	idle, _ := fakecluster.Bound("idle", "b")
	growing, _ := fakecluster.Bound("growing", "b")
	growing.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	local := nodetest.Loaded(t, foreign, everyNode, idle, growing,
		fakecluster.Pending("here", "a"), fakecluster.Pending("there", "b"), fakecluster.Pending("unplaced", ""))

	var kept, assigned []string
	for _, c := range local.Claims.List() {
		kept = append(kept, c.Name)
		if local.Assigned(c) {
			assigned = append(assigned, c.Name)
		}
	}
	slices.Sort(kept)
	if !slices.Equal(kept, []string{"every-node", "growing", "here", "unplaced"}) || !slices.Equal(assigned, []string{"here"}) {
		t.Errorf("it keeps %v, of which %v are assigned", kept, assigned)
	}
}

func TestWhoHoldsAVolume(t *testing.T) {
	for name, c := range map[string]struct {
		creator, pinnedTo string
		bExists           bool
		want              string
		disputed          bool
	}{
		"made here":                   {creator: "a", pinnedTo: "a", bExists: true, want: "a"},
		"made on another node":        {creator: "b", pinnedTo: "b", bExists: true, want: "b"},
		"made on a node that is gone": {creator: "b", pinnedTo: "b"},
		"made under a former name":    {creator: "b", pinnedTo: "a", want: "a"},
		"pinned here by another node": {creator: "b", pinnedTo: "a", bExists: true, want: "a", disputed: true},
	} {
		_, pv := fakecluster.Bound("data", c.creator)
		_, pinned := fakecluster.Bound("data", c.pinnedTo)
		pv.Spec.NodeAffinity = pinned.Spec.NodeAffinity
		nodes := []runtime.Object{fakecluster.Node("a")}
		if c.bExists {
			nodes = append(nodes, fakecluster.Node("b"))
		}
		held, err := nodetest.Loaded(t, nodes...).Owner(t.Context(), model.VolumeOf(pv))
		if err != nil || held.Node != c.want || held.Disputed != c.disputed {
			t.Errorf("%s: got %+v, %v", name, held, err)
		}
	}
}

func TestNobodyInheritsAVolumeWhileNodesCannotBeRead(t *testing.T) {
	local := nodetest.Loaded(t, fakecluster.Node("a"))
	local.API.(*fake.Clientset).PrependReactor("list", "nodes", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, errors.New("the server is away")
	})
	_, pv := fakecluster.Bound("data", "a")
	pv.Spec.CSI.VolumeAttributes = nil
	if holds, err := local.Holds(t.Context(), model.VolumeOf(pv)); holds || err == nil {
		t.Errorf("got %t, %v", holds, err)
	}
}

func TestBackoffDoublesToALimitAndStartsOverAfterACalm(t *testing.T) {
	for _, c := range []struct{ last, ago, want time.Duration }{{0, 0, 1}, {1, 0, 2}, {4, 16, 8}, {16, 0, 16}, {16, 17, 1}} {
		if got := state.NextBackoff(1, c.last, c.ago); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestOnlyTheBackoffOfAllClassesStopsANodeServing(t *testing.T) {
	local := nodetest.Loaded(t)
	local.Backoff.Set("fast", "no such pool")
	if !local.Serving() || local.Backoff.Cause("fast") == "" || local.Backoff.Cause("slow") != "" {
		t.Errorf("with one class failing: %v", local.Backoff.Causes())
	}
	local.Backoff.Set(state.AllClasses, "broken disk")
	if local.Serving() || local.Backoff.Cause("slow") != "broken disk" {
		t.Errorf("with the node failing: %v", local.Backoff.Causes())
	}
	local.Backoff.Set(state.AllClasses, "")
	if !local.Serving() || len(local.Backoff.Causes()) != 1 {
		t.Errorf("after the node's backoff: %v", local.Backoff.Causes())
	}
}
