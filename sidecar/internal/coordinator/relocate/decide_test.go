package relocate

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestARequestIsAnsweredOnce(t *testing.T) {
	const done = `{"phase":"Done","request":"*"}`
	for name, c := range map[string]struct {
		request, status string
		// move is the phase of the VolumeMove that answers '*', if there is one.
		move, shown v1alpha1.Phase
		ask         bool
	}{
		"a new request":                      {request: "*", ask: true},
		"one that is under way":              {request: "*", move: v1alpha1.Copying, shown: v1alpha1.Copying},
		"one whose status has been stripped": {request: "*", move: v1alpha1.Done, shown: v1alpha1.Done},
		"one whose move has been deleted":    {request: "*", status: done, shown: v1alpha1.Done},
		"one that was refused":               {request: "*", move: v1alpha1.Refused, ask: true},
		"another request":                    {request: "b", status: done, move: v1alpha1.Done, ask: true},
		"none any more":                      {status: done, move: v1alpha1.Done},
	} {
		claim := model.ClaimOf(&corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Name: "data", UID: "1", Annotations: map[string]string{names.MoveTo: c.request, names.MoveStatus: c.status}},
			Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: "pv"},
		})
		var moves []*v1alpha1.VolumeMove
		if c.move != "" {
			moves = append(moves, &v1alpha1.VolumeMove{
				ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{names.AskedBy: "1 *"}}, Status: v1alpha1.VolumeMoveStatus{Phase: c.move},
			})
		}
		if got := decide(claim, moves, nil, "a"); got.ask != c.ask || got.status.Phase != c.shown {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
