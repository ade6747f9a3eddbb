// Package replace makes a PV again under its own name. A PV's source and affinity
// cannot be changed, nor a claim's volumeName, but this way the claim stays as it is.
//
// The caller stores the whole new PV before the old one is touched, so that the work can always be finished.
// A move has it in its status, and a Replacer in a ConfigMap.
package replace

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// protectionFinalizer is Kubernetes' own, which keeps a PV while it is bound.
const protectionFinalizer = "kubernetes.io/pv-protection"

// Claims writes claims.
type Claims interface {
	Annotate(context.Context, *corev1.ObjectReference, client.Fields) error
	EditStatus(context.Context, *corev1.ObjectReference, func(*corev1.PersistentVolumeClaim)) error
}

// Steps are those of a replacement. Each makes one write, which fails if what it was decided on has changed.
type Steps struct {
	PVs    client.Store[corev1.PersistentVolume]
	Claims Claims
	// Namespace is our own.
	Namespace string
}

// Holders returns the finalizers of other controllers on a PV.
func Holders(pv *corev1.PersistentVolume) []string {
	return slices.DeleteFunc(slices.Clone(pv.Finalizers), func(f string) bool { return f == names.VolumeFinalizer || f == protectionFinalizer })
}

// Obstacle returns a finalizer that may keep a PV for good, or "". external-attacher's goes once no pod has the volume.
func Obstacle(pv *corev1.PersistentVolume) string {
	for _, finalizer := range Holders(pv) {
		if !strings.HasPrefix(finalizer, "external-attacher/") {
			return finalizer
		}
	}
	return ""
}

// Remove takes the old PV of a claim, which may be nil, one step towards being gone. It reports whether it has
// written something. If not, only the PV's Holders are left. The reclaim policy stays the owner's throughout.
func (s Steps) Remove(ctx context.Context, old *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) (wrote bool, err error) {
	switch holders := Holders(old); {
	case claim != nil && claim.Annotations[names.Replacing] == "":
		return true, s.Claims.Annotate(ctx, refTo(claim), client.Fields{names.Replacing: claim.Status.Capacity.Storage().String()})
	case !model.VolumeOf(old).Detached:
		// Kubelet mounts no such PV, and no node deletes its volume.
		old.Spec.ClaimRef = &corev1.ObjectReference{Namespace: s.Namespace, Name: names.ReplacementName(old.Name), UID: old.UID}
		return true, client.UpdatePV(ctx, s.PVs, old)
	case old.DeletionTimestamp == nil:
		return true, client.DeletePV(ctx, s.PVs, old)
	case len(holders) < len(old.Finalizers):
		old.Finalizers = holders
		if err := client.UpdatePV(ctx, s.PVs, old); !apierrors.IsNotFound(err) {
			return true, err
		}
		return true, nil
	}
	return false, nil
}

// Create writes the new PV, with the finalizer that its reclaim policy calls for.
func (s Steps) Create(ctx context.Context, next *corev1.PersistentVolume) error {
	next = next.DeepCopy()
	next.UID = ""
	next.Finalizers = nil
	if v := model.VolumeOf(next); v.Deletable && v.Provisioned && !v.Fenced {
		next.Finalizers = []string{names.VolumeFinalizer}
	}
	if _, err := s.PVs.Create(ctx, next, metav1.CreateOptions{}); err != nil {
		return fmt.Errorf("create PV %s: %w", next.Name, err)
	}
	return nil
}

// Settle takes a claim one step towards its new PV on a node, and reports whether it is there.
func (s Steps) Settle(ctx context.Context, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume, node string) (settled bool, err error) {
	if claim.Status.Phase != corev1.ClaimBound {
		// Any write has Kubernetes look at the claim at once, and not at its next resync.
		return false, s.Claims.Annotate(ctx, refTo(claim), client.Fields{names.Nudged: time.Now().UTC().Format(time.RFC3339)})
	}
	repaired := claim.DeepCopy()
	repair(repaired, pv)
	if !equality.Semantic.DeepEqual(repaired.Status, claim.Status) {
		return false, s.Claims.EditStatus(ctx, refTo(claim), func(claim *corev1.PersistentVolumeClaim) { repair(claim, pv) })
	}
	annotations := client.Fields{}
	if selected := claim.Annotations[names.SelectedNode]; selected != "" && selected != node {
		annotations[names.SelectedNode] = node
	}
	if claim.Annotations[names.Replacing] != "" {
		annotations[names.Replacing] = nil
	}
	if len(annotations) == 0 {
		return true, nil
	}
	err = s.Claims.Annotate(ctx, refTo(claim), annotations)
	return err == nil, err
}

// repair makes a claim's status fit its new PV. That includes undoing what a moment of being Lost has done to it.
func repair(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
	claim.Status.CurrentVolumeAttributesClassName = pv.Spec.VolumeAttributesClassName
	size := *pv.Spec.Capacity.Storage()
	resize := claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
	awaitsKubelet := strings.HasPrefix(string(resize), "NodeResize") || hasCondition(claim, corev1.PersistentVolumeClaimFileSystemResizePending)
	resizing := awaitsKubelet || resize != "" || hasCondition(claim, corev1.PersistentVolumeClaimResizing)
	if !resizing {
		claim.Status.Capacity = corev1.ResourceList{corev1.ResourceStorage: size}
	}
	if !awaitsKubelet || claim.Status.Capacity.Storage().Cmp(size) < 0 {
		return
	}
	// Kubelet finishes a resize only while the status shows less than the PV has.
	before, err := resource.ParseQuantity(claim.Annotations[names.Replacing])
	if err != nil || before.Sign() <= 0 || before.Cmp(size) >= 0 {
		before = *resource.NewQuantity(size.Value()-1, resource.BinarySI)
	}
	claim.Status.Capacity = corev1.ResourceList{corev1.ResourceStorage: before}
}

func hasCondition(claim *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType) bool {
	return slices.ContainsFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool { return c.Type == kind })
}

func refTo(claim *corev1.PersistentVolumeClaim) *corev1.ObjectReference {
	return model.ClaimRef(claim.Namespace, claim.Name, claim.UID)
}
