package client

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// maxGang bounds a gang's annotation, in bytes. Each member carries the whole
// list, so what a gang stores grows with the square of its size.
const maxGang = 32 << 10

// A Throttle decides whether it is this process's turn to write a claim.
type Throttle interface {
	// Admit returns a loop.Later until it is.
	Admit(*model.Claim) error
	// Landed is told of each admitted write that took effect.
	Landed()
}

// A Writer assigns, routes and reschedules claims. Its methods return a loop.Later for a
// write that has to wait, because it keeps being refused or undone.
type Writer struct {
	// Throttle is nil unless the process may be a standby.
	Throttle Throttle

	api      typedcorev1.CoreV1Interface
	events   *events.Recorder
	mayPatch bool
	// replaced holds versions that we have overwritten, and that a cache may still show.
	replaced *utilcache.Expiring
	// refusals paces a kind of write that an object is not allowed, and repeats the very same one.
	refusals, repeats *loop.Damper
}

// errUndone marks a write that the API server accepted, and did not store.
var errUndone = errors.New("it accepted the write, but admission undid it")

// NewWriter returns a writer. Without the patch verb, which external-provisioner's
// RBAC lacks for claims, each write takes a read and an update.
func NewWriter(api typedcorev1.CoreV1Interface, recorder *events.Recorder, mayPatch bool) *Writer {
	return &Writer{
		api: api, events: recorder, mayPatch: mayPatch, replaced: utilcache.NewExpiring(),
		refusals: loop.NewDamper(1, 5*time.Minute), repeats: loop.NewDamper(4, 30*time.Second),
	}
}

// Route sets the claim's route and gang. Empty ones are removed.
func (w *Writer) Route(ctx context.Context, seen *model.Claim, route string, gang []string) (bool, error) {
	klog.FromContext(ctx).V(4).Info("Routing", "pvc", seen.Key(), "route", route, "gang", gang)
	return w.apply(ctx, seen, routing(route, w.listOf(seen, gang)))
}

// Assign selects a node for the claim and routes it there.
func (w *Writer) Assign(ctx context.Context, seen *model.Claim, node string, gang []string) (bool, error) {
	klog.FromContext(ctx).V(4).Info("Assigning", "pvc", seen.Key(), "node", node, "gang", gang)
	c := routing(names.Route(node), w.listOf(seen, gang))
	c.Annotations[names.SelectedNode] = &node
	return w.apply(ctx, seen, c)
}

// AssignToSource assigns the claim to the node that holds a source, and says so.
func (w *Writer) AssignToSource(ctx context.Context, seen *model.Claim, source model.Source, node string, gang []string) (bool, error) {
	assigned, err := w.Assign(ctx, seen, node, gang)
	if assigned {
		w.events.Normal(seen.Subject(), names.MovedToSource, "Moved from node %s to node %s, which holds %s.", seen.Selected, node, source)
	}
	return assigned, err
}

// QueueMove asks for a pending claim's volume to be made elsewhere and moved to its selected node, which is not sent the claim.
func (w *Writer) QueueMove(ctx context.Context, seen *model.Claim) (bool, error) {
	c := routing("", "")
	c.Annotations[names.MoveStatus] = new(string(Patch(model.MoveStatus{Phase: v1alpha1.Queued, To: seen.Selected})))
	return w.apply(ctx, seen, c)
}

// Reschedule takes the claim from its node, so that another can be chosen. The
// annotation must go altogether: an empty one keeps the pod off every node.
func (w *Writer) Reschedule(ctx context.Context, seen *model.Claim) (bool, error) {
	return w.apply(ctx, seen, rescheduling())
}

// RescheduleFailed is Reschedule for a claim that kept failing on its node, which it notes on the claim.
func (w *Writer) RescheduleFailed(ctx context.Context, seen *model.Claim) (bool, error) {
	c := rescheduling()
	if !slices.Contains(seen.FailedOn, seen.Selected) {
		c.Annotations[names.FailedOn] = new(strings.Join(append(slices.Clip(seen.FailedOn), seen.Selected), " "))
	}
	return w.apply(ctx, seen, c)
}

// Nudge changes the claim in a way that means nothing, which has the scheduler look at its pods again.
func (w *Writer) Nudge(ctx context.Context, seen *model.Claim) (bool, error) {
	klog.FromContext(ctx).V(2).Info("Waking the scheduler", "pvc", seen.Key())
	nudged, err := w.send(ctx, seen, change{Annotations: edits{names.Nudged: new(time.Now().UTC().Format(time.RFC3339))}})
	return nudged, Failure(err, "write claim "+seen.Key())
}

// RouteVolume sets a PV's route. An empty one is removed.
func (w *Writer) RouteVolume(ctx context.Context, seen *model.Volume, route string) (bool, error) {
	klog.FromContext(ctx).V(4).Info("Routing", "pv", seen.Name, "route", route)
	c := change{ResourceVersion: seen.ResourceVersion, Labels: edits{names.RouteLabel: orRemove(route)}}
	err := w.paced(seen.UID, "", c, func() (metav1.Object, error) {
		return w.api.PersistentVolumes().Patch(ctx, seen.Name, types.MergePatchType, c.patch(), metav1.PatchOptions{})
	})
	return err == nil, Failure(err, "write PV "+seen.Name)
}

