package relocate

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestPauseBeforeTheNextAutomaticMove(t *testing.T) {
	end := time.Unix(1e9, 0)
	ended := func(phase v1alpha1.Phase, reason, from, mark string) *v1alpha1.VolumeMove {
		return &v1alpha1.VolumeMove{
			ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{names.Automatic: mark}},
			Spec:       v1alpha1.VolumeMoveSpec{Reason: reason, From: from},
			Status:     v1alpha1.VolumeMoveStatus{Phase: phase, CompletedAt: &metav1.Time{Time: end}},
		}
	}
	const drain, follow = v1alpha1.ReasonDrain, v1alpha1.ReasonUnschedulable
	failed, followed := ended(v1alpha1.Failed, drain, "a", "true"), ended(v1alpha1.Done, follow, "b", "true")
	for name, c := range map[string]struct {
		reason string
		own    []*v1alpha1.VolumeMove
		want   time.Duration
	}{
		"a refusal":                  {drain, []*v1alpha1.VolumeMove{ended(v1alpha1.Refused, drain, "a", "true")}, 10 * time.Second},
		"a failure":                  {drain, []*v1alpha1.VolumeMove{failed}, 20 * time.Second},
		"three failures":             {drain, []*v1alpha1.VolumeMove{failed, failed, failed}, 80 * time.Second},
		"a drain that was given up":  {drain, []*v1alpha1.VolumeMove{ended(v1alpha1.Canceled, drain, "a", names.Withdrawn)}, 0},
		"following the pod again":    {follow, []*v1alpha1.VolumeMove{followed}, time.Hour},
		"a drain after following it": {drain, []*v1alpha1.VolumeMove{followed}, 0},
	} {
		if got := max(notBefore(c.reason, "a", c.own, 30*time.Second).Sub(end), 0); got != c.want {
			t.Errorf("after %s, the pause is %s, want %s", name, got, c.want)
		}
	}
}

func TestNodeIsFullOnlyForWhatItHasNotGiven(t *testing.T) {
	for name, c := range map[string]struct {
		pv, free     int64
		kubeletFails bool
		want         bool
	}{
		"it fits":                           {pv: 10, free: 10},
		"it does not":                       {pv: 10, free: 9, want: true},
		"the driver has made room":          {pv: 20},
		"kubelet is to make room and can't": {pv: 20, free: 9, kubeletFails: true, want: true},
	} {
		pvc := &corev1.PersistentVolumeClaim{Status: corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound}}
		pvc.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("20")}
		pvc.Status.Capacity = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("10")}
		if c.kubeletFails {
			pvc.Status.Conditions = []corev1.PersistentVolumeClaimCondition{{Type: corev1.PersistentVolumeClaimNodeResizeError, Message: "full"}}
		}
		s := situation{
			claim: model.ClaimOf(pvc),
			pv:    &model.Volume{Bytes: c.pv}, class: &model.Class{MovesWhenFull: true},
			report: model.Report{Space: map[string]model.FreeSpace{"": {Free: &c.free}}},
		}
		if s.full() != c.want {
			t.Errorf("%s: full is %t", name, !c.want)
		}
	}
}
