package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/replace"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// An Adoption is a plan for giving one node's volumes their PVs back.
type Adoption struct {
	Driver string         `json:"driver"`
	Node   string         `json:"node"`
	Steps  []AdoptionStep `json:"steps"`
}

// An AdoptionAction is what an adoption does about one volume.
type AdoptionAction string

// The actions.
const (
	// ReplacePV makes a PV that points elsewhere again, under its name.
	ReplacePV AdoptionAction = "replace"
	// CreatePV writes a PV that is gone, as Retain.
	CreatePV AdoptionAction = "create"
	// FinishPV completes a replacement that was interrupted.
	FinishPV AdoptionAction = "finish"
	// RelabelSnapshot sends a snapshot that was on the same disk to the node.
	RelabelSnapshot AdoptionAction = "relabel"
	// SkipVolume leaves a volume that cannot or need not have a PV.
	SkipVolume AdoptionAction = "skip"
	// RefuseVolume leaves a volume whose adoption would not be safe now.
	RefuseVolume AdoptionAction = "refuse"
)

// An AdoptionStep is about one volume.
type AdoptionStep struct {
	Action AdoptionAction `json:"action"`
	Volume string         `json:"volume"`
	PV     string         `json:"pv,omitempty"`
	// Content is set, in place of PV, for a step about a snapshot.
	Content string `json:"content,omitempty"`
	// Claim is "namespace/name".
	Claim  string `json:"claim,omitempty"`
	Reason string `json:"reason"`
	// Secrets are those that a new PV refers to, each as "namespace/name".
	Secrets []string `json:"secrets,omitempty"`

	do func(context.Context) error
}

// Count returns how many steps have one of the actions.
func (a Adoption) Count(actions ...AdoptionAction) int {
	count := 0
	for _, step := range a.Steps {
		if slices.Contains(actions, step.Action) {
			count++
		}
	}
	return count
}

// An adopter plans one adoption.
type adopter struct {
	*survey.State
	replace.Replacer
	// byHandle holds the driver's ordinary PVs, and reserved the PV that each claim's name is promised to.
	byHandle map[string][]*model.Volume
	reserved map[string]*model.Volume
	// chosen names the PVs that the admin has settled on.
	chosen sets.Set[string]
	// candidates holds the node's volumes without a PV, by the key of their claim.
	candidates map[string][]*model.Remembered
	// starting are the nodes that have not said yet which volumes they have.
	starting []string
	// duplicates holds what other nodes report under the same IDs.
	duplicates map[string][]duplicate
}

type duplicate struct {
	node string
	model.FoundVolume
}

// PlanAdoptions asks a node which of its volumes have no PV there, and says what Adopt would do about each.
// There is a plan for each driver that is named or, if none is, for each of the node's.
// All that it changes is an annotation on the Node, for as long as it is asking. chosen names the PVs to use where there is doubt.
func (ad *Admin) PlanAdoptions(ctx context.Context, node string, drivers, chosen []string) (plans []Adoption, err error) {
	if len(drivers) == 0 {
		drivers, err = ad.cluster.DriversOn(ctx, node)
	} else {
		drivers, err = ad.cluster.FindDrivers(ctx, drivers)
	}
	if err != nil {
		return nil, err
	}
	if len(drivers) == 0 {
		return nil, fmt.Errorf("no sidecar has sent a heartbeat from node %s; name the node that has the disk now, once its sidecar runs", node)
	}
	for _, driver := range drivers {
		plan, err := ad.planAdoption(ctx, driver, node, chosen)
		if err != nil {
			return nil, err
		}
		plans = append(plans, plan)
	}
	return plans, nil
}

func (ad *Admin) planAdoption(ctx context.Context, driver, node string, chosen []string) (Adoption, error) {
	plan := Adoption{Driver: driver, Node: node, Steps: []AdoptionStep{}}
	s, err := ad.cluster.Load(ctx, driver)
	if err != nil {
		return plan, err
	}
	if s.LeaseNamespaces.Len() > 1 {
		// Anyone can write a Lease in a namespace of their own, and pose as the node.
		return plan, fmt.Errorf("driver %s has Leases in the namespaces %v; delete those that are not its sidecars'", driver, sets.List(s.LeaseNamespaces))
	}
	found, err := ad.unmatchedVolumes(ctx, s, node)
	if err != nil {
		return plan, err
	}
	a := newAdopter(s, replace.Replacer{Live: ad.live(), Namespace: s.Heartbeat(node).Namespace, Driver: driver, Node: node})
	a.chosen = sets.New(chosen...)
	if a.starting, err = s.StartingNodes(ctx); err != nil {
		return plan, err
	}
	if a.duplicates, err = ad.duplicates(ctx, s, node, found); err != nil {
		return plan, err
	}
	unfinished, err := a.Unfinished(ctx)
	if err != nil {
		return plan, err
	}
	steps, formerNames := a.planVolumes(found, unfinished)
	snapshots, err := ad.planSnapshots(ctx, s, node, formerNames)
	if err != nil {
		return plan, err
	}
	plan.Steps = append(plan.Steps, slices.Concat(steps, snapshots)...)
	slices.SortFunc(plan.Steps, func(x, y AdoptionStep) int {
		return cmp.Or(cmp.Compare(x.Claim, y.Claim), cmp.Compare(x.Volume, y.Volume))
	})
	return plan, nil
}

