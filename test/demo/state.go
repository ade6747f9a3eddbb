package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// state is one reading of the API and the disks. All that the demo shows or
// checks comes from it.
type state struct {
	nodes  []nodeState
	pods   []corev1.Pod
	pvs    []corev1.PersistentVolume
	events []corev1.Event
}

type nodeState struct {
	node
	ready   bool
	free    *resource.Quantity // As published; nil if it is not.
	volumes []driver.Volume    // As found on disk.
}

// placement is where a workload ended up.
type placement struct {
	node   string
	volume driver.Volume
}

func (d *demo) observe(ctx context.Context) (state, error) {
	api, all := d.cluster.Client, metav1.ListOptions{}
	pods, podsErr := api.CoreV1().Pods(namespace).List(ctx, all)
	pvs, pvsErr := api.CoreV1().PersistentVolumes().List(ctx, all)
	events, eventsErr := api.CoreV1().Events(namespace).List(ctx, all)
	capacities, capacitiesErr := api.StorageV1().CSIStorageCapacities(namespace).List(ctx, all)
	if err := errors.Join(podsErr, pvsErr, eventsErr, capacitiesErr); err != nil {
		return state{}, err
	}
	s := state{pods: pods.Items, pvs: pvs.Items, events: events.Items}
	for _, n := range nodes {
		observed, err := d.observeNode(ctx, n, capacities.Items)
		if err != nil {
			return state{}, fmt.Errorf("node %s: %w", n.name, err)
		}
		s.nodes = append(s.nodes, observed)
	}
	return s, nil
}

func (d *demo) observeNode(ctx context.Context, n node, capacities []storagev1.CSIStorageCapacity) (nodeState, error) {
	object, err := d.cluster.Client.CoreV1().Nodes().Get(ctx, n.name, metav1.GetOptions{})
	if err != nil {
		return nodeState{}, err
	}
	s := nodeState{node: n, ready: object.Labels[readyLabel] == "true", free: publishedFor(object, capacities)}
	if n.disk == 0 {
		return s, nil
	}
	if code, exited := d.sidecars[n.name].ExitCode(); exited {
		return nodeState{}, fmt.Errorf("the sidecar exited with code %d", code)
	}
	s.volumes, err = d.drivers[n.name].Volumes()
	return s, err
}

func publishedFor(node *corev1.Node, capacities []storagev1.CSIStorageCapacity) *resource.Quantity {
	for _, capacity := range capacities {
		selector, err := metav1.LabelSelectorAsSelector(capacity.NodeTopology)
		if err == nil && selector.Matches(labels.Set(node.Labels)) {
			return capacity.Capacity
		}
	}
	return nil
}

// offered is the room that the scheduler sees. A full node may publish either
// zero or nothing.
func (n nodeState) offered() int64 {
	if n.free == nil {
		return 0
	}
	return n.free.Value()
}

func (n nodeState) used() (bytes int64) {
	for _, v := range n.volumes {
		bytes += v.Bytes
	}
	return bytes
}

// checkPublished requires the scheduler's view of each node to match its disk.
func (s state) checkPublished() error {
	for _, n := range s.nodes {
		if hasDriver := n.disk > 0; n.ready != hasDriver {
			return fmt.Errorf("node %s: the ready label is %t, want %t", n.name, n.ready, hasDriver)
		}
		if free := n.disk - n.used(); n.offered() != free {
			return fmt.Errorf("node %s offers %s but has %s free", n.name, size(n.offered()), size(free))
		}
	}
	return nil
}

// checkPlaced requires a workload to have its volume, and events that say so.
func (s state) checkPlaced(w workload) error {
	if _, err := s.locate(w); err != nil {
		return err
	}
	for _, reason := range []string{"ProvisioningSucceeded", "Scheduled"} {
		if !slices.ContainsFunc(s.eventsOf(w), func(e corev1.Event) bool { return e.Reason == reason }) {
			return fmt.Errorf("no %s event", reason)
		}
	}
	return nil
}

func (s state) checkEmpty() error {
	for _, n := range s.nodes {
		if len(n.volumes) > 0 {
			return fmt.Errorf("node %s still holds %s", n.name, n.volumes[0].Path)
		}
	}
	if len(s.pvs) > 0 {
		return fmt.Errorf("PersistentVolume %s remains", s.pvs[0].Name)
	}
	return nil
}

// locate follows a workload from its pod and PV to a directory, which has to
// be on the pod's node.
func (s state) locate(w workload) (placement, error) {
	pod := slices.IndexFunc(s.pods, func(p corev1.Pod) bool { return p.Name == w.name && p.Spec.NodeName != "" })
	if pod < 0 {
		return placement{}, errors.New("the pod is not scheduled")
	}
	pv := slices.IndexFunc(s.pvs, func(pv corev1.PersistentVolume) bool {
		return pv.Status.Phase == corev1.VolumeBound && pv.Spec.ClaimRef.Name == w.name
	})
	if pv < 0 {
		return placement{}, errors.New("the claim is not bound")
	}
	nodeName, handle := s.pods[pod].Spec.NodeName, s.pvs[pv].Spec.CSI.VolumeHandle
	for _, n := range s.nodes {
		for _, volume := range n.volumes {
			if n.name == nodeName && volume.ID == handle {
				return placement{node: nodeName, volume: volume}, nil
			}
		}
	}
	return placement{}, fmt.Errorf("the volume is not on node %s, where the pod is", nodeName)
}

// eventsOf returns the events of a workload's pod and claim. The API lists
// them by name, which ends in their time of creation.
func (s state) eventsOf(w workload) []corev1.Event {
	return slices.DeleteFunc(slices.Clone(s.events), func(e corev1.Event) bool { return e.InvolvedObject.Name != w.name })
}
