package chaos

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

// checkExplanations is for a world in which all that will end has ended.
// So a pod that has no node never gets one, and nothing stands in the way of one that has.
func (in *inspection) checkExplanations() {
	inspector, err := inspect.New(in.plane.Config)
	must(in.t, err)
	var pods *corev1.PodList
	in.insist("list pods", func(ctx context.Context) (err error) {
		pods, err = in.api.Pods(in.name).List(ctx, metav1.ListOptions{})
		return err
	})
	well := 0
	for _, l := range in.workloads {
		i := slices.IndexFunc(pods.Items, func(pod corev1.Pod) bool { return pod.Name == l.pod })
		if i < 0 {
			continue
		}
		pod := pods.Items[i]
		placed := pod.Spec.NodeName != ""
		if placed {
			well++
		}
		// Each explanation reads the whole cluster, so a few stand for those that are well.
		if placed && (well > 3 || !in.whole(l)) {
			continue
		}
		var e inspect.Explanation
		in.insist("explain a pod", func(ctx context.Context) (err error) {
			if e, err = inspector.ExplainPod(ctx, in.name, l.pod); apierrors.IsNotFound(err) {
				e.Stuck, err = !placed, nil
			}
			return err
		})
		askedTooMuch := e.Reason == "MoveRefused" || e.Reason == "MoveFailed"
		if e.Stuck == placed && !askedTooMuch {
			in.report(l.claims[0], "has a pod on node %q, of which explain says %s: %s", pod.Spec.NodeName, e.Reason, e.Cause)
		}
	}
}

// whole workloads have all of their claims and volumes, and no resize that these kubelets will never finish.
func (in *inspection) whole(l workload) bool {
	for _, c := range l.claims {
		if pvc := in.pvcs[c.name]; c.deleted || pvc == nil || pvc.Status.Phase != corev1.ClaimBound || in.stranded(c) || awaitsKubelet(pvc) {
			return false
		}
	}
	return true
}

func awaitsKubelet(pvc *corev1.PersistentVolumeClaim) bool {
	return slices.ContainsFunc(pvc.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return c.Type == corev1.PersistentVolumeClaimFileSystemResizePending
	})
}