// planVolumes decides about each of the node's volumes. It also returns the names that the node had when it held those to adopt.
func (a *adopter) planVolumes(found []model.FoundVolume, unfinished []*corev1.PersistentVolume) ([]AdoptionStep, sets.Set[string]) {
	var steps []AdoptionStep
	for _, next := range unfinished {
		step := a.planFinish(next)
		steps = append(steps, step)
		found = slices.DeleteFunc(found, func(f model.FoundVolume) bool { return f.ID == step.Volume })
	}
	for _, f := range found {
		current := !f.Absent && !f.Superseded
		if current && f.Remembered != nil && wellFormed(f, a.Driver) {
			claim := model.VolumeOf(f.Remembered.PV).Claim
			a.candidates[claim] = append(a.candidates[claim], f.Remembered)
		}
	}
	formerNames := sets.New[string]()
	for _, f := range found {
		step := a.plan(f)
		if step.Action != "" {
			steps = append(steps, step)
		}
		if f.Remembered != nil && step.do != nil {
			formerNames.Insert(f.Remembered.Node)
		} else if step.Action == ReplacePV {
			formerNames.Insert(a.Volumes.Get(step.PV).Creator)
		}
	}
	return steps, formerNames
}

func (a *adopter) planFinish(next *corev1.PersistentVolume) AdoptionStep {
	pv := model.VolumeOf(next)
	return AdoptionStep{
		Action: FinishPV, Volume: pv.Handle, PV: pv.Name, Claim: pv.Claim, Reason: "an earlier run was interrupted",
		do: func(ctx context.Context) error { return a.Finish(ctx, next) },
	}
}

func newAdopter(s *survey.State, r replace.Replacer) *adopter {
	a := &adopter{
		State: s, Replacer: r, byHandle: map[string][]*model.Volume{},
		reserved: map[string]*model.Volume{}, candidates: map[string][]*model.Remembered{},
	}
	for _, pv := range s.Volumes.List() {
		if pv.Driver == r.Driver && !pv.EveryNode {
			a.byHandle[pv.Handle] = append(a.byHandle[pv.Handle], pv)
		}
		if pv.Claim != "" && !pv.Released {
			a.reserved[pv.Claim] = pv
		}
	}
	return a
}

// duplicates asks the other nodes whose heartbeats suggest that they have some of the same volumes.
func (ad *Admin) duplicates(ctx context.Context, s *survey.State, node string, found []model.FoundVolume) (map[string][]duplicate, error) {
	ids, formerNames := sets.New[string](), sets.New[string]()
	for _, f := range found {
		ids.Insert(f.ID)
		if f.Remembered != nil {
			formerNames.Insert(f.Remembered.Node)
		}
	}
	duplicates := map[string][]duplicate{}
	for _, h := range s.Heartbeats.List() {
		isOtherNode := h.Node != node && s.Nodes.Get(h.Node) != nil
		if !isOtherNode || !mayHaveAny(h, ids, formerNames) {
			continue
		}
		theirs, err := ad.unmatchedVolumes(ctx, s, h.Node)
		if err != nil {
			return nil, fmt.Errorf("node %s may have some of the same volumes, and %w", h.Node, err)
		}
		for _, f := range theirs {
			duplicates[f.ID] = append(duplicates[f.ID], duplicate{h.Node, f})
		}
	}
	return duplicates, nil
}

// mayHaveAny reports whether a heartbeat lists one of the IDs, or leaves out volumes that may be from the same disk.
func mayHaveAny(h *model.Heartbeat, ids, formerNames sets.Set[string]) bool {
	if ids.HasAny(h.UnmatchedIDs()...) {
		return true
	}
	if ids.Len() == 0 || !state.Overflows(h) {
		return false
	}
	return h.Unclaimed == nil || formerNames.HasAny(h.Unclaimed.Nodes...)
}

