package modify

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestNextTarget(t *testing.T) {
	const inProgress, infeasible = corev1.PersistentVolumeClaimModifyVolumeInProgress, corev1.PersistentVolumeClaimModifyVolumeInfeasible
	for name, c := range map[string]struct {
		wanted   string
		status   corev1.PersistentVolumeClaimModifyVolumeStatus
		answered bool
		target   string
		resumed  bool
	}{
		"a first change":                           {wanted: "new", target: "new"},
		"one in doubt is finished first":           {wanted: "new", status: inProgress, target: "old", resumed: true},
		"one that failed for good gives way":       {wanted: "new", status: inProgress, answered: true, target: "new"},
		"an infeasible one gives way":              {wanted: "new", status: infeasible, target: "new"},
		"an infeasible one can be called off":      {status: infeasible, answered: true},
		"one in progress outlasts an emptied spec": {status: inProgress, answered: true, target: "old", resumed: true},
	} {
		pvc := &corev1.PersistentVolumeClaim{}
		pvc.Spec.VolumeAttributesClassName = &c.wanted
		if c.status != "" {
			pvc.Status.ModifyVolumeStatus = &corev1.ModifyVolumeStatus{Status: c.status, TargetVolumeAttributesClassName: "old"}
		}
		if target, resumed := nextTarget(pvc, c.answered); target != c.target || resumed != c.resumed {
			t.Errorf("%s: got %q, resumed %t; want %q, %t", name, target, resumed, c.target, c.resumed)
		}
	}
}
