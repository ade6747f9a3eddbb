package replace

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	dataKey = "pv.json"
	// stepTimeout is how long Kubernetes gets for each of its steps. Its PV controller resyncs every 15s.
	stepTimeout = time.Minute
)

// A Replacer replaces the PVs that are to point to one node, and waits for each. It notes the new PV in a ConfigMap.
type Replacer struct {
	client.Live
	// Namespace holds the ConfigMaps.
	Namespace, Driver, Node string
}

func (r Replacer) steps() Steps {
	return Steps{PVs: r.API.PersistentVolumes(), Claims: r.Live, Namespace: r.Namespace}
}

func (r Replacer) labels() labels.Set {
	return labels.Set{names.DriverLabel: r.Driver, names.Replacement: names.Route(r.Node)}
}

// Unfinished returns the new PVs of replacements that were interrupted after their first
// write to the old PV. One that was interrupted sooner has changed nothing, and can start over.
func (r Replacer) Unfinished(ctx context.Context) (pvs []*corev1.PersistentVolume, err error) {
	list, err := r.API.ConfigMaps(r.Namespace).List(ctx, metav1.ListOptions{LabelSelector: r.labels().String()})
	if err != nil {
		return nil, fmt.Errorf("list unfinished replacements: %w", err)
	}
	for _, note := range list.Items {
		next := &corev1.PersistentVolume{}
		if err := json.Unmarshal([]byte(note.Data[dataKey]), next); err != nil || next.Spec.CSI == nil {
			return nil, fmt.Errorf("ConfigMap %s/%s does not hold a PV", note.Namespace, note.Name)
		}
		old, err := r.PV(ctx, next.Name)
		if err != nil {
			return nil, err
		}
		if old == nil || old.UID != replaced(next) || detached(old) {
			pvs = append(pvs, next)
		}
	}
	return pvs, nil
}

func replaced(next *corev1.PersistentVolume) types.UID {
	return types.UID(next.Annotations[names.Replaces])
}

func detached(pv *corev1.PersistentVolume) bool {
	return pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.Name == names.ReplacementName(pv.Name)
}

// Replace replaces the PV with this name and UID by what successor makes of it.
func (r Replacer) Replace(ctx context.Context, name string, uid types.UID, successor func(old *corev1.PersistentVolume) *corev1.PersistentVolume) error {
	var next *corev1.PersistentVolume
	err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		old, err := r.PV(ctx, name)
		if err != nil {
			return err
		}
		if old == nil || old.UID != uid || model.VolumeOf(old).Detached {
			return fmt.Errorf("PV %s has changed since the plan was made; run the command again", name)
		}
		next = successor(old)
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, names.Replaces, string(uid))
		if err := r.store(ctx, next); err != nil {
			return err
		}
		return r.detach(ctx, old)
	})
	if err != nil {
		return err
	}
	return r.Finish(ctx, next)
}

func (r Replacer) store(ctx context.Context, next *corev1.PersistentVolume) error {
	data, _ := json.Marshal(next) // Plain API types always encode.
	note := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: names.ReplacementName(next.Name), Labels: r.labels()}, Data: map[string]string{dataKey: string(data)},
	}
	_, err := r.API.ConfigMaps(r.Namespace).Create(ctx, note, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		_, err = r.API.ConfigMaps(r.Namespace).Update(ctx, note, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("store the new PV in ConfigMap %s/%s: %w", r.Namespace, note.Name, err)
	}
	return nil
}

// detach retains the old PV, which may outlast an interrupted command, and takes it from its claim.
func (r Replacer) detach(ctx context.Context, old *corev1.PersistentVolume) error {
	claim, err := r.claimOf(ctx, old)
	if err != nil {
		return err
	}
	old.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	for !detached(old) {
		if _, err := r.steps().Remove(ctx, old, claim); err != nil {
			return err
		}
		claim = nil // It has been marked.
	}
	return nil
}

// Finish takes a replacement from wherever it stopped to its end.
func (r Replacer) Finish(ctx context.Context, next *corev1.PersistentVolume) error {
	current, err := r.removeOld(ctx, next)
	switch {
	case err != nil:
		return err
	case current == nil:
		err = r.Create(ctx, next)
	case replaced(current) != replaced(next):
		return fmt.Errorf("someone else has made PV %s again; if that is right, delete ConfigMap %s/%s", next.Name, r.Namespace, names.ReplacementName(next.Name))
	default:
		err = r.rebind(ctx, next)
	}
	if err != nil {
		return err
	}
	return client.Failure(r.API.ConfigMaps(r.Namespace).Delete(ctx, names.ReplacementName(next.Name), metav1.DeleteOptions{}), "delete the ConfigMap of PV "+next.Name)
}

// removeOld deletes the old PV, and returns what has its name afterwards.
func (r Replacer) removeOld(ctx context.Context, next *corev1.PersistentVolume) (current *corev1.PersistentVolume, err error) {
	err = await(ctx, func(ctx context.Context) (gone bool, err error) {
		for wrote := true; wrote; {
			current, err = r.PV(ctx, next.Name)
			if current == nil || current.UID != replaced(next) {
				return true, err
			}
			if wrote, err = r.steps().Remove(ctx, current, nil); err != nil && !apierrors.IsConflict(err) {
				return false, err
			}
		}
		return false, nil
	})
	if wait.Interrupted(err) && current != nil {
		err = fmt.Errorf("the old PV %s is still held by %v; run the command again once it has gone", next.Name, current.Finalizers)
	}
	return current, err
}

// Create writes a PV, and sees to it that a claim which was bound to its name is bound again.
func (r Replacer) Create(ctx context.Context, next *corev1.PersistentVolume) error {
	claim, err := r.claimOf(ctx, next)
	if err != nil {
		return err
	}
	// Kubernetes would release it at once, and a replacement must never be what deletes data.
	next = next.DeepCopy()
	if claim == nil || claim.DeletionTimestamp != nil {
		next.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	}
	if err := r.steps().Create(ctx, next); err != nil {
		return err
	}
	return r.rebind(ctx, next)
}

// claimOf returns the claim that a PV refers to by its UID, or nil.
func (r Replacer) claimOf(ctx context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolumeClaim, error) {
	ref := pv.Spec.ClaimRef
	if ref == nil || ref.UID == "" {
		return nil, nil
	}
	return r.PVC(ctx, ref)
}

// rebind waits until the PV's claim is Bound, or gone.
func (r Replacer) rebind(ctx context.Context, pv *corev1.PersistentVolume) error {
	err := await(ctx, func(ctx context.Context) (bool, error) {
		claim, err := r.claimOf(ctx, pv)
		if claim == nil {
			return true, err
		}
		return r.steps().Settle(ctx, claim, pv, r.Node)
	})
	if err != nil {
		return fmt.Errorf("bind claim %s/%s to the new PV: %w", pv.Spec.ClaimRef.Namespace, pv.Spec.ClaimRef.Name, err)
	}
	return nil
}

func await(ctx context.Context, done wait.ConditionWithContextFunc) error {
	return wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, stepTimeout, true, done)
}
