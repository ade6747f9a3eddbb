package journal

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func inventoryOf(t *testing.T, pvs ...*corev1.PersistentVolume) *Inventory {
	inventory := NewInventory("")
	for _, pv := range pvs {
		must(t, inventory.Remember("a", pv))
	}
	return inventory
}

func TestHistorySaysWhoseAVolumeIs(t *testing.T) {
	type pvs = []*corev1.PersistentVolume
	own, target, left := boundPV("a", "id", 10), movePV("", 5), movePV(names.SourceSuffix, 20)
	leaving := left.DeepCopy()
	leaving.Annotations[names.MovedBy] = "move-1"
	for name, c := range map[string]struct {
		remembered pvs
		want       string
		superseded bool
	}{
		"it never moved":                {pvs{own}, own.Name, false},
		"the claim moved here":          {pvs{target, own}, own.Name, false},
		"the claim never got here":      {pvs{target}, target.Name, true},
		"the claim is moving away":      {pvs{own, leaving}, own.Name, false},
		"the claim has moved away":      {pvs{own, left}, left.Name, true},
		"the claim has come back to it": {pvs{left, boundPV("a", "id", 30)}, own.Name, false},
	} {
		got := inventoryOf(t, c.remembered...).Histories()
		if len(got) != 1 || got[0].Name != c.want || got[0].Superseded != c.superseded {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestEveryNodeVolumesHaveNoHistory(t *testing.T) {
	pv := boundPV("a", "id", 10)
	pv.Annotations[names.EveryNode] = "true"
	if got := inventoryOf(t, pv).Histories(); len(got) > 0 {
		t.Errorf("got %+v", got)
	}
}

func TestAMovesPVIsFromThePastOnceTheClaimHasItsVolume(t *testing.T) {
	for name, c := range map[string]struct {
		own, standIn *corev1.PersistentVolume
		want         bool
	}{
		"the claim has been given the target": {boundPV("a", "id", 10), movePV("", 10), true},
		"the claim has another volume":        {boundPV("a", "other", 20), movePV("", 10), false},
		"the claim had it before the move":    {boundPV("a", "id", 10), movePV(names.SourceSuffix, 10), false},
		"the claim has had it again since":    {boundPV("a", "id", 20), movePV(names.SourceSuffix, 10), true},
		"it is no move's PV":                  {boundPV("a", "id", 20), boundPV("a", "id", 10), false},
	} {
		if got := inventoryOf(t, c.own).InService(c.standIn); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
