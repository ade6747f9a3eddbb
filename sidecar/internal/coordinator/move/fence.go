package move

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/replace"
)

// evict stops the workload, if its disruption budgets allow that and it can still run on the target.
func (r *run) evict(ctx context.Context) (model.MovePhase, error) {
	if err := cmp.Or(r.copy(ctx, r.parts, standBy), r.checkNodes(r.nodes()...)); err != nil {
		return "", err
	}
	pods, err := r.users(ctx)
	if err != nil {
		return "", err
	}
	for _, pod := range pods {
		if err := r.evictPod(ctx, pod, true); err != nil {
			return "", err
		}
	}
	if obstacle, err := r.Obstacle(ctx, r.Record); err != nil || obstacle != "" {
		return "", cmp.Or(err, undo(model.MoveQueued, "node %s no longer suits: %s", r.To, obstacle))
	}
	evicted := false
	for _, pod := range pods {
		err := r.evictPod(ctx, pod, false)
		if w, _ := errors.AsType[waiting](err); w.blocked && evicted {
			// Waiting would have the first pod's successor evicted over and over.
			return "", undo(model.MoveFailed, "the pods that share its claims may not all be down at once: it was %v", err)
		} else if err != nil {
			return "", err
		}
		evicted = evicted || pod.DeletionTimestamp == nil
	}
	r.Fenced = true
	return model.MoveFencing, nil
}

// users returns the pods that mount any of the volumes at its source.
func (r *run) users(ctx context.Context) (all []*corev1.Pod, err error) {
	for _, p := range r.parts {
		if p.Original == nil {
			continue
		}
		pods, err := r.Users(ctx, p.Volume)
		if err != nil {
			return nil, err
		}
		all = append(all, pods...)
	}
	slices.SortFunc(all, func(a, b *corev1.Pod) int { return cmp.Compare(a.Name, b.Name) })
	return slices.CompactFunc(all, func(a, b *corev1.Pod) bool { return a.UID == b.UID }), nil
}

func (r *run) evictPod(ctx context.Context, pod *corev1.Pod, dryRun bool) error {
	switch {
	case pod.DeletionTimestamp != nil:
		return nil
	case metav1.GetControllerOfNoCopy(pod) == nil:
		return blockedOn("you to delete pod %s, as no controller would make it again", pod.Name)
	}
	err := r.Evict(ctx, pod, dryRun)
	if apierrors.IsTooManyRequests(err) || apierrors.IsInternalError(err) || client.Rejected(err) {
		return blockedOn("the eviction of pod %s to be allowed: %v", pod.Name, err)
	}
	return client.Failure(err, "evict pod "+pod.Name)
}

// A fenceNote is what a fenced PV needs to be given back. It is on the PV, in the same write as the fence.
type fenceNote struct {
	Claim  *corev1.ObjectReference              `json:"claim"`
	Policy corev1.PersistentVolumeReclaimPolicy `json:"policy"`
}

// fenceOf reads a PV's note. One that cannot be read keeps the data.
func fenceOf(pv *corev1.PersistentVolume) fenceNote {
	var note fenceNote
	if json.Unmarshal([]byte(pv.Annotations[names.Fenced]), &note) != nil || note.Policy != corev1.PersistentVolumeReclaimDelete {
		note.Policy = corev1.PersistentVolumeReclaimRetain
	}
	return note
}

func (r *run) fenced(pv *corev1.PersistentVolume) bool {
	return r.holds(pv) && model.VolumeOf(pv).Detached
}

// fence takes the PVs from their claims, and waits until no pod has them. Kubelet reads
// a new pod's claim and PV live, so none can mount the volume once this has been seen.
func (r *run) fence(ctx context.Context) (model.MovePhase, error) {
	lost := each(r.parts, func(p part) error { return r.fencePart(ctx, p) })
	if lost != nil && !errors.As(lost, new(waiting)) {
		return "", lost
	}
	return model.MoveSyncing, cmp.Or(r.clearSources(ctx), lost)
}

func (r *run) fencePart(ctx context.Context, p part) error {
	if p.Original == nil {
		return nil
	}
	if !r.fenced(p.pv) {
		if p.pv.Annotations[names.Fenced] != "" {
			return undo(model.MoveFailed, "PV %s was given back to its claim", p.pv.Name)
		}
		note := fenceNote{Claim: p.Claim, Policy: p.pv.Spec.PersistentVolumeReclaimPolicy}
		metav1.SetMetaDataAnnotation(&p.pv.ObjectMeta, names.Fenced, string(client.Patch(note)))
		replace.Detach(p.pv, r.Namespace, r.Name())
		if err := r.update(ctx, p.pv); err != nil {
			return err
		}
	}
	if p.claim.Status.Phase == corev1.ClaimLost {
		return nil
	}
	// The scheduler holds the claim's pods once it is Lost, and a write to it has Kubernetes notice at once.
	nudge := client.Fields{names.Nudged: time.Now().UTC().Format(time.RFC3339Nano)}
	return cmp.Or(r.Annotate(ctx, p.Claim, nudge), waitFor("claim %s to be Lost", p.Claim.Name))
}

// clearSources returns nil once no pod is at a source. One that the scheduler sent there just before the fence is evicted too.
func (r *run) clearSources(ctx context.Context) error {
	pods, err := r.users(ctx)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		patience := startGraces*r.Grace + time.Duration(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0))*time.Second
		if r.timers.Left(timer{r.Name(), "stop " + string(pod.UID)}, patience) <= 0 && !r.committed() {
			return undo(model.MoveFailed, "pod %s did not stop", pod.Name)
		}
		err = cmp.Or(r.evictPod(ctx, pod, false), err, waitFor("pod %s to stop", pod.Name))
	}
	return err
}

// release gives a PV back to its claim if it is fenced, and removes the move's marks.
func (m *machine) release(ctx context.Context, pv *corev1.PersistentVolume) error {
	if note := fenceOf(pv); note.Claim != nil {
		if err := m.unfence(ctx, pv, note); err != nil {
			return err
		}
	}
	delete(pv.Annotations, names.MovedBy)
	delete(pv.Annotations, names.Fenced)
	return m.update(ctx, pv)
}

// unfence restores the reclaim policy only once the PV is no longer Released, or its node would delete the volume.
func (m *machine) unfence(ctx context.Context, pv *corev1.PersistentVolume, note fenceNote) error {
	if model.VolumeOf(pv).Detached {
		if pv.DeletionTimestamp != nil {
			return waitFor("PV %s, which was deleted, to go", pv.Name)
		}
		pv.Spec.ClaimRef, pv.Spec.PersistentVolumeReclaimPolicy = note.Claim, corev1.PersistentVolumeReclaimRetain
		if err := m.update(ctx, pv); err != nil {
			return err
		}
	}
	if model.VolumeOf(pv).ClaimUID != note.Claim.UID {
		return nil // Someone has given it to another claim, and the policy is theirs to choose.
	}
	claim, err := m.PVC(ctx, note.Claim)
	if claim != nil {
		err = m.awaitBound(ctx, claim, pv, claim.Annotations[names.SelectedNode])
	}
	if err == nil {
		pv.Spec.PersistentVolumeReclaimPolicy = note.Policy
	}
	return err
}

func (m *machine) awaitBound(ctx context.Context, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume, node string) error {
	if bound, err := m.Rebind(ctx, claim, pv, node); !bound || pv.Status.Phase != corev1.VolumeBound {
		return cmp.Or(err, waitFor("claim %s to be bound", claim.Name))
	}
	return nil
}
