package model

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestOnlyAProvisionersOwnPVIsOriginal(t *testing.T) {
	created := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	for name, c := range map[string]struct {
		manager  string
		age      time.Duration
		wasBound string
		want     bool
	}{
		"ours":                                 {manager: "csi-node-provisioner", want: true},
		"external-provisioner's":               {manager: "csi-provisioner", want: true},
		"applied from a backup":                {manager: "kubectl-client-side-apply"},
		"restored with its old managed fields": {manager: "csi-provisioner", age: time.Hour},
		"restored, and seen bound since":       {manager: "velero", wasBound: "uid", want: true},
		"restored with another object's mark":  {manager: "velero", wasBound: "earlier-uid"},
	} {
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{
			UID: "uid", CreationTimestamp: metav1.NewTime(created), Annotations: map[string]string{names.WasBound: c.wasBound},
			ManagedFields: []metav1.ManagedFieldsEntry{{
				Manager: c.manager, Time: new(metav1.NewTime(created.Add(-c.age))), FieldsV1: metav1.NewFieldsV1(`{"f:spec":{"f:csi":{"f:volumeHandle":{}}}}`),
			}},
		}}
		if got := VolumeOf(pv).Original; got != c.want {
			t.Errorf("%s: Original is %t", name, got)
		}
	}
}
