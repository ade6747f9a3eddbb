// Package claims is the only writer of the selected-node annotation and the
// routing label.
//
// Each write is contested, in the sense of package write, and reports whether it landed.
package claims

import (
	"context"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/cache"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/write"
)

// A Writer assigns, routes and releases claims.
type Writer struct {
	api      typedcorev1.CoreV1Interface
	mayPatch bool
	// replaced holds versions that we have overwritten, and that a cache may still show.
	replaced *cache.Expiring
}

// NewWriter returns a writer. Without the patch verb, which external-provisioner's
// RBAC lacks for claims, each write takes a read and an update.
func NewWriter(api typedcorev1.CoreV1Interface, mayPatch bool) *Writer {
	return &Writer{api: api, mayPatch: mayPatch, replaced: cache.NewExpiring()}
}

// Route sets the claim's route and gang. Empty ones are removed.
func (w *Writer) Route(ctx context.Context, seen *model.Claim, route string, gang []string) (bool, error) {
	klog.FromContext(ctx).V(4).Info("Routing", "pvc", seen.Key(), "route", route, "gang", gang)
	return w.apply(ctx, seen, routing(route, gang))
}

// Assign selects a node for the claim and routes it there.
func (w *Writer) Assign(ctx context.Context, seen *model.Claim, node string, gang []string) (bool, error) {
	klog.FromContext(ctx).V(4).Info("Assigning", "pvc", seen.Key(), "node", node, "gang", gang)
	c := routing(names.Route(node), gang)
	c.Annotations[names.SelectedNode] = &node
	return w.apply(ctx, seen, c)
}

// Release takes the claim from its node, so that another can be chosen. The
// annotation must go altogether: an empty one keeps the pod off every node.
func (w *Writer) Release(ctx context.Context, seen *model.Claim) (bool, error) {
	c := routing("", nil)
	c.Annotations[names.SelectedNode], c.Annotations[names.AlphaSelectedNode] = nil, nil
	return w.apply(ctx, seen, c)
}

// RouteVolume sets a PV's route. An empty one is removed.
func (w *Writer) RouteVolume(ctx context.Context, seen *model.Volume, route string) (bool, error) {
	klog.FromContext(ctx).V(4).Info("Routing", "pv", seen.Name, "route", route)
	c := change{ResourceVersion: seen.ResourceVersion, Labels: edits{names.RouteLabel: orRemove(route)}}
	_, err := w.api.PersistentVolumes().Patch(ctx, seen.Name, types.MergePatchType, c.patch(), metav1.PatchOptions{})
	return err == nil, write.Failure(err, "write PV "+seen.Name)
}

// edits maps keys to their new values, or to nil to remove them.
type edits map[string]*string

func (e edits) applyTo(values map[string]string) map[string]string {
	if values == nil {
		values = map[string]string{}
	}
	for key, value := range e {
		if value == nil {
			delete(values, key)
		} else {
			values[key] = *value
		}
	}
	return values
}

func orRemove(value string) *string {
	if value == "" {
		return nil
	}
	return &value
}

type change struct {
	ResourceVersion string `json:"resourceVersion"`
	Labels          edits  `json:"labels,omitempty"`
	Annotations     edits  `json:"annotations,omitempty"`
}

func routing(route string, gang []string) change {
	return change{
		Labels:      edits{names.RouteLabel: orRemove(route)},
		Annotations: edits{names.Gang: orRemove(strings.Join(gang, ","))},
	}
}

func (c change) patch() []byte { return write.Patch(write.Fields{"metadata": c}) }

func (w *Writer) apply(ctx context.Context, seen *model.Claim, c change) (bool, error) {
	c.ResourceVersion = seen.ResourceVersion
	if version, _ := w.replaced.Get(seen.UID); version == c.ResourceVersion {
		return false, nil
	}
	var err error
	if w.mayPatch {
		_, err = w.api.PersistentVolumeClaims(seen.Namespace).Patch(ctx, seen.Name, types.MergePatchType, c.patch(), metav1.PatchOptions{})
	} else {
		err = w.update(ctx, seen, c)
	}
	if err == nil {
		w.replaced.Set(seen.UID, c.ResourceVersion, 10*time.Second)
	}
	return err == nil, write.Failure(err, "write claim "+seen.Key())
}

func (w *Writer) update(ctx context.Context, seen *model.Claim, c change) error {
	api := w.api.PersistentVolumeClaims(seen.Namespace)
	pvc, err := api.Get(ctx, seen.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	pvc.ResourceVersion = c.ResourceVersion
	pvc.Labels, pvc.Annotations = c.Labels.applyTo(pvc.Labels), c.Annotations.applyTo(pvc.Annotations)
	_, err = api.Update(ctx, pvc, metav1.UpdateOptions{})
	return err
}