// listOf returns a gang's annotation, or "" and a warning if it is too large to have one.
func (w *Writer) listOf(member *model.Claim, gang []string) string {
	list := strings.Join(gang, ",")
	if len(list) <= maxGang && len(gang) <= model.MaxGang {
		return list
	}
	w.events.WarnOnce(member.Subject(), names.TooManyClaims,
		"The %d claims that are mounted together, whose names take %d bytes, are over the limit of %d claims or %d bytes. Their volumes are made one by one, "+
			"so some may be left on a node that has no room for the rest. Use fewer claims or shorter names.", len(gang), len(list), model.MaxGang, maxGang)
	return ""
}

// apply makes a change that the claim cannot do without.
func (w *Writer) apply(ctx context.Context, seen *model.Claim, c change) (bool, error) {
	landed, err := w.send(ctx, seen, c)
	if refused(err) && w.events.First(seen.Subject(), "write refused") {
		w.events.Warn(seen.Subject(), names.RoutingRefused,
			"The claim waits, as the API server refuses to change its node: %v. Allow writes to label %s and annotations %s and %s; it will be tried again.",
			err, names.RouteLabel, names.SelectedNode, names.Gang)
	}
	return landed, Failure(err, "write claim "+seen.Key())
}

func refused(err error) bool { return Rejected(err) || errors.Is(err, errUndone) }

func (w *Writer) send(ctx context.Context, seen *model.Claim, c change) (landed bool, err error) {
	c.ResourceVersion = seen.ResourceVersion
	if version, _ := w.replaced.Get(seen.UID); version == c.ResourceVersion {
		return false, nil
	}
	if w.Throttle != nil {
		if err := w.Throttle.Admit(seen); err != nil {
			return false, err
		}
	}
	err = w.paced(seen.UID, seen.Selected, c, func() (metav1.Object, error) { return w.writeClaim(ctx, seen, c) })
	if err != nil {
		return false, err
	}
	w.replaced.Set(seen.UID, c.ResourceVersion, 10*time.Second)
	if w.Throttle != nil {
		w.Throttle.Landed()
	}
	return true, nil
}

func (w *Writer) writeClaim(ctx context.Context, seen *model.Claim, c change) (metav1.Object, error) {
	api := w.api.PersistentVolumeClaims(seen.Namespace)
	if w.mayPatch {
		return api.Patch(ctx, seen.Name, types.MergePatchType, c.patch(), metav1.PatchOptions{})
	}
	pvc, err := api.Get(ctx, seen.Name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	pvc.ResourceVersion = c.ResourceVersion
	pvc.Labels = c.Labels.applyTo(pvc.Labels)
	pvc.Annotations = c.Annotations.applyTo(pvc.Annotations)
	return api.Update(ctx, pvc, metav1.UpdateOptions{})
}

// paced makes a change to an object that selects node, unless it is too soon, and checks that it took effect.
func (w *Writer) paced(uid types.UID, node string, c change, write func() (metav1.Object, error)) error {
	kind := [...]string{string(uid), c.kind()}
	if err := w.refusals.Check(kind); err != nil {
		return err
	}
	same := [...]string{string(uid), node, c.content()}
	if err := w.repeats.Check(same); err != nil {
		return err
	}
	stored, err := write()
	if err == nil && !c.shownBy(stored) {
		err = errUndone
	}
	switch {
	case refused(err):
		w.refusals.Count(kind)
	case err == nil, apierrors.IsConflict(err):
		w.refusals.Forget(kind)
		w.repeats.Count(same)
	}
	return err
}

// Bind gives a claim the PV that is reserved for its name, and reports whether the two suit each other. Kubernetes does that by itself
// only while the claim asks for no more space and no other attributes. It serves both changes once the claim is bound.
func (w *Writer) Bind(ctx context.Context, seen *model.Claim, reserved *model.Volume) (suits bool, err error) {
	live := Live{API: w.api}
	pvc, err := live.PVC(ctx, seen.Subject())
	if pvc == nil || pvc.Spec.VolumeName != "" {
		return true, err
	}
	pv, err := live.PV(ctx, reserved.Name)
	if pv == nil || !storagehelpers.IsVolumeBoundToClaim(pv, pvc) {
		return true, err
	}
	if storagehelpers.CheckVolumeModeMismatches(&pvc.Spec, &pv.Spec) || !storagehelpers.CheckAccessModes(pvc, pv) {
		return false, nil
	}
	patch := Fields{"metadata": Fields{"resourceVersion": pvc.ResourceVersion}, "spec": Fields{"volumeName": pv.Name}}
	err = Merge(ctx, w.api.PersistentVolumeClaims(pvc.Namespace), pvc.Name, patch)
	return true, Failure(err, "bind claim "+seen.Key())
}

// MarkBound notes on a PV that it has been bound, and so did not come from a backup.
func (w *Writer) MarkBound(ctx context.Context, seen *model.Volume) error {
	patch := Fields{"metadata": Fields{"uid": seen.UID, "annotations": Fields{names.WasBound: seen.UID}}}
	err := Merge(ctx, w.api.PersistentVolumes(), seen.Name, patch)
	return Failure(err, "write PV "+seen.Name)
}
