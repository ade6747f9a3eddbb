package model

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func classWith(annotations map[string]string) *Class {
	return ClassOf(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Annotations: annotations}})
}

func TestInDoubtADrainIsHeld(t *testing.T) {
	for _, c := range []struct {
		onDrain, move string
		want          OnDrain
		problem       string
	}{
		{" Move ", "allowed", DrainMoves, ""},
		{"STAY", "denied", DrainStays, ""},
		{"move", "denied", DrainHolds, "nothing is moved without"},
		{"migrate", "allowed", DrainHolds, `"migrate"`},
		{"", "allowed", DrainHolds, `""`},
	} {
		class := classWith(map[string]string{names.OnDrain: c.onDrain, names.Move: c.move})
		problems := strings.Join(class.Problems, "; ")
		if class.OnDrain != c.want || !strings.Contains(problems, c.problem) || (problems == "") != (c.problem == "") {
			t.Errorf("%+v gives %q, with the problems %q", c, class.OnDrain, problems)
		}
	}
}

func TestMaxDowntimeIsReadAsTyped(t *testing.T) {
	for typed, want := range map[string]time.Duration{"30s": 30 * time.Second, " 1M 30 S": 90 * time.Second, "30": 0, "0s": 0, "-1m": 0, "": 0, "1 minute": 0} {
		class := classWith(map[string]string{names.MaxDowntime: typed})
		if class.MaxDowntime != want || strings.Contains(class.MoveProblem, names.MaxDowntime) != (want == 0) {
			t.Errorf("%q gives %s, with the problem %q", typed, class.MaxDowntime, class.MoveProblem)
		}
	}
}

func TestWhatANodeSaysOfItsRemoval(t *testing.T) {
	annotated := func(key, value string) metav1.ObjectMeta {
		return metav1.ObjectMeta{Annotations: map[string]string{key: value}}
	}
	cordoned := corev1.NodeSpec{Unschedulable: true}
	for name, c := range map[string]struct {
		node                      corev1.Node
		managed, leaving, allowed bool
	}{
		"cordoned":         {node: corev1.Node{Spec: cordoned}},
		"drained":          {node: corev1.Node{ObjectMeta: annotated(names.Draining, "now"), Spec: cordoned}, leaving: true},
		"uncordoned again": {node: corev1.Node{ObjectMeta: annotated(names.Draining, "now")}},
		"deleted":          {node: corev1.Node{ObjectMeta: metav1.ObjectMeta{DeletionTimestamp: &metav1.Time{}}}, leaving: true},
		"disrupted":        {node: corev1.Node{Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: "karpenter.sh/disrupted"}}}}, leaving: true},
		"a mere candidate": {node: corev1.Node{Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: "DeletionCandidateOfClusterAutoscaler"}}}}},
		"of Cluster API":   {node: corev1.Node{ObjectMeta: annotated("cluster.x-k8s.io/machine", "m")}, managed: true},
		"let go":           {node: corev1.Node{ObjectMeta: annotated(names.Drain, " ALLOWED")}, allowed: true},
	} {
		if n := NodeOf(&c.node); n.Drain.Managed != c.managed || n.Leaving() != c.leaving || n.Drain.Allowed != c.allowed || n.Drain.Problem != "" {
			t.Errorf("%s: got %+v", name, n.Drain)
		}
	}
	for _, slip := range []metav1.ObjectMeta{annotated(names.Drain, "true"), {Labels: map[string]string{names.Drain: "allowed"}}} {
		if state := NodeOf(&corev1.Node{ObjectMeta: slip}).Drain; state.Allowed || state.Problem == "" {
			t.Errorf("%v gives %+v", slip, state)
		}
	}
}
