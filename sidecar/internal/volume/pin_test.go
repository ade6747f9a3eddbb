package volume

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

const byHostname = corev1.LabelHostname + "=host-a"

// plannerOn returns the planner of node a, whose neighbour has the label d/node=shared.
func plannerOn(segment, nodeLabels string) *Planner {
	neighbour := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "b", Labels: pairs("d/node=shared")}}
	info := csiclient.Info{Name: "d", Segment: pairs(segment), Can: csiclient.Capabilities{Topology: segment != ""}}
	p := NewPlanner(Settings{NamePrefix: "pvc", NameUIDLength: -1}, info, "a")
	p.Pinner = &Pinner{Node: "a", Segment: info.Segment, Labels: func() map[string]string { return pairs(nodeLabels) }, Nodes: fake.NewSimpleClientset(neighbour).CoreV1().Nodes()}
	return p
}

func planWith(t *testing.T, p *Planner, setting string) (Plan, error) {
	class := &storagev1.StorageClass{}
	if setting != "" {
		class.Annotations = map[string]string{names.NodeAffinity: setting}
	}
	order, err := p.Order(t.Context(), nil, &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: "1"}}, class)
	if err != nil {
		return Plan{}, err
	}
	return p.Plan(order)
}

func TestPVIsPinned(t *testing.T) {
	for name, c := range map[string]struct {
		segment, setting string
		reported         []string
		want             string
	}{
		"as its driver says":          {segment: "d/node=x zone=z", reported: []string{"d/node=x zone=z"}, want: "d/node=x,zone=z"},
		"by a key with its name":      {segment: "d/box=a", reported: []string{"d/box=a"}, want: "d/box=a"},
		"without a topology":          {want: byHostname},
		"if the reply has none":       {segment: "d/node=x", want: "d/node=x"},
		"if the reply has a zone":     {segment: "d/node=x zone=z", reported: []string{"zone=z"}, want: "d/node=x,zone=z"},
		"if the reply has two nodes":  {segment: "d/node=x", reported: []string{"d/node=y", "d/node=x"}, want: "d/node=x"},
		"in a zone with one node":     {segment: "zone=z", reported: []string{"zone=z"}, want: byHostname + ",zone=z"},
		"if nodes share a value":      {segment: "d/node=shared", reported: []string{"d/node=shared"}, want: "d/node=shared," + byHostname},
		"despite a misspelt opt-out":  {setting: "drvier", want: byHostname},
		"not if the class opts out":   {setting: " Driver"},
		"only to a zone, by the same": {segment: "zone=z", setting: "driver", reported: []string{"zone=z"}, want: "zone=z"},
	} {
		t.Run(name, func(t *testing.T) {
			plan, err := planWith(t, plannerOn(c.segment, byHostname+" "+names.ReadyLabelPrefix+"d=true"), c.setting)
			if err != nil {
				t.Fatal(err)
			}
			made := &csi.Volume{VolumeId: "v"}
			for _, segment := range c.reported {
				made.AccessibleTopology = append(made.AccessibleTopology, &csi.Topology{Segments: pairs(segment)})
			}
			pv, err := plan.Complete(made, pairs(c.segment))
			if err != nil {
				t.Fatal(err)
			}
			if got := pinOf(pv).String(); got != c.want {
				t.Errorf("it is pinned to %q, want %q", got, c.want)
			}
		})
	}
}

func TestNodeThatNothingSinglesOutSaysWhatToDo(t *testing.T) {
	if _, err := planWith(t, plannerOn("", ""), ""); err == nil || !strings.Contains(err.Error(), names.NodeAffinity+"=driver") {
		t.Errorf("got %v", err)
	}
}

func TestPinFollowsAVolumeToItsNewNode(t *testing.T) {
	plan, err := planWith(t, plannerOn("zone=z", byHostname), "")
	if err != nil {
		t.Fatal(err)
	}
	pv := Rehomed(plan.PV, "c", topology.Segment{"zone": "y"}, pairs(corev1.LabelHostname+"=host-c"))
	if got, want := pinOf(pv).String(), corev1.LabelHostname+"=host-c,zone=y"; got != want {
		t.Errorf("it is pinned to %q, want %q", got, want)
	}
}

func TestMoveBorrowsANameOnlyIfTheDriverTellsNodesApart(t *testing.T) {
	for segment, want := range map[string]string{"d/node=x": "pvc-1", "zone=z": "pvc-2", "": "pvc-2"} {
		p := plannerOn(segment, byHostname)
		plan, err := planWith(t, p, "")
		if err != nil {
			t.Fatal(err)
		}
		staging := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: "2"}}
		if got := p.Staged(plan, staging, true).Request.GetName(); got != want {
			t.Errorf("with topology %q the driver is asked for %s, want %s", segment, got, want)
		}
	}
}
