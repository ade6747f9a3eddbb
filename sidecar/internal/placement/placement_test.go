package placement

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

func TestMain(m *testing.M) {
	// Seeded, unless -rapid.seed says otherwise.
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "1000")); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func class(name string, allowed ...corev1.TopologySelectorTerm) *model.Class {
	return model.ClassOf(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: name}, AllowedTopologies: allowed})
}

var (
	anywhere = class("anywhere")
	ssdOnly  = class("ssd", corev1.TopologySelectorTerm{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: "disk", Values: []string{"ssd"}}}})
)

func drawCandidates(t *rapid.T) (candidates []Candidate) {
	often := func(label string) bool { return rapid.IntRange(0, 4).Draw(t, label) < 4 }
	for i := range rapid.IntRange(0, 6).Draw(t, "nodes") {
		c := Candidate{
			Node:      &model.Node{Name: fmt.Sprint("n", i), Labels: map[string]string{"disk": rapid.SampledFrom([]string{"ssd", "hdd"}).Draw(t, "disk")}, Cordoned: !often("open")},
			NodeState: Serving,
			Report:    model.Report{Space: map[string]model.FreeSpace{}},
			Assumed:   Assumed{ByClass: map[string]int64{}},
		}
		if !often("serving") {
			c.NodeState = rapid.SampledFrom([]NodeState{NoDriver, Silent, Stopped, DriverAway}).Draw(t, "service")
		}
		if !often("untainted") {
			c.Node.Taints = []corev1.Taint{{Key: "gpu", Effect: corev1.TaintEffectNoSchedule}}
		}
		for _, name := range []string{anywhere.Name, ssdOnly.Name} {
			c.Report.Space[name] = model.FreeSpace{Free: rapid.Ptr(rapid.Int64Range(0, 30), true).Draw(t, "free"), Largest: rapid.Ptr(rapid.Int64Range(0, 30), true).Draw(t, "largest")}
			c.Assumed.ByClass[name] = rapid.Int64Range(0, 5).Draw(t, "promised")
			c.Assumed.Bytes += c.Assumed.ByClass[name]
		}
		candidates = append(candidates, c)
	}
	return candidates
}

// A story is a request, with the plain facts about its pod.
type story struct {
	Request
	wantsHDD, tolerant bool
}

func drawStory(t *rapid.T) (s story) {
	for range rapid.IntRange(1, 3).Draw(t, "claims") {
		s.Needs = append(s.Needs, Need{rapid.SampledFrom([]*model.Class{anywhere, ssdOnly}).Draw(t, "class"), rapid.Int64Range(1, 10).Draw(t, "bytes")})
	}
	spec := corev1.PodSpec{Volumes: []corev1.Volume{{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{}}}}}
	if s.wantsHDD = rapid.Bool().Draw(t, "wants HDD"); s.wantsHDD {
		spec.NodeSelector = map[string]string{"disk": "hdd"}
	}
	if s.tolerant = rapid.Bool().Draw(t, "tolerant"); s.tolerant {
		spec.Tolerations = []corev1.Toleration{{Key: "gpu", Operator: corev1.TolerationOpExists}}
	}
	s.Pods = []*model.Pod{model.PodOf(&corev1.Pod{Spec: spec})}
	switch rapid.IntRange(0, 3).Draw(t, "pin") {
	case 2:
		s.Sources = []Source{{Node: "n1"}}
	case 3:
		s.Among = []string{"n0", "n2"}
	}
	return s
}

// works says independently whether the pod would run on the node with all its volumes.
func (s story) works(c Candidate) bool {
	used := maps.Clone(c.Assumed.ByClass)
	for _, need := range s.Needs {
		space := c.Report.Space[need.Class.Name]
		if used[need.Class.Name] += need.Bytes; space.Free != nil && used[need.Class.Name] > *space.Free {
			return false
		}
		if (space.Largest != nil && need.Bytes > *space.Largest) || (need.Class == ssdOnly && c.Node.Labels["disk"] != "ssd") {
			return false
		}
	}
	return c.NodeState == Serving && !c.Node.Cordoned && (s.tolerant || len(c.Node.Taints) == 0) && (!s.wantsHDD || c.Node.Labels["disk"] == "hdd") &&
		(s.Sources == nil || c.Node.Name == "n1") && (s.Among == nil || slices.Contains(s.Among, c.Node.Name))
}

