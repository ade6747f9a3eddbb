package chaos

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const maxWorkloads = 16

// A claim is what the test knows about a PVC, even after that is gone.
type claim struct {
	name, volume string
	class        class
	bytes        int64
	selected     string
	attributes   string
	source       *claim
	// mates are the claims of its pod, itself included.
	mates           []*claim
	cloned, deleted bool
	// moved says that a move of it, or of one of its mates, has been asked for, or may be by a drain.
	moved bool
	// written holds the directory that got the payload, by node.
	written map[*node]string
}

// A workload is claims that come and go together, and their pod if they need one.
type workload struct {
	pod    string
	claims []*claim
}

// work does one thing that a user might.
func (w *world) work() {
	ordinary := []class{lateClass, lateClass, retainClass, expendableClass, expendableClass}
	switch roll := w.workDice.IntN(26); {
	case len(w.workloads) > maxWorkloads, roll == 0 && len(w.workloads) > 0:
		w.remove(w.workDice.IntN(len(w.workloads)))
	case roll == 1 && len(w.workloads) > 0:
		w.remove(len(w.workloads) - 1) // The newest is likely to be pending.
	case roll <= 3:
		w.add(&claim{class: pick(w.workDice, ordinary)})
	case roll <= 5:
		claims := make([]*claim, 2+w.workDice.IntN(2))
		for i := range claims {
			claims[i] = &claim{class: pick(w.workDice, ordinary)}
		}
		w.add(claims...)
	case roll == 6:
		w.add(&claim{class: immediateClass})
	case roll == 7:
		w.add(&claim{class: scarceClass})
	case roll == 8 && w.config.StableIDs:
		w.add(&claim{class: pick(w.workDice, []class{copiesClass, copiesClass, keptCopiesClass})})
	case roll <= 11:
		w.withBound(w.clone)
	case roll <= 13:
		w.withBound(w.expand)
	case roll <= 15 && cluster.AtLeast("1.34"):
		w.withBound(w.modify)
	case roll <= 19:
		w.withBound(w.move)
	case roll <= 22:
		w.add(&claim{class: followingClass})
	default:
		w.startDrain()
	}
}

// withBound acts on a claim that holds its payload and has room to grow or be copied.
func (w *world) withBound(do func(*claim)) {
	roll := w.workDice.Int()
	bound := slices.DeleteFunc(slices.Clone(w.claims), func(c *claim) bool {
		return c.deleted || len(c.written) == 0 || c.written[w.lost] != "" || c.class.everyNode || c.class.pool != ""
	})
	if len(bound) > 0 {
		do(bound[roll%len(bound)])
	}
}

func (w *world) clone(source *claim) {
	source.cloned = true
	w.add(&claim{class: source.class, bytes: source.bytes, source: source})
}

func (w *world) expand(c *claim) {
	if c.cloned {
		return // It would outgrow a clone that is still pending.
	}
	if w.patch(c, `{"spec":{"resources":{"requests":{"storage":"%d"}}}}`, c.bytes+mib) {
		c.bytes += mib
	}
}

func (w *world) modify(c *claim) {
	if class := pick(w.workDice, attributesClasses); w.patch(c, `{"spec":{"volumeAttributesClassName":"%s-%s"}}`, w.name, class) {
		c.attributes = class
	}
}

// patch reports whether it was accepted: the spec of a claim that is Lost in a move cannot be changed.
func (w *world) patch(c *claim, format string, args ...any) (accepted bool) {
	patch := fmt.Appendf(nil, format, args...)
	w.note("patch %s with %s", c.name, patch)
	w.insist("patch "+c.name, func(ctx context.Context) error {
		_, err := w.api.PersistentVolumeClaims(w.name).Patch(ctx, c.name, types.MergePatchType, patch, metav1.PatchOptions{})
		if accepted = err == nil; c.moved && (apierrors.IsInvalid(err) || apierrors.IsForbidden(err)) {
			return nil
		}
		return unlessGone(err)
	})
	return accepted
}

func (w *world) nextClaimName() string { return fmt.Sprint("claim-", len(w.claims)) }

func (w *world) add(claims ...*claim) {
	pvcs := w.api.PersistentVolumeClaims(w.name)
	for _, c := range claims {
		c.name, c.bytes, c.mates, c.written = w.nextClaimName(), cmp.Or(c.bytes, mib), claims, map[*node]string{}
		c.moved = c.class == followingClass
		w.claims = append(w.claims, c)
		create(w, pvcs.Create, w.pvc(c))
		w.insist("read "+c.name, func(ctx context.Context) error {
			pvc, err := pvcs.Get(ctx, c.name, metav1.GetOptions{})
			if err == nil {
				c.volume = "pvc-" + string(pvc.UID)
			}
			return err
		})
		w.note("add %s", c)
	}
	l := workload{claims: claims}
	if !claims[0].class.immediate {
		l.pod = "pod-of-" + claims[0].name
		create(w, w.api.Pods(w.name).Create, w.pod(l))
	}
	w.workloads = append(w.workloads, l)
}

func (w *world) remove(i int) {
	l := w.workloads[i]
	w.workloads = slices.Delete(w.workloads, i, i+1)
	if l.pod != "" {
		w.delete(w.api.Pods(w.name).Delete, l.pod)
	}
	for _, c := range l.claims {
		c.deleted = true
		w.note("delete %s", c)
		w.delete(w.api.PersistentVolumeClaims(w.name).Delete, c.name)
	}
}

func (w *world) pvc(c *claim) *corev1.PersistentVolumeClaim {
	pvc := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: c.name, Annotations: map[string]string{}},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: new(w.name + "-" + c.class.name),
			AccessModes:      []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{
				Requests: corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(c.bytes, resource.BinarySI)},
			},
		},
	}
	if c.selected != "" {
		pvc.Annotations["volume.kubernetes.io/selected-node"] = c.selected
	}
	if c.class.everyNode {
		pvc.Annotations[domain+"/every-node"] = "true"
	}
	if c.source != nil {
		pvc.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: c.source.name}
	}
	return pvc
}

func (w *world) pod(l workload) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: l.pod, Labels: map[string]string{classLabel: l.claims[0].class.name}, OwnerReferences: []metav1.OwnerReference{
			{APIVersion: "chaos.example.com/v1", Kind: "Workload", Name: l.pod, UID: "tended", Controller: new(true)},
		}},
		Spec: corev1.PodSpec{
			NodeSelector:                  map[string]string{seedLabel: w.name},
			TerminationGracePeriodSeconds: new(int64(0)), // No kubelet would confirm that it has stopped.
			Containers:                    []corev1.Container{{Name: "main", Image: "never-pulled"}},
		},
	}
	for _, c := range l.claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: c.name, VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: c.name},
		}})
	}
	return pod
}

func (c *claim) String() string {
	text := fmt.Sprintf("%s (class %s, volume %s", c.name, c.class.name, c.volume)
	if c.source != nil {
		text += ", clone of " + c.source.name
	}
	if len(c.mates) > 1 {
		text += fmt.Sprintf(", one of %d from %s", len(c.mates), c.mates[0].name)
	}
	return text + ")"
}
