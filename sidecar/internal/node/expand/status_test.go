package expand

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestNextStep(t *testing.T) {
	const (
		inProgress     = corev1.PersistentVolumeClaimControllerResizeInProgress
		nodeInfeasible = corev1.PersistentVolumeClaimNodeResizeInfeasible
	)
	for name, c := range map[string]struct {
		state            corev1.ClaimResourceStatus
		asked, allocated int64
		now              situation
		want             step
	}{
		"a first request":                         {asked: 5, want: step{size: 5}},
		"it is kubelet's turn":                    {state: corev1.PersistentVolumeClaimNodeResizePending, asked: 9, allocated: 5},
		"a size in doubt stands":                  {state: inProgress, asked: 2, allocated: 9, want: step{9, true}},
		"a refused size gives way":                {state: inProgress, asked: 2, allocated: 9, now: situation{refused: 9}, want: step{size: 2}},
		"kubelet's refusal can be lowered":        {state: nodeInfeasible, asked: 2, allocated: 9, want: step{size: 2}},
		"but not below what the driver allocated": {state: nodeInfeasible, asked: 2, allocated: 9, now: situation{grown: 9}, want: step{9, true}},
		"and it cannot be raised":                 {state: nodeInfeasible, asked: 12, allocated: 9, want: step{9, true}},
	} {
		pvc := &corev1.PersistentVolumeClaim{}
		pvc.Spec.Resources.Requests, pvc.Status.AllocatedResources = storage(c.asked), storage(c.allocated)
		setProgress(pvc, c.state)
		if got, due := nextStep(pvc, c.now); got != c.want || due != (c.want.size > 0) {
			t.Errorf("%s: got %+v, due %t; want %+v", name, got, due, c.want)
		}
	}
}
