package e2e

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/inspect"
)

// A waiter is an object that has not got what it asks for, judged without the product's help.
type waiter func(*inspect.Inspector) (inspect.Explanation, error)

// checkExplanations ends every test. Whatever still waits must end by itself, or be called stuck.
func (w *world) checkExplanations() {
	if _, benchmark := w.TB.(*testing.B); benchmark || w.Failed() || w.Skipped() {
		return
	}
	inspector := must(inspect.New(w.control.Config))(w)
	var fine inspect.Explanation
	err := wait.PollUntilContextTimeout(w.ctx, time.Second, patience, true, func(context.Context) (bool, error) {
		for _, explain := range w.waiters() {
			e, err := explain(inspector)
			if apierrors.IsNotFound(err) {
				continue
			}
			if err != nil || !e.Stuck {
				fine = e
				return false, err
			}
		}
		return true, nil
	})
	if err != nil {
		w.Errorf("%s still waits, and explain calls that fine (%v): %s: %s", fine.Object, err, fine.Reason, fine.Cause)
	}
}

func (w *world) waiters() (waiters []waiter) {
	all := metav1.ListOptions{}
	var mounted []string
	for _, pod := range must(w.api.CoreV1().Pods(w.name).List(w.ctx, all))(w).Items {
		claims := claimsOf(&pod)
		if len(claims) == 0 || len(pod.Spec.SchedulingGates) > 0 {
			continue
		}
		mounted = append(mounted, claims...)
		if pod.Spec.NodeName == "" {
			waiters = append(waiters, func(i *inspect.Inspector) (inspect.Explanation, error) { return i.ExplainPod(w.ctx, w.name, pod.Name) })
		}
	}
	for _, c := range must(w.api.CoreV1().PersistentVolumeClaims(w.name).List(w.ctx, all))(w).Items {
		if claimWaits(&c, slices.Contains(mounted, c.Name) || w.needsNoPod(&c)) {
			waiters = append(waiters, func(i *inspect.Inspector) (inspect.Explanation, error) { return i.ExplainClaim(w.ctx, w.name, c.Name) })
		}
	}
	for _, v := range must(w.api.CoreV1().PersistentVolumes().List(w.ctx, all))(w).Items {
		due := v.Status.Phase == corev1.VolumeReleased && v.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
		if due && v.Spec.CSI != nil && v.Spec.CSI.Driver == w.driver {
			waiters = append(waiters, func(i *inspect.Inspector) (inspect.Explanation, error) { return i.ExplainVolume(w.ctx, v.Name) })
		}
	}
	snapshots := must(snapshotclient.NewForConfig(w.control.Config))(w)
	for _, s := range must(snapshots.VolumeSnapshots(w.name).List(w.ctx, all))(w).Items {
		if s.Status == nil || !ptr.Deref(s.Status.ReadyToUse, false) {
			waiters = append(waiters, func(i *inspect.Inspector) (inspect.Explanation, error) {
				return i.ExplainSnapshot(w.ctx, w.name, s.Name)
			})
		}
	}
	return waiters
}

func claimsOf(pod *corev1.Pod) (claims []string) {
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			claims = append(claims, v.PersistentVolumeClaim.ClaimName)
		}
	}
	return claims
}

// needsNoPod reports whether a claim asks for its volume although no pod mounts it.
func (w *world) needsNoPod(c *pvc) bool {
	if c.Annotations[selectedNode] != "" || c.Spec.VolumeName != "" {
		return true
	}
	class, err := w.api.StorageV1().StorageClasses().Get(w.ctx, ptr.Deref(c.Spec.StorageClassName, ""), metav1.GetOptions{})
	return err != nil || *class.VolumeBindingMode == storagev1.VolumeBindingImmediate
}

func claimWaits(c *pvc, wanted bool) bool {
	if c.Status.Phase != corev1.ClaimBound {
		return wanted
	}
	// These nodes have no kubelet to finish a resize.
	withKubelet := slices.ContainsFunc(c.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return c.Type == corev1.PersistentVolumeClaimFileSystemResizePending
	})
	growing := c.Status.Capacity.Storage().Cmp(*c.Spec.Resources.Requests.Storage()) < 0 && !withKubelet
	changing := c.Status.ModifyVolumeStatus != nil
	move := c.Annotations["status."+ours+"move"]
	moving := c.Annotations[ours+"move-to"] != "" && !strings.Contains(move, `"phase":"Done"`) && !strings.Contains(move, `"phase":"Canceled"`)
	return growing || changing || moving || c.DeletionTimestamp != nil
}
