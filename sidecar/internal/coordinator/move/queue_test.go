package move

import (
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
)

func TestDrainsGoFirstAndNamespacesTakeTurns(t *testing.T) {
	var moves []*v1alpha1.VolumeMove
	for _, name := range []string{"a1", "a2", "a3", "b1", "b2", "c1", "d1"} {
		moves = append(moves, &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VolumeMoveSpec{Namespace: name[:1]}})
	}
	moves[6].Spec.Reason = " drain"
	var order []string
	for _, move := range inTurn(moves, map[string]time.Time{"a": time.Now()}) {
		order = append(order, move.Name)
	}
	if got, want := strings.Join(order, " "), "d1 b1 c1 a1 b2 a2 a3"; got != want {
		t.Errorf("the order is %s, want %s", got, want)
	}
}

func TestOnlyAMoveThatIsAtWorkHoldsASlot(t *testing.T) {
	for name, c := range map[string]struct {
		status v1alpha1.VolumeMoveStatus
		want   bool
	}{
		"one that copies":             {v1alpha1.VolumeMoveStatus{Phase: v1alpha1.Copying, AdvancedAt: now()}, true},
		"one that waits for a person": {v1alpha1.VolumeMoveStatus{Phase: v1alpha1.Evicting, AdvancedAt: now(), Actor: podOwner}, false},
		"one that waits for its pods": {v1alpha1.VolumeMoveStatus{Phase: v1alpha1.Retiring, AdvancedAt: now()}, false},
		"one that makes no progress":  {v1alpha1.VolumeMoveStatus{Phase: v1alpha1.Preparing, AdvancedAt: &metav1.Time{}}, false},
	} {
		if got := holdsSlot(c.status, time.Minute); got != c.want {
			t.Errorf("%s holds a slot: %t", name, got)
		}
	}
}
