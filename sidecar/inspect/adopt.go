package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/replace"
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

	do func(context.Context) error
}

// Count returns how many steps have one of the actions.
func (a Adoption) Count(actions ...AdoptionAction) int {
	return len(slices.DeleteFunc(slices.Clone(a.Steps), func(s AdoptionStep) bool { return !slices.Contains(actions, s.Action) }))
}

// DriversOn returns the drivers whose sidecar has sent a heartbeat from a node.
func (i *Inspector) DriversOn(ctx context.Context, node string) (drivers []string, err error) {
	leases, err := i.leases(ctx, names.DriverLabel)
	for _, l := range leases {
		if h := model.HeartbeatOf(&l); h != nil && h.Node == node {
			drivers = append(drivers, l.Labels[names.DriverLabel])
		}
	}
	return sets.List(sets.New(drivers...)), err
}

// An adopter plans one adoption.
type adopter struct {
	*clusterState
	replace.Replacer
	// byHandle holds the driver's ordinary PVs, and reserved the PV that each claim's name is promised to.
	byHandle map[string][]*model.Volume
	reserved map[string]string
	// duplicates holds what other nodes report under the same IDs.
	duplicates map[string][]duplicate
}

type duplicate struct {
	node string
	model.FoundVolume
}

// PlanAdoption asks a node which of its volumes have no PV there, and says what Adopt would do about each.
// All that it changes is an annotation on the Node, for as long as it is asking.
func (i *Inspector) PlanAdoption(ctx context.Context, driver, node string) (Adoption, error) {
	plan := Adoption{Driver: driver, Node: node, Steps: []AdoptionStep{}}
	s, err := i.load(ctx, driver)
	if err != nil {
		return plan, err
	}
	found, err := i.unmatchedVolumes(ctx, s, node)
	if err != nil {
		return plan, err
	}
	a := newAdopter(s, replace.Replacer{Live: client.Live{API: i.client.CoreV1()}, Namespace: s.Heartbeat(node).Namespace, Driver: driver, Node: node})
	if a.duplicates, err = i.duplicates(ctx, s, node, found); err != nil {
		return plan, err
	}
	unfinished, err := a.Unfinished(ctx)
	if err != nil {
		return plan, err
	}

	for _, next := range unfinished {
		pv := model.VolumeOf(next)
		found = slices.DeleteFunc(found, func(f model.FoundVolume) bool { return f.ID == pv.Handle })
		plan.Steps = append(plan.Steps, AdoptionStep{
			Action: FinishPV, Volume: pv.Handle, PV: pv.Name, Claim: pv.Claim, Reason: "an earlier run was interrupted",
			do: func(ctx context.Context) error { return a.Finish(ctx, next) },
		})
	}
	// Of several volumes that were made for one claim's name, the newest has its data.
	slices.SortStableFunc(found, func(x, y model.FoundVolume) int { return created(y).Compare(created(x)) })
	formerNames := sets.New[string]()
	for _, f := range found {
		step := a.plan(f)
		if step.Action != "" {
			plan.Steps = append(plan.Steps, step)
		}
		if f.Remembered != nil && step.do != nil {
			formerNames.Insert(f.Remembered.Node)
		} else if step.Action == ReplacePV {
			formerNames.Insert(s.Volumes.Get(step.PV).Creator)
		}
	}
	snapshots, err := i.planSnapshots(ctx, s, node, formerNames)
	if err != nil {
		return plan, err
	}
	plan.Steps = append(plan.Steps, snapshots...)
	slices.SortFunc(plan.Steps, func(x, y AdoptionStep) int {
		return cmp.Or(cmp.Compare(x.Claim, y.Claim), cmp.Compare(x.Volume, y.Volume))
	})
	return plan, nil
}

func created(f model.FoundVolume) time.Time {
	if f.Remembered == nil {
		return time.Time{}
	}
	return f.Remembered.PV.CreationTimestamp.Time
}

func newAdopter(s *clusterState, r replace.Replacer) *adopter {
	a := &adopter{clusterState: s, Replacer: r, byHandle: map[string][]*model.Volume{}, reserved: map[string]string{}}
	for _, pv := range s.Volumes.List() {
		if pv.Driver == r.Driver && !pv.EveryNode {
			a.byHandle[pv.Handle] = append(a.byHandle[pv.Handle], pv)
		}
		if pv.Claim != "" && !pv.Released {
			a.reserved[pv.Claim] = pv.Name
		}
	}
	return a
}

// duplicates asks the other nodes whose heartbeats suggest that they have some of the same volumes.
func (i *Inspector) duplicates(ctx context.Context, s *clusterState, node string, found []model.FoundVolume) (map[string][]duplicate, error) {
	ids, formerNames := sets.New[string](), sets.New[string]()
	for _, f := range found {
		if ids.Insert(f.ID); f.Remembered != nil {
			formerNames.Insert(f.Remembered.Node)
		}
	}
	duplicates := map[string][]duplicate{}
	for _, h := range s.Heartbeats.List() {
		unlisted := state.Overflows(h) && len(found) > 0 && (h.Unclaimed == nil || formerNames.HasAny(h.Unclaimed.Nodes...))
		if h.Node == node || s.Nodes.Get(h.Node) == nil || (!ids.HasAny(h.UnmatchedIDs()...) && !unlisted) {
			continue
		}
		theirs, err := i.unmatchedVolumes(ctx, s, h.Node)
		if err != nil {
			return nil, fmt.Errorf("node %s may have some of the same volumes, and %w", h.Node, err)
		}
		for _, f := range theirs {
			duplicates[f.ID] = append(duplicates[f.ID], duplicate{h.Node, f})
		}
	}
	return duplicates, nil
}

