package placement

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

var replicas = &metav1.LabelSelector{MatchLabels: map[string]string{"app": "db"}}

func replica(options ...func(*corev1.PodSpec)) *model.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uuid.NewUUID(), Labels: replicas.MatchLabels}, Spec: corev1.PodSpec{
		Containers: []corev1.Container{{}},
		Volumes:    []corev1.Volume{{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{}}}},
	}}
	for _, option := range options {
		option(&pod.Spec)
	}
	return model.PodOf(pod)
}

func cpus(count string) func(*corev1.PodSpec) {
	return func(s *corev1.PodSpec) {
		s.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(count)}
	}
}

func repelling(key string) func(*corev1.PodSpec) {
	return func(s *corev1.PodSpec) {
		s.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{TopologyKey: key, LabelSelector: replicas}},
		}}
	}
}

func TestNeighboursSteerAPodFromTheRoomiestNode(t *testing.T) {
	node := func(name, zone string, free int64) Candidate {
		c := roomy(name, free)
		c.Node.Labels = map[string]string{"host": name, "zone": zone}
		c.Node.Allocatable = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("4"), corev1.ResourcePods: resource.MustParse("9")}
		return c
	}
	nodes := []Candidate{node("a", "east", 90), node("b", "east", 50), node("c", "west", 10)}
	urgent := func(s *corev1.PodSpec) { s.Priority = new(int32(1)) }
	polite := func(s *corev1.PodSpec) { s.PreemptionPolicy = new(corev1.PreemptNever) }
	spreading := func(s *corev1.PodSpec) {
		s.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{TopologyKey: "zone", LabelSelector: replicas}}
	}
	for name, c := range map[string]struct {
		pod, onA  *model.Pod
		want, why string
	}{
		"room for both":             {replica(cpus("2")), replica(cpus("2")), "a", "fits"},
		"too few CPUs":              {replica(cpus("3")), replica(cpus("2")), "b", "cpu"},
		"it can preempt":            {replica(cpus("3"), urgent), replica(cpus("2")), "a", "fits"},
		"it does not preempt":       {replica(cpus("3"), urgent, polite), replica(cpus("2")), "b", "cpu"},
		"it repels":                 {replica(repelling("host")), replica(), "b", "anti-affinity"},
		"it is repelled":            {replica(), replica(repelling("host")), "b", "anti-affinity"},
		"it repels across the zone": {replica(repelling("zone")), replica(), "c", "anti-affinity"},
		"it spreads":                {replica(spreading), replica(), "c", "fits"},
		"it names its node":         {replica(func(s *corev1.PodSpec) { s.NodeName = "c" }), replica(), "c", "nodeName"},
	} {
		request := Request{Needs: []Need{{anywhere, 1}}, Pods: []*model.Pod{c.pod}, Neighbours: []Neighbour{{Pod: c.onA, Node: nodes[0].Node}}}
		if got, statuses := Choose(request, nodes); got != c.want || !strings.Contains(statuses[0].String(), c.why) {
			t.Errorf("%s: chose %q, and said of a: %s", name, got, statuses[0])
		}
	}
}

func TestANodeThatFailedAClaimIsTheLastResort(t *testing.T) {
	request := Request{Needs: []Need{{anywhere, 1}}, FailedOn: []string{"a"}}
	for want, nodes := range map[string][]Candidate{"b": {roomy("a", 90), roomy("b", 5)}, "a": {roomy("a", 90), roomy("b", 0)}} {
		if got, _ := Choose(request, nodes); got != want {
			t.Errorf("chose %q, want %q", got, want)
		}
	}
}
