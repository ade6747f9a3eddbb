package inspect

import (
	"context"
	"errors"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// CleanupOptions adjust Cleanup.
type CleanupOptions struct {
	DryRun bool
	// Capacity also deletes the CSIStorageCapacity objects. Leave it off if another
	// provisioner has adopted them.
	Capacity bool
}

// A removal is one write of a cleanup.
type removal struct {
	what string
	do   func(context.Context) error
}

// Cleanup removes a driver's labels and Leases once its sidecars and coordinator
// are gone, and calls done for each removal. It touches no volume, and no finalizer.
func (i *Inspector) Cleanup(ctx context.Context, driver string, o CleanupOptions, done func(what string)) (errs error) {
	s, err := i.load(ctx, driver)
	if err != nil {
		return err
	}
	if s.coordinator.Live {
		return fmt.Errorf("the coordinator %s is still running; uninstall it first", s.coordinator.Holder)
	}
	for _, h := range s.Heartbeats.List() {
		if h.State != model.Stopped && s.LifeLeft(h) > 0 {
			return fmt.Errorf("the sidecar on node %s is still running, or was until moments ago; uninstall it first", h.Node)
		}
	}
	leases, err := i.leaseRemovals(ctx, driver)
	if err != nil {
		return err
	}
	removals := slices.Concat(i.nodeRemovals(s), i.routeRemovals(s), leases)
	if o.Capacity {
		removals = append(removals, i.capacityRemovals(s)...)
	}
	for _, r := range removals {
		if !o.DryRun {
			if err := client.Failure(r.do(ctx), "remove "+r.what); err != nil {
				errs = errors.Join(errs, err)
				continue
			}
		}
		done(r.what)
	}
	return errs
}

type patcher[T any] interface {
	Patch(context.Context, string, types.PatchType, []byte, metav1.PatchOptions, ...string) (T, error)
}

func unmark[T any](what string, api patcher[T], name string, metadata client.Fields) removal {
	return removal{what, func(ctx context.Context) error {
		_, err := api.Patch(ctx, name, types.MergePatchType, client.Patch(client.Fields{"metadata": metadata}), metav1.PatchOptions{})
		return err
	}}
}

type deleter interface {
	Delete(context.Context, string, metav1.DeleteOptions) error
}

func deletion(what string, api deleter, name string) removal {
	return removal{what, func(ctx context.Context) error { return api.Delete(ctx, name, metav1.DeleteOptions{}) }}
}

func (i *Inspector) nodeRemovals(s *clusterState) (removals []removal) {
	for _, node := range s.sortedNodes() {
		if labels := s.LabelsOn(node); len(labels) > 0 {
			removals = append(removals, unmark("the labels on node/"+node.Name, i.client.CoreV1().Nodes(), node.Name, client.Fields{"labels": labels}))
		}
	}
	return removals
}

func (i *Inspector) routeRemovals(s *clusterState) (removals []removal) {
	route := client.Fields{names.RouteLabel: nil}
	for _, c := range s.Claims.List() {
		if pv := s.Volumes.Get(c.Volume); c.Route != "" && (c.Provisioner == s.Driver || (pv != nil && pv.Driver == s.Driver)) {
			removals = append(removals, unmark("the route on pvc/"+c.Key(), i.client.CoreV1().PersistentVolumeClaims(c.Namespace), c.Name,
				client.Fields{"labels": route, "annotations": client.Fields{names.Gang: nil}}))
		}
	}
	for _, pv := range s.Volumes.List() {
		if pv.Route != "" && pv.Driver == s.Driver {
			removals = append(removals, unmark("the route on pv/"+pv.Name, i.client.CoreV1().PersistentVolumes(), pv.Name, client.Fields{"labels": route}))
		}
	}
	return removals
}

func (i *Inspector) leaseRemovals(ctx context.Context, driver string) (removals []removal, err error) {
	leases, err := i.leasesOf(ctx, driver)
	for _, l := range leases {
		removals = append(removals, deletion("lease/"+l.Namespace+"/"+l.Name, i.client.CoordinationV1().Leases(l.Namespace), l.Name))
	}
	return removals, err
}

func (i *Inspector) capacityRemovals(s *clusterState) (removals []removal) {
	for _, c := range s.Capacities.List() {
		if c.Publisher != "" {
			removals = append(removals, deletion("csistoragecapacity/"+c.Namespace+"/"+c.Name, i.client.StorageV1().CSIStorageCapacities(c.Namespace), c.Name))
		}
	}
	return removals
}
