package admin

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/replace"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// newTestAdopter adds node "new", which has the disk of node "old" now.
func newTestAdopter(t *testing.T, c *fakecluster.Cluster) *adopter {
	c.Add(fakecluster.Class(nil), fakecluster.Node("new"))
	c.Add(fakecluster.Heartbeat("new", model.Report{State: model.Ready, Segment: fakecluster.Node("new").Labels}))
	ad := &Admin{cluster: &survey.Cluster{API: c.API}}
	s, err := ad.cluster.Load(t.Context(), fakecluster.Driver)
	if err != nil {
		t.Fatal(err)
	}
	return newAdopter(s, replace.Replacer{Live: ad.live(), Namespace: fakecluster.Namespace, Driver: fakecluster.Driver, Node: "new"})
}

// pvOn returns a PV of claim "data", for the volume of the PV's own name.
func pvOn(name, node string) *corev1.PersistentVolume {
	_, pv := fakecluster.Bound(name, node)
	pv.Spec.ClaimRef.Name = "data"
	return pv
}

func remembered(name string, edits ...func(*model.FoundVolume)) model.FoundVolume {
	f := model.FoundVolume{ID: name, Remembered: &model.Remembered{Node: "old", PV: pvOn(name, "old")}}
	for _, edit := range edits {
		edit(&f)
	}
	return f
}

func claimOf(pv string) *corev1.PersistentVolumeClaim {
	pvc, _ := fakecluster.Bound("data", "old")
	pvc.Spec.VolumeName = pv
	return pvc
}

func TestPlanForAVolume(t *testing.T) {
	type objects = []runtime.Object
	type volumes = []model.FoundVolume
	absent := func(f *model.FoundVolume) { f.Absent = true }
	abandoned := func(f *model.FoundVolume) { f.Remembered.ReleasedOn = "node-uid" }
	withSecret := func(f *model.FoundVolume) {
		f.Remembered.PV.Spec.CSI.NodeStageSecretRef = &corev1.SecretReference{Namespace: "kube-system", Name: "key"}
	}
	withHandle := func(name, handle string) *corev1.PersistentVolume {
		pv := pvOn(name, "old")
		pv.Spec.CSI.VolumeHandle = handle
		return pv
	}

	ofAMove := withHandle("staged", "v")
	ofAMove.Spec.ClaimRef.Name = names.MovePrefix + "1-target"
	ofAMove.Annotations[names.StandsFor] = "v"

	// Each case is about volume "v".
	for name, tc := range map[string]struct {
		cluster    objects
		found      volumes
		unfinished []*corev1.PersistentVolume
		chosen     []string
		starting   []string
		twin       bool
		want       AdoptionAction
		says       string
	}{
		"its PV points here":     {cluster: objects{pvOn("v", "new")}},
		"it and its PV are gone": {found: volumes{remembered("v", absent)}},

		"its node is gone":         {cluster: objects{pvOn("v", "old")}, want: ReplacePV, says: "it was on node old"},
		"it is only listed":        {cluster: objects{pvOn("v", "old")}, found: volumes{{ID: "v"}}, want: ReplacePV, says: "by its ID alone"},
		"a move's PV names it too": {cluster: objects{pvOn("v", "old"), ofAMove}, want: ReplacePV, says: "it was on node old"},
		"a run was cut short":      {unfinished: []*corev1.PersistentVolume{pvOn("v", "new")}, want: FinishPV, says: "interrupted"},

		"its PV is gone":        {want: CreatePV, says: "the new one is Retain"},
		"its Secret is chosen":  {found: volumes{remembered("v", withSecret)}, chosen: []string{"v"}, want: CreatePV, says: "Secret kube-system/key"},
		"it is chosen":          {found: volumes{remembered("v"), remembered("w")}, chosen: []string{"v"}, want: CreatePV, says: "the new one is Retain"},
		"a rival is chosen":     {found: volumes{remembered("v"), remembered("w")}, chosen: []string{"w"}, want: CreatePV, says: "another volume was chosen"},
		"its name was reused":   {found: volumes{remembered("v", abandoned), remembered("w")}, want: CreatePV, says: "its new PV is Released"},
		"a move left it behind": {found: volumes{remembered("v", func(f *model.FoundVolume) { f.Superseded = true })}, want: CreatePV, says: "left by a move"},

		"the driver lacks it":   {cluster: objects{pvOn("v", "old")}, found: volumes{remembered("v", absent)}, want: SkipVolume, says: "does not have it"},
		"nothing knows of it":   {found: volumes{{ID: "v"}}, want: SkipVolume, says: "no PV names it"},
		"its claim was deleted": {found: volumes{remembered("v", abandoned)}, want: SkipVolume, says: "--choose v"},
		"its claim has another": {cluster: objects{claimOf("w")}, want: SkipVolume, says: "now has volume w"},
		"it had no claim": {
			found: volumes{remembered("v", func(f *model.FoundVolume) { f.Remembered.PV.Spec.ClaimRef = nil })}, want: SkipVolume, says: "had no claim",
		},

		"its node still exists":   {cluster: objects{pvOn("v", "old"), fakecluster.Node("old")}, want: RefuseVolume, says: "old, which still exists"},
		"two PVs name it":         {cluster: objects{pvOn("v", "old"), withHandle("w", "v")}, found: volumes{{ID: "v"}}, want: RefuseVolume, says: "both name it"},
		"another node has it too": {twin: true, want: RefuseVolume, says: "node twin reports the same volume"},
		"its PV's name is taken":  {cluster: objects{withHandle("v", "w")}, want: RefuseVolume, says: "for another volume"},
		"its Secret is foreign":   {found: volumes{remembered("v", withSecret)}, want: RefuseVolume, says: "its class does not name"},
		"another PV is reserved":  {cluster: objects{pvOn("w", "new")}, want: RefuseVolume, says: "PV w is reserved"},
		"it has a rival":          {found: volumes{remembered("v"), remembered("w")}, want: RefuseVolume, says: "PV w was also in use"},
		"a node is starting":      {starting: []string{"slow"}, want: RefuseVolume, says: "node slow has not said yet"},
		"its record is forged": {
			found: volumes{remembered("v", func(f *model.FoundVolume) { f.Remembered.PV.Spec.CSI.Driver = "other" })}, want: RefuseVolume, says: "is not a PV of driver",
		},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				c.Add(tc.cluster...)
				a := newTestAdopter(t, c)
				a.chosen = sets.New(tc.chosen...)
				a.starting = tc.starting
				if tc.twin {
					a.duplicates = map[string][]duplicate{"v": {{"twin", remembered("v")}}}
				}
				if tc.found == nil {
					tc.found = volumes{remembered("v")}
				}

				steps, _ := a.planVolumes(tc.found, tc.unfinished)
				var got AdoptionStep
				for _, step := range steps {
					if step.Volume == "v" {
						got = step
					}
				}
				if got.Action != tc.want || !strings.Contains(got.Reason, tc.says) {
					t.Errorf("the plan is to %q, as %s; want %q, as %s", got.Action, got.Reason, tc.want, tc.says)
				}
				changes := slices.Contains([]AdoptionAction{ReplacePV, CreatePV, FinishPV}, tc.want)
				if (got.do != nil) != changes {
					t.Errorf("a step to %q would write: %t", got.Action, got.do != nil)
				}
			})
		})
	}
}