// plan decides about one volume. It returns no action for one that is as it should be.
func (a *adopter) plan(f model.FoundVolume) AdoptionStep {
	step := AdoptionStep{Volume: f.ID}
	pvs := a.byHandle[f.ID]
	if f.Remembered != nil {
		remembered := model.VolumeOf(f.Remembered.PV)
		step.PV, step.Claim = remembered.Name, remembered.Claim
		// Another node's volume may have the same ID, but its PV has another name.
		pvs = slices.DeleteFunc(slices.Clone(pvs), func(pv *model.Volume) bool { return pv.Name != remembered.Name && pv.Creator != f.Remembered.Node })
	}
	if slices.ContainsFunc(pvs, func(pv *model.Volume) bool { return a.OwnerByPV(pv).Node == a.Node }) || (f.Absent && len(pvs) == 0) {
		return AdoptionStep{}
	}
	if len(pvs) > 1 {
		pvs = slices.DeleteFunc(slices.Clone(pvs), func(pv *model.Volume) bool { return a.OwnerByPV(pv).Status == owner.Held })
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
	return a.planCreate(step, f.Remembered.PV)
}

func (s AdoptionStep) to(action AdoptionAction, format string, args ...any) AdoptionStep {
	s.Action, s.Reason = action, fmt.Sprintf(format, args...)
	return s
}

// twinOf returns another node that has the same volume, and not just one with the same ID.
func (a *adopter) twinOf(f model.FoundVolume) string {
	for _, other := range a.duplicates[f.ID] {
		if !other.Absent && (f.Remembered == nil || other.Remembered == nil || other.Remembered.PV.Name == f.Remembered.PV.Name) {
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
	return step.to(ReplacePV, "it was on %s%s%s", cmp.Or(state.When(pv.Creator != "", "node "+pv.Creator), "no known node"),
		state.When(f.Remembered == nil, "; matched by its ID alone"), state.When(pv.Released, "; the PV is Released, and comes back as Retain"))
}

func (a *adopter) planCreate(step AdoptionStep, remembered *corev1.PersistentVolume) AdoptionStep {
	next, claim := a.rehomed(remembered), a.Claims.Get(step.Claim)
	next.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, names.Replaces, string(remembered.UID))
	ref := next.Spec.ClaimRef
	switch {
	case a.Volumes.Get(step.PV) != nil:
		return step.to(RefuseVolume, "a PV of that name exists, for another volume")
	case ref == nil:
		return step.to(SkipVolume, "its PV had no claim, and a new one could be bound by any")
	case claim != nil && claim.Volume == step.PV:
		ref.UID = claim.UID // Only that brings a Lost claim back.
	case claim != nil && claim.Volume != "":
		return step.to(SkipVolume, "its claim's name now has volume %s; delete that claim to get this one", claim.Volume)
	case a.reserved[step.Claim] != "":
		return step.to(SkipVolume, "PV %s is reserved for its claim's name", a.reserved[step.Claim])
	default:
		ref.UID = ""
	}
	a.reserved[step.Claim] = step.PV
	step.do = func(ctx context.Context) error { return a.Create(ctx, next) }
	return step.to(CreatePV, "its PV, from %s, is gone; the new one is Retain", remembered.CreationTimestamp.UTC().Format(time.DateOnly))
}

// Adopt carries out a plan from PlanAdoption, and calls done after each step. It
// can be interrupted at any point: a new plan then has whatever is left to do.
func (*Inspector) Adopt(ctx context.Context, plan Adoption, done func(AdoptionStep)) error {
	// Snapshots go first: once the PVs are adopted, nothing tells the node's former names.
	if err := carryOut(ctx, plan, true, done); err != nil {
		return err
	}
	return carryOut(ctx, plan, false, done)
}

func carryOut(ctx context.Context, plan Adoption, snapshots bool, done func(AdoptionStep)) (errs error) {
	var steps errgroup.Group
	var mu sync.Mutex
	steps.SetLimit(16)
	for _, step := range plan.Steps {
		if step.do == nil || (step.Action == RelabelSnapshot) != snapshots || ctx.Err() != nil {
			continue
		}
		steps.Go(func() error {
			err := step.do(ctx)
			mu.Lock()
			defer mu.Unlock()
			if errs = errors.Join(errs, err); err == nil {
				done(step)
			}
			return nil
		})
	}
	_ = steps.Wait() // The errors are in errs, so that one step's does not hide the others'.
	return cmp.Or(errs, ctx.Err())
}
