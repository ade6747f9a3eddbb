package kept

import (
	"maps"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func ordinary() Volume {
	return Volume{
		Volume: &model.Volume{Handle: "v", ClaimUID: "1", Deletable: true, Provisioned: true},
		Claim:  &model.Claim{UID: "1"}, Class: &model.Class{},
	}
}

func TestWhichVolumesAreKept(t *testing.T) {
	one := Data{Volumes: 1}
	for name, c := range map[string]struct {
		edit func(*Volume)
		want Data
	}{
		"ordinary":                 {func(*Volume) {}, one},
		"without its class":        {func(v *Volume) { v.Class = nil }, one},
		"released under Retain":    {func(v *Volume) { v.Claim, v.Deletable = nil, false }, one},
		"released under Delete":    {func(v *Volume) { v.Claim = nil }, Data{Deleting: 1}},
		"every-node":               {func(v *Volume) { v.EveryNode = true }, Data{}},
		"ephemeral":                {func(v *Volume) { v.Claim.Ephemeral = true }, Data{}},
		"ephemeral, retained":      {func(v *Volume) { v.Claim.Ephemeral, v.Deletable = true, false }, one},
		"scratch":                  {func(v *Volume) { v.Class.DeletesOnNodeLoss = true }, Data{}},
		"scratch, retained":        {func(v *Volume) { v.Class.DeletesOnNodeLoss, v.Deletable = true, false }, one},
		"scratch, written by hand": {func(v *Volume) { v.Class.DeletesOnNodeLoss, v.Provisioned = true, false }, one},
		"namesake of an ephemeral": {func(v *Volume) { v.Claim = &model.Claim{UID: "2", Ephemeral: true} }, Data{Deleting: 1}},
	} {
		v := ordinary()
		c.edit(&v)
		if got := Count([]Volume{v}, model.Report{}); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestReportedVolumesCountOnce(t *testing.T) {
	for name, c := range map[string]struct {
		report model.Report
		want   int
	}{
		"one that has a PV":     {model.Report{Audit: &model.Audit{Unmatched: []string{"v"}}}, 0},
		"listed and remembered": {model.Report{Audit: &model.Audit{Unmatched: []string{"w"}}, Unclaimed: &model.Unclaimed{Count: 1, IDs: []string{"w"}}}, 1},
		"more than are named":   {model.Report{Unclaimed: &model.Unclaimed{Count: 9, IDs: []string{"v", "w"}}}, 8},
	} {
		if got := Count([]Volume{ordinary()}, c.report).WithoutPV; got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func annotate(node *model.Node, changes client.Fields) {
	for key, value := range changes {
		if value == nil {
			delete(node.Retention, key)
		} else {
			node.Retention[key] = value.(string)
		}
	}
}

func TestUsersAnnotationsStayTheirs(t *testing.T) {
	for _, users := range []map[string]string{
		{}, {names.DoNotDisrupt: "true"}, {names.ScaleDownDisabled: "false"}, {names.DoNotDisrupt: "true", names.ScaleDownDisabled: "true"},
	} {
		node := &model.Node{Retention: maps.Clone(users)}
		annotate(node, Protect(node, "a"))
		if want := users[names.ScaleDownDisabled] != "false"; Protected(node) != want {
			t.Errorf("from %v it went to %v", users, node.Retention)
		}
		if again := Protect(node, "a"); len(again) > 0 {
			t.Errorf("from %v it changes %v a second time", users, again)
		}
		annotate(node, Unprotect(node, "a"))
		if !maps.Equal(node.Retention, users) {
			t.Errorf("%v is left of %v", node.Retention, users)
		}
	}
}

func TestLastDriverRemovesTheAnnotations(t *testing.T) {
	node := &model.Node{Retention: map[string]string{}}
	annotate(node, Protect(node, "a"))
	annotate(node, Protect(node, "b"))
	annotate(node, Unprotect(node, "a"))
	if !Protected(node) {
		t.Errorf("the first left %v", node.Retention)
	}
	annotate(node, Unprotect(node, "b"))
	if len(node.Retention) > 0 {
		t.Errorf("the last left %v", node.Retention)
	}
}
