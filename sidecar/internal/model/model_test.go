package model

import (
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func annotated(key, value string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Annotations: map[string]string{key: value}}
}

func TestAnnotationsAreReadAsPeopleTypeThem(t *testing.T) {
	for _, c := range []struct {
		key, value     string
		on, complained bool
	}{
		{names.EveryNode, "true", true, false},
		{names.EveryNode, " TRUE\r\n", true, false},
		{names.EveryNode, "\u00a0True", true, false},
		{names.EveryNode, "False", false, false},
		{names.EveryNode, "yes", false, true},
		{names.EveryNode, "", false, true},
		{names.Domain + "/Every-Node", "true", false, true},
		{names.OnNodeLoss, "delete", false, true},
		{"example.com/every-node", "true", false, false},
	} {
		claim := ClaimOf(&corev1.PersistentVolumeClaim{ObjectMeta: annotated(c.key, c.value)})
		if claim.EveryNode != c.on || (len(claim.Problems) > 0) != c.complained {
			t.Errorf("%s=%q: on is %t, with problems %q", c.key, c.value, claim.EveryNode, claim.Problems)
		}
	}
}

func FuzzAnnotations(f *testing.F) {
	for _, key := range []string{names.EveryNode, names.Group, names.Gang, names.OnNodeLoss, names.SourcePlacement, names.Report, names.Domain + "/"} {
		f.Add(key, " Delete")
		f.Add(key, `{"state":"ready","space":{"a":{"free":1}}}`)
	}
	f.Fuzz(func(t *testing.T, key, value string) {
		meta, plain := annotated(key, value), strings.ToLower(strings.TrimSpace(value))
		class := ClassOf(&storagev1.StorageClass{ObjectMeta: meta})
		if class.DeletesOnNodeLoss != (key == names.OnNodeLoss && plain == "delete") {
			t.Errorf("%s=%q: deletes on node loss is %t", key, value, class.DeletesOnNodeLoss)
		}
		understood := class.AllowsEveryNode || class.CopiesBetweenNodes || class.DeletesOnNodeLoss || plain == "denied" || plain == "source" || plain == "keep"
		if strings.HasPrefix(key, names.Domain+"/") && !understood && len(class.Problems) == 0 {
			t.Errorf("%s=%q is silently ignored", key, value)
		}
		if claim := ClaimOf(&corev1.PersistentVolumeClaim{ObjectMeta: meta}); claim.Unclear && (claim.Ordinary() || len(claim.Problems) == 0) {
			t.Errorf("%s=%q is unclear, yet the claim goes ahead or nothing is said", key, value)
		}
		report := ReportOf(&coordinationv1.Lease{ObjectMeta: meta})
		if (key != names.Report || !json.Valid([]byte(value))) && (report.State == Ready || len(report.Problems) == 0) {
			t.Errorf("%s=%q is no report, yet it is read as %+v", key, value, report)
		}
	})
}

func TestCreator(t *testing.T) {
	for identity, want := range map[string]string{
		"1700000000000-42-my-disk.example.com-node-1": "node-1",
		"1700000000000-42-my-disk.example.com":        "",
		"1700000000000-42-other.example.com-node-1":   "",
		"my-disk.example.com-node":                    "",
		"":                                            "",
	} {
		pv := &corev1.PersistentVolume{}
		pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "my-disk.example.com", VolumeAttributes: map[string]string{names.ProvisionerIdentity: identity}}
		if got := creatorOf(pv); got != want {
			t.Errorf("%q: got %q, want %q", identity, got, want)
		}
	}
}

// During an upgrade, a report may have fields that this release does not know.
func TestReportWithUnknownFieldsOpens(t *testing.T) {
	r := ReportOf(&coordinationv1.Lease{ObjectMeta: annotated(names.Report, `{"state":"ready","segment":{"k":"v"},"space":{"fast":{"free":5,"largest":3}},
		"volumes":2,"resizes":true,"publishesCapacity":true,"unrouted":true,"openRecords":1,"sources":[{"kind":"VolumeSnapshot","namespace":"n","name":"s"}],
		"deletableCopies":["pv"],"audit":{"unmatched":["id"],"partial":true,"missing":["pv"]},"problems":["p"],"fromTheFuture":1}`)})
	want := Report{
		State: Ready, Segment: map[string]string{"k": "v"}, Space: map[string]FreeSpace{"fast": {Free: new(int64(5)), Largest: new(int64(3))}},
		Volumes: 2, PublishesCapacity: true, Unrouted: true, OpenRecords: 1, Sources: []Source{{FromSnapshot, "n", "s"}},
		Audit: &Audit{[]string{"id"}, true, []string{"pv"}}, Problems: []string{"p"},
	}
	if !reflect.DeepEqual(r, want) {
		t.Errorf("got %+v, want %+v", r, want)
	}
}

func TestSize(t *testing.T) {
	for bytes, want := range map[int64]string{0: "0", 1000: "1k", 5 << 30: "5Gi", 10<<30 - 1: "10.0Gi", 1536 << 20: "1536Mi", 1234567: "1.2Mi", math.MaxInt64: "8.0Ei", -1234567: "-1234567"} {
		if got := Size(bytes); got != want {
			t.Errorf("%d: got %q, want %q", bytes, got, want)
		}
	}
}

func TestWhatTenantsWriteIsBounded(t *testing.T) {
	many := strings.Repeat("name, ", 10_000)
	annotations := map[string]string{names.Gang: many, names.FailedOn: many, names.EveryNode: many}
	for i := range 1000 {
		annotations[fmt.Sprint(names.Domain, "/unknown", i)] = ""
	}
	c := ClaimOf(&corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Annotations: annotations}})
	if len(c.Gang) != MaxGang || len(c.FailedOn) != maxFailedOn || len(c.Problems) != maxUnknown+1 || len(strings.Join(c.Problems, "")) > 1000 {
		t.Errorf("%d in the gang, %d failed nodes, and the problems %.1000q", len(c.Gang), len(c.FailedOn), c.Problems)
	}

	term := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "absent", Operator: corev1.NodeSelectorOpExists}}}
	for terms, ignored := range map[int]bool{maxRules: false, maxRules + 1: true} {
		required := &corev1.NodeSelector{NodeSelectorTerms: slices.Repeat([]corev1.NodeSelectorTerm{term}, terms)}
		pod := AnyPodOf(&corev1.Pod{Spec: corev1.PodSpec{
			Affinity:    &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: required}},
			Tolerations: make([]corev1.Toleration, terms),
		}})
		if matches, _ := pod.Affinity.Match(&corev1.Node{}); matches != ignored || len(pod.Tolerations) > maxRules {
			t.Errorf("with %d terms, any node matches: %t, and %d tolerations are kept", terms, matches, len(pod.Tolerations))
		}
	}
}
