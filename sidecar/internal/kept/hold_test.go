package kept

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func claimedVolume(onDrain model.OnDrain, annotations map[string]string) Volume {
	pv := model.VolumeOf(&corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv", Annotations: annotations}})
	pv.ClaimUID, pv.Deletable, pv.Provisioned = "uid", true, true
	return Volume{Volume: pv, Claim: &model.Claim{Namespace: "shop", Name: "data", UID: "uid"}, Class: &model.Class{OnDrain: onDrain}, MovedClaim: "shop/data"}
}

func TestWhatHoldsADrain(t *testing.T) {
	cloud, own := model.DrainState{Managed: true}, model.DrainState{}
	released := func(v *Volume) { v.Claim, v.Deletable = nil, false }
	for name, c := range map[string]struct {
		node        model.DrainState
		onDrain     model.OnDrain
		annotations map[string]string
		edit        func(*Volume)
		want        string
		person      bool
	}{
		"a volume in a cloud":           {node: cloud, want: "the volume of shop/data", person: true},
		"one on a machine of one's own": {node: own},
		"one whose class holds":         {node: own, onDrain: model.DrainHolds, want: "the volume of shop/data", person: true},
		"one whose class stays":         {node: cloud, onDrain: model.DrainStays},
		"one whose class moves":         {node: own, onDrain: model.DrainMoves, want: "which a drain moves"},
		"one on a node that is let go":  {node: model.DrainState{Managed: true, Allowed: true}, onDrain: model.DrainHolds},
		"one in a move":                 {node: own, onDrain: model.DrainStays, annotations: map[string]string{names.MovedBy: "m"}, want: "the move of shop/data"},
		"a move's new volume": {
			node: own, annotations: map[string]string{names.StandsFor: "pv"}, edit: func(v *Volume) { v.Claim.Name = "move-x-0-target" }, want: "the move of shop/data",
		},
		"an ephemeral one":            {node: cloud, onDrain: model.DrainMoves, edit: func(v *Volume) { v.Claim.Ephemeral = true }},
		"an every-node one":           {node: cloud, onDrain: model.DrainHolds, edit: func(v *Volume) { v.EveryNode = true }},
		"scratch data":                {node: cloud, edit: func(v *Volume) { v.Class.DeletesOnNodeLoss = true }},
		"a retained one":              {node: cloud, edit: released, want: "the retained PV pv", person: true},
		"one that a move has left":    {node: cloud, edit: func(v *Volume) { released(v); v.Superseded = true }},
		"one that a move will delete": {node: cloud, annotations: map[string]string{names.Retired: "shop/data"}, edit: released, want: "the old volume pv"},
	} {
		t.Run(name, func(t *testing.T) {
			v := claimedVolume(c.onDrain, c.annotations)
			if c.edit != nil {
				c.edit(&v)
			}
			hold := HoldOf(&model.Node{Drain: c.node}, []Volume{v}, Data{})
			if hold.Lasting() != (c.want != "") || !strings.Contains(hold.String(), c.want) || hold.NeedsAPerson() != c.person {
				t.Errorf("the hold is %+v", hold)
			}
		})
	}
}

func TestDataWithoutAClassHoldsOnlyAManagedNode(t *testing.T) {
	for _, managed := range []bool{true, false} {
		for _, data := range []Data{{Snapshots: 1}, {WithoutPV: 1}} {
			if hold := HoldOf(&model.Node{Drain: model.DrainState{Managed: managed}}, nil, data); hold.Lasting() != managed {
				t.Errorf("with %+v and managed %t, the hold is %+v", data, managed, hold)
			}
		}
	}
}