func TestLostClaimGetsItsPVBackUnderRetain(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		claim := claimOf("v")
		c.Add(claim)
		steps, formerNames := newTestAdopter(t, c).planVolumes([]model.FoundVolume{remembered("v")}, nil)
		if err := new(Admin).Adopt(t.Context(), Adoption{Steps: steps}, func(AdoptionStep) {}); err != nil {
			t.Fatal(err)
		}

		created, err := c.API.CoreV1().PersistentVolumes().Get(t.Context(), "v", metav1.GetOptions{})
		if err != nil {
			t.Fatal(err)
		}
		if pv := model.VolumeOf(created); pv.ClaimUID != claim.UID || pv.Creator != "new" || pv.Deletable {
			t.Errorf("the new PV is %+v", pv)
		}
		if !formerNames.Equal(sets.New("old")) {
			t.Errorf("the node's former names are %v", formerNames)
		}
	})
}

func TestSnapshotsGoOnlyToANodeWhoseNameFitsALabel(t *testing.T) {
	content := &model.Content{Name: "content", Node: "old"}
	for node, want := range map[string]AdoptionAction{"new": RelabelSnapshot, strings.Repeat("n", 64): SkipVolume} {
		if step := new(Admin).planRelabel(content, node); step.Action != want || (step.do != nil) != (want == RelabelSnapshot) {
			t.Errorf("for node %s the step is %+v", node, step)
		}
	}
}

func TestNoPVIsAdoptedUntilItsSnapshotsAre(t *testing.T) {
	refused := errors.New("refused")
	plan := Adoption{Steps: []AdoptionStep{
		{Action: CreatePV, do: func(context.Context) error { return nil }},
		{Action: RelabelSnapshot, do: func(context.Context) error { return refused }},
	}}
	err := new(Admin).Adopt(t.Context(), plan, func(s AdoptionStep) { t.Errorf("the step to %s was done", s.Action) })
	if !errors.Is(err, refused) {
		t.Errorf("it returns %v", err)
	}
}