// plan decides about one volume. It returns no action for one that is as it should be.
func (a *adopter) plan(f model.FoundVolume) AdoptionStep {
	step := AdoptionStep{Volume: f.ID}
	if f.Remembered != nil {
		if !wellFormed(f, a.Driver) {
			return step.to(RefuseVolume, "the node's record of it is not a PV of driver %s for that volume", a.Driver)
		}
		remembered := model.VolumeOf(f.Remembered.PV)
		step.PV, step.Claim = remembered.Name, remembered.Claim
	}
	pvs := a.pvsOf(f)
	pointsHere := slices.ContainsFunc(pvs, func(pv *model.Volume) bool { return a.OwnerByPV(pv).Node == a.Node })
	whollyGone := f.Absent && len(pvs) == 0
	if pointsHere || whollyGone {
		return AdoptionStep{}
	}
	if len(pvs) > 1 {
		pvs = slices.DeleteFunc(pvs, func(pv *model.Volume) bool { return a.OwnerByPV(pv).Status == owner.Held })
		pvs = withoutStandIns(pvs)
	}
	if len(pvs) == 1 {
		step.PV, step.Claim = pvs[0].Name, pvs[0].Claim
	}

	switch twin := a.twinOf(f); {
	case f.Absent:
		return step.to(SkipVolume, "the node remembers it, but its driver does not have it")
	case len(pvs) == 0 && f.Remembered == nil:
		return step.to(SkipVolume, "no PV names it, and the node has no record of its claim")
	case len(pvs) > 1:
		return step.to(RefuseVolume, "PVs %s and %s both name it, and the node has no record to tell which is right", pvs[0].Name, pvs[1].Name)
	case twin != "":
		return step.to(RefuseVolume, "node %s reports the same volume; take one of the two disks away", twin)
	case len(pvs) == 1:
		return a.planReplace(step, pvs[0], f)
	}
	return a.planCreate(step, f)
}

// pvsOf returns the PVs that may mean a volume. Another node's volume may have the same ID, but its PV has another name.
func (a *adopter) pvsOf(f model.FoundVolume) (pvs []*model.Volume) {
	if f.Remembered == nil {
		return slices.Clone(a.byHandle[f.ID])
	}
	for _, pv := range a.byHandle[f.ID] {
		// Once a move has superseded the volume, the claim's own PV means another, whatever its ID.
		madeThere := pv.Creator == f.Remembered.Node && !f.Superseded
		if pv.Name == f.Remembered.PV.Name || madeThere {
			pvs = append(pvs, pv)
		}
	}
	return pvs
}

// withoutStandIns drops a move's own PV if the one that it stands for is among pvs. A late write can leave both.
func withoutStandIns(pvs []*model.Volume) []*model.Volume {
	present := sets.New[string]()
	for _, pv := range pvs {
		present.Insert(pv.Name)
	}
	return slices.DeleteFunc(pvs, func(pv *model.Volume) bool { return pv.StandsIn() && present.Has(pv.StandsFor()) })
}

func (s AdoptionStep) to(action AdoptionAction, format string, args ...any) AdoptionStep {
	s.Action, s.Reason = action, fmt.Sprintf(format, args...)
	return s
}

// twinOf returns another node that has the same volume, and not just one with the same ID.
func (a *adopter) twinOf(f model.FoundVolume) string {
	for _, other := range a.duplicates[f.ID] {
		if other.Absent || other.Superseded || f.Superseded {
			continue
		}
		bothRemembered := f.Remembered != nil && other.Remembered != nil && other.Remembered.PV != nil
		if !bothRemembered || other.Remembered.PV.UID == f.Remembered.PV.UID {
			return other.node
		}
	}
	return ""
}

func (a *adopter) rehomed(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	return volume.Rehomed(pv, a.Node, a.Heartbeat(a.Node).Segment, a.Nodes.Get(a.Node).Labels)
}

func (a *adopter) planReplace(step AdoptionStep, pv *model.Volume, f model.FoundVolume) AdoptionStep {
	if holder := a.OwnerByPV(pv).Node; holder != "" {
		return step.to(RefuseVolume, "its PV points to node %s, which still exists; delete that Node if it is gone for good", holder)
	}
	if pv.MovedBy() != "" {
		return step.to(RefuseVolume, "its PV is part of move %s; run this again once that has ended", pv.MovedBy())
	}
	step.do = func(ctx context.Context) error { return a.Replace(ctx, pv.Name, pv.UID, a.rehomed) }
	reason := "it was on no known node"
	if pv.Creator != "" {
		reason = "it was on node " + pv.Creator
	}
	if f.Remembered == nil {
		reason += "; matched by its ID alone"
	}
	if pv.Released {
		reason += "; the PV is Released, and comes back as Retain"
	}
	return step.to(ReplacePV, "%s", reason)
}

// String renders the plan for a terminal.
func (a Adoption) String() string {
	p := survey.NewPage()
	if len(a.Steps) == 0 {
		p.Line("Every volume of driver %s that node %s knows of has its PV.", a.Driver, a.Node)
		return p.String()
	}
	p.Line("Driver %s on node %s:\n\n  ACTION\tCLAIM\tPV\tVOLUME\tWHY", a.Driver, a.Node)
	for _, s := range a.Steps {
		p.Line("  %s\t%s\t%s\t%s\t%s", s.Action, cmp.Or(s.Claim, "-"), cmp.Or(s.PV, s.Content, "-"), s.Volume, s.Reason)
	}
	return p.String()
}