func TestChoosesAWorkingNodeWheneverThereIsOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, candidates := drawStory(t), drawCandidates(t)
		chosen, statuses := Choose(s.Request, candidates)
		for i, c := range candidates {
			if fits := statuses[i].Reason == None; fits != s.works(c) || (fits && chosen == "") || (!fits && chosen == c.Node.Name) {
				t.Fatalf("chose %q; %s has the status %q, and works is %t", chosen, c.Node.Name, statuses[i], s.works(c))
			}
		}
	})
}

func TestOrderOfNodesDoesNotMatter(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, candidates := drawStory(t), drawCandidates(t)
		if rapid.Bool().Draw(t, "no pod yet") {
			s.Pods = nil
		}
		one, statuses := Choose(s.Request, candidates)
		other, shuffled := Choose(s.Request, rapid.Permutation(candidates).Draw(t, "order"))
		if one != other || Summary(s.Request, statuses) != Summary(s.Request, shuffled) {
			t.Fatalf("chose %q, and then %q", one, other)
		}
	})
}

func TestPlacingEvensOutFreeSpace(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var candidates []Candidate
		for i, free := range rapid.SliceOfN(rapid.Int64Range(1, 40), 1, 5).Draw(t, "free") {
			candidates = append(candidates, roomy(fmt.Sprint(i), free))
		}
		left := func(c Candidate) int64 { return *c.Report.Space[anywhere.Name].Free - c.Assumed.Bytes }
		for _, size := range rapid.SliceOfN(rapid.Int64Range(1, 8), 1, 30).Draw(t, "sizes") {
			most := left(slices.MaxFunc(candidates, func(a, b Candidate) int { return int(left(a) - left(b)) }))
			chosen, _ := Choose(Request{Needs: []Need{{anywhere, size}}}, candidates)
			i := slices.IndexFunc(candidates, func(c Candidate) bool { return c.Node.Name == chosen })
			if (i < 0) != (size > most) || (i >= 0 && left(candidates[i]) != most) {
				t.Fatalf("%d went to %q, when the most room was %d", size, chosen, most)
			}
			if i >= 0 {
				candidates[i].Assumed.Bytes += size
				candidates[i].Assumed.ByClass[anywhere.Name] += size
			}
		}
	})
}

func roomy(name string, free int64, taints ...string) Candidate {
	c := Candidate{
		Node: &model.Node{Name: name}, NodeState: Serving, Assumed: Assumed{ByClass: map[string]int64{}},
		Report: model.Report{Space: map[string]model.FreeSpace{anywhere.Name: {Free: &free}}},
	}
	for _, key := range taints {
		c.Node.Taints = append(c.Node.Taints, corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule})
	}
	return c
}

func TestTaintedNodesServeAnUnknownPodOnlyIfAllAre(t *testing.T) {
	for want, candidates := range map[string][]Candidate{
		"plain":   {roomy("plain", 5), roomy("storage", 50, "storage")},
		"storage": {roomy("storage", 5, "storage"), roomy("draining", 50, "karpenter.sh/disrupted")},
		"":        {roomy("full", 0), roomy("storage", 50, "storage")},
	} {
		if got, _ := Choose(Request{Needs: []Need{{anywhere, 1}}}, candidates); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestHugeSizesDoNotWrapRound(t *testing.T) {
	request := Request{Needs: []Need{{anywhere, math.MaxInt64}, {anywhere, math.MaxInt64}}}
	if v := Filter(request, roomy("a", 100)); v.Reason != NoRoom {
		t.Errorf("got %q", v)
	}
}
