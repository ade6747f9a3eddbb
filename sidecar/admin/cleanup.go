package admin

import (
	"context"
	"errors"
	"fmt"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/idle"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// ErrUnknownDriver means that nothing in the cluster has a driver's name, as after a cleanup.
var ErrUnknownDriver = survey.ErrUnknownDriver

// CleanupOptions adjust Cleanup.
type CleanupOptions struct {
	DryRun bool
	// Capacity also deletes the CSIStorageCapacity objects. Leave it off if another
	// provisioner has adopted them.
	Capacity bool
	// NodesOnly removes just the marks on Nodes, and needs no right but to them. It does not wait for the sidecars to stop.
	NodesOnly bool
}

// Cleanup removes a driver's labels, Node annotations, blockers and Leases once its sidecars and coordinator
// are gone, and calls done for each removal. It touches no volume, and no finalizer.
func (ad *Admin) Cleanup(ctx context.Context, typed string, o CleanupOptions, done func(what string)) error {
	if o.NodesOnly {
		return ad.cleanNodes(ctx, strings.TrimSpace(typed), o.DryRun, done)
	}
	driver, err := ad.cluster.FindDriver(ctx, typed)
	if err != nil {
		return err
	}
	s, err := ad.cluster.Load(ctx, driver)
	if err != nil {
		return err
	}
	if err := checkStopped(s); err != nil && !o.DryRun {
		return err
	}
	leases, err := ad.cluster.LeasesOf(ctx, driver)
	if err != nil {
		return err
	}

	c := &cleaner{State: s, api: ad.cluster.API, dryRun: o.DryRun, done: done}
	c.unmarkNodes(ctx)
	c.deleteIdlePods(ctx)
	c.unrouteClaims(ctx)
	c.unrouteVolumes(ctx)
	c.deleteLeases(ctx, leases)
	if o.Capacity {
		c.deleteCapacities(ctx)
	}
	return errors.Join(c.errs...)
}

func (ad *Admin) cleanNodes(ctx context.Context, driver string, dryRun bool, done func(what string)) error {
	view := state.New(state.Options{Client: ad.cluster.API, Driver: driver})
	if err := view.Nodes.Load(ctx); err != nil {
		return fmt.Errorf("list Nodes: %w", err)
	}
	c := &cleaner{State: &survey.State{View: view}, api: ad.cluster.API, dryRun: dryRun, done: done}
	c.unmarkNodes(ctx)
	return errors.Join(c.errs...)
}

// A cleaner does one cleanup. It goes on when a removal fails.
type cleaner struct {
	*survey.State
	api    kubernetes.Interface
	dryRun bool
	done   func(what string)
	errs   []error
}

func (c *cleaner) remove(what string, write func() error) {
	if !c.dryRun {
		if err := client.Failure(write(), "remove "+what); err != nil {
			c.errs = append(c.errs, err)
			return
		}
	}
	c.done(what)
}

func (c *cleaner) unmarkNodes(ctx context.Context) {
	for _, node := range c.SortedNodes() {
		if labels := c.LabelsOn(node); len(labels) > 0 {
			c.remove("the labels on node/"+node.Name, func() error {
				return patchMetadata(ctx, c.api.CoreV1().Nodes(), node.Name, client.Fields{"labels": labels})
			})
		}
		if node.Drain.Evicting {
			c.remove("the mark of a drain on node/"+node.Name, func() error {
				return patchMetadata(ctx, c.api.CoreV1().Nodes(), node.Name, client.Fields{"annotations": client.Fields{names.Draining: nil}})
			})
		}
		if kept.Marked(node, c.Driver) {
			c.remove("the autoscalers' annotations on node/"+node.Name, func() error { return c.unprotect(ctx, node.Name) })
		}
	}
}

// unprotect goes by the Node as it is now, since another driver may have come to share the annotations.
func (c *cleaner) unprotect(ctx context.Context, name string) error {
	nodes := c.api.CoreV1().Nodes()
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := nodes.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		annotations := kept.Unprotect(model.NodeOf(node), c.Driver)
		if len(annotations) == 0 {
			return nil
		}
		return patchMetadata(ctx, nodes, name, client.Fields{"resourceVersion": node.ResourceVersion, "annotations": annotations})
	})
	if apierrors.IsConflict(err) {
		return errors.New("the Node keeps changing; run this again")
	}
	return err
}

func (c *cleaner) deleteIdlePods(ctx context.Context) {
	ours := metav1.ListOptions{LabelSelector: idle.Selector(c.Driver).Labels}
	for namespace := range c.LeaseNamespaces {
		pods, budgets := c.api.CoreV1().Pods(namespace), c.api.PolicyV1().PodDisruptionBudgets(namespace)
		podList, err := pods.List(ctx, ours)
		if err != nil {
			c.errs = append(c.errs, fmt.Errorf("list the blockers: %w", err))
			continue
		}
		for _, pod := range podList.Items {
			c.remove("pod/"+namespace+"/"+pod.Name, func() error { return pods.Delete(ctx, pod.Name, *metav1.NewDeleteOptions(0)) })
		}
		budgetList, err := budgets.List(ctx, ours)
		if err != nil && (len(podList.Items) > 0 || !apierrors.IsForbidden(err)) {
			c.errs = append(c.errs, fmt.Errorf("list the blockers' budgets: %w", err))
		}
		for _, budget := range budgetList.Items {
			c.remove("poddisruptionbudget/"+namespace+"/"+budget.Name, func() error { return budgets.Delete(ctx, budget.Name, metav1.DeleteOptions{}) })
		}
	}
}

func (c *cleaner) unrouteClaims(ctx context.Context) {
	marks := client.Fields{"labels": client.Fields{names.RouteLabel: nil}, "annotations": client.Fields{names.Gang: nil}}
	for _, claim := range c.Claims.List() {
		pv := c.Volumes.Get(claim.Volume)
		ours := claim.Provisioner == c.Driver || (pv != nil && pv.Driver == c.Driver)
		if ours && claim.Route != "" {
			c.remove("the route on pvc/"+claim.Key(), func() error {
				return patchMetadata(ctx, c.api.CoreV1().PersistentVolumeClaims(claim.Namespace), claim.Name, marks)
			})
		}
	}
}

func (c *cleaner) unrouteVolumes(ctx context.Context) {
	marks := client.Fields{"labels": client.Fields{names.RouteLabel: nil}}
	for _, pv := range c.Volumes.List() {
		if pv.Driver == c.Driver && pv.Route != "" {
			c.remove("the route on pv/"+pv.Name, func() error {
				return patchMetadata(ctx, c.api.CoreV1().PersistentVolumes(), pv.Name, marks)
			})
		}
	}
}

func (c *cleaner) deleteLeases(ctx context.Context, leases []coordinationv1.Lease) {
	for _, l := range leases {
		c.remove("lease/"+l.Namespace+"/"+l.Name, func() error {
			return c.api.CoordinationV1().Leases(l.Namespace).Delete(ctx, l.Name, metav1.DeleteOptions{})
		})
	}
}

func (c *cleaner) deleteCapacities(ctx context.Context) {
	for _, object := range c.Capacities.List() {
		if object.Publisher != "" {
			c.remove("csistoragecapacity/"+object.Namespace+"/"+object.Name, func() error {
				return c.api.StorageV1().CSIStorageCapacities(object.Namespace).Delete(ctx, object.Name, metav1.DeleteOptions{})
			})
		}
	}
}

// checkStopped says what still needs the marks.
func checkStopped(s *survey.State) error {
	for _, c := range []survey.Coordinator{s.Coordinator, s.Standby} {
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
