package client

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// maxGang bounds a gang's annotation, in bytes. Each member carries the whole
// list, so what a gang stores grows with the square of its size.
const maxGang = 32 << 10

// A Gate decides whether it is this process's turn to write a claim.
type Gate interface {
	// Admit returns a loop.Later until it is.
	Admit(*model.Claim) error
	// Landed is told of each admitted write that took effect.
	Landed()
}

// A Writer assigns, routes and releases claims. Its methods return a loop.Later for a
// write that has to wait, because it keeps being refused or undone.
type Writer struct {
	// Gate is nil unless the process may be a standby.
	Gate Gate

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

// Move assigns the claim to the node that holds a source, and says so.
func (w *Writer) Move(ctx context.Context, seen *model.Claim, source model.Source, node string, gang []string) (bool, error) {
	moved, err := w.Assign(ctx, seen, node, gang)
	if moved {
		w.events.Normal(seen.Subject(), names.MovedToSource, "Moved from node %s to node %s, which holds %s.", seen.Selected, node, source)
	}
	return moved, err
}

// QueueMove asks for a pending claim's volume to be made elsewhere and moved to its selected node, which is not sent the claim.
func (w *Writer) QueueMove(ctx context.Context, seen *model.Claim) (bool, error) {
	c := routing("", "")
	c.Annotations[names.MoveStatus] = new(string(Patch(model.MoveStatus{Phase: model.MoveQueued, To: seen.Selected})))
	return w.apply(ctx, seen, c)
}

// Reschedule takes the claim from its node, so that another can be chosen. The
// annotation must go altogether: an empty one keeps the pod off every node.
func (w *Writer) Reschedule(ctx context.Context, seen *model.Claim) (bool, error) {
	return w.apply(ctx, seen, release())
}

// ReleaseFailed is Reschedule for a claim that kept failing on its node, which it notes on the claim.
func (w *Writer) ReleaseFailed(ctx context.Context, seen *model.Claim) (bool, error) {
	c := release()
	if !slices.Contains(seen.FailedOn, seen.Selected) {
		c.Annotations[names.FailedOn] = new(strings.Join(append(slices.Clip(seen.FailedOn), seen.Selected), " "))
	}
	released, err := w.send(ctx, seen, c)
	if refused(err) || loop.Postponed(err) > 0 {
		return w.Reschedule(ctx, seen) // The first release's admission policy does not allow the note.
	}
	return released, Failure(err, "write claim "+seen.Key())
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
	if w.Gate != nil {
		if err := w.Gate.Admit(seen); err != nil {
			return false, err
		}
	}
	api := w.api.PersistentVolumeClaims(seen.Namespace)
	err = w.paced(seen.UID, seen.Selected, c, func() (metav1.Object, error) {
		if w.mayPatch {
			return api.Patch(ctx, seen.Name, types.MergePatchType, c.patch(), metav1.PatchOptions{})
		}
		pvc, err := api.Get(ctx, seen.Name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		pvc.ResourceVersion = c.ResourceVersion
		pvc.Labels, pvc.Annotations = c.Labels.applyTo(pvc.Labels), c.Annotations.applyTo(pvc.Annotations)
		return api.Update(ctx, pvc, metav1.UpdateOptions{})
	})
	if err != nil {
		return false, err
	}
	if w.replaced.Set(seen.UID, c.ResourceVersion, 10*time.Second); w.Gate != nil {
		w.Gate.Landed()
	}
	return true, nil
}

// paced makes a change to an object that selects node, unless it is too soon, and checks that it took effect.
func (w *Writer) paced(uid types.UID, node string, c change, write func() (metav1.Object, error)) error {
	kind, same := [...]string{string(uid), c.kind()}, [...]string{string(uid), node, c.content()}
	if err := cmp.Or(w.refusals.Check(kind), w.repeats.Check(same)); err != nil {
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
