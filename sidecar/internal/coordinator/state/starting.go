package state

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

const (
	// rebuildTime is how long after a rebuilt cluster's first heartbeat the other nodes are waited for.
	rebuildTime = 10 * time.Minute
	// startingStands is how long an answer of StartingNodes is used.
	startingStands = time.Second
)

// StartingNodes returns the nodes of a cluster that has just been rebuilt whose sidecar has not reported yet, sorted.
// Any of them may have a volume for any claim. An autoscaler's new nodes are of no concern, so it returns none later on.
func (v *View) StartingNodes(ctx context.Context) ([]string, error) {
	witness := v.rebuilt.Any(Nowhere)
	if witness == nil {
		return nil, nil
	}
	if known, found := v.starting.Get(Nowhere); found {
		return known.([]string), nil
	}
	var starting []string
	settled := slices.ContainsFunc(v.Heartbeats.List(), func(h *model.Heartbeat) bool { return time.Since(h.Created) > rebuildTime })
	if !settled {
		expected, err := v.expectedNodes(ctx, witness)
		if err != nil {
			return nil, err
		}
		starting = slices.DeleteFunc(sets.List(expected), func(node string) bool {
			return v.Heartbeat(node) != nil || v.Nodes.Get(node) == nil
		})
	}
	v.starting.Set(Nowhere, starting, startingStands)
	return starting, nil
}

// expectedNodes returns the nodes on which the driver is registered, or that have a pod of the same DaemonSet as witness's.
func (v *View) expectedNodes(ctx context.Context, witness *model.Heartbeat) (sets.Set[string], error) {
	nodes := sets.New[string]()
	for _, registration := range v.Registrations.List() {
		nodes.Insert(registration.Node)
	}
	if !v.SeePods || witness.Rebuilt.Pod == "" {
		return nodes, nil
	}
	type member struct {
		node  string
		owner types.UID
	}
	pods := cache.New(v.Client.CoreV1().Pods(witness.Namespace), cache.Selector{}, func(pod *corev1.Pod) *member {
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
			return &member{node: pod.Spec.NodeName, owner: owner.UID}
		}
		return nil
	})
	if err := pods.Load(ctx); err != nil {
		return nil, fmt.Errorf("list the driver's pods: %w", err)
	}
	own := pods.Get(cache.Key(witness.Namespace, witness.Rebuilt.Pod))
	for _, other := range pods.List() {
		if own != nil && other.owner == own.owner {
			nodes.Insert(other.node)
		}
	}
	return nodes, nil
}
