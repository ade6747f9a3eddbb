package inspect

import (
	"context"
	"errors"
	"fmt"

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

// Cleanup removes a driver's labels and Leases once its sidecars and coordinator
// are gone, and calls done for each removal. It touches no volume, and no finalizer.
func (i *Inspector) Cleanup(ctx context.Context, driver string, o CleanupOptions, done func(what string)) (errs error) {
	s, err := i.load(ctx, driver)
	if err != nil {
		return err
	}
	if err := s.checkStopped(); err != nil && !o.DryRun {
		return err
	}
	leases, err := i.leasesOf(ctx, driver)
	if err != nil {
		return err
	}

	remove := func(what string, write func() error) {
		var err error
		if !o.DryRun {
			err = client.Failure(write(), "remove "+what)
		}
		if errs = errors.Join(errs, err); err == nil {
			done(what)
		}
	}
	core, route := i.client.CoreV1(), client.Fields{names.RouteLabel: nil}
	for _, node := range s.sortedNodes() {
		if labels := s.LabelsOn(node); len(labels) > 0 {
			remove("the labels on node/"+node.Name, unmark(ctx, core.Nodes(), node.Name, client.Fields{"labels": labels}))
		}
	}
	for _, c := range s.Claims.List() {
		if pv := s.Volumes.Get(c.Volume); c.Route != "" && (c.Provisioner == s.Driver || (pv != nil && pv.Driver == s.Driver)) {
			marks := client.Fields{"labels": route, "annotations": client.Fields{names.Gang: nil}}
			remove("the route on pvc/"+c.Key(), unmark(ctx, core.PersistentVolumeClaims(c.Namespace), c.Name, marks))
		}
	}
	for _, pv := range s.Volumes.List() {
		if pv.Route != "" && pv.Driver == s.Driver {
			remove("the route on pv/"+pv.Name, unmark(ctx, core.PersistentVolumes(), pv.Name, client.Fields{"labels": route}))
		}
	}
	for _, l := range leases {
		remove("lease/"+l.Namespace+"/"+l.Name, deletion(ctx, i.client.CoordinationV1().Leases(l.Namespace), l.Name))
	}
	for _, c := range s.Capacities.List() {
		if o.Capacity && c.Publisher != "" {
			remove("csistoragecapacity/"+c.Namespace+"/"+c.Name, deletion(ctx, i.client.StorageV1().CSIStorageCapacities(c.Namespace), c.Name))
		}
	}
	return errs
}

// checkStopped says what still needs the marks.
func (s *clusterState) checkStopped() error {
	for _, c := range []Coordinator{s.coordinator, s.standby} {
		if c.Live {
			return fmt.Errorf("the coordinator %s is still running; uninstall it first", c.Holder)
		}
	}
	for _, h := range s.Heartbeats.List() {
		if h.State != model.Stopped && s.LifeLeft(h) > 0 {
			return fmt.Errorf("the sidecar on node %s is still running, or was until moments ago; uninstall it first", h.Node)
		}
	}
	for _, pv := range s.Volumes.List() {
		if pv.MovedBy() != "" && pv.Driver == s.Driver {
			return fmt.Errorf("PV %s is in the middle of move %s; run the coordinator until that has ended", pv.Name, pv.MovedBy())
		}
	}
	return nil
}

type patcher[T any] interface {
	Patch(context.Context, string, types.PatchType, []byte, metav1.PatchOptions, ...string) (T, error)
}

func unmark[T any](ctx context.Context, api patcher[T], name string, metadata client.Fields) func() error {
	return func() error {
		_, err := api.Patch(ctx, name, types.MergePatchType, client.Patch(client.Fields{"metadata": metadata}), metav1.PatchOptions{})
		return err
	}
}

type deleter interface {
	Delete(context.Context, string, metav1.DeleteOptions) error
}

func deletion(ctx context.Context, api deleter, name string) func() error {
	return func() error { return api.Delete(ctx, name, metav1.DeleteOptions{}) }
}
