package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/plan"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// A Move is one claim's move, with what it takes to ask for it and to follow it.
type Move struct {
	survey.Move

	uid types.UID
	// home is the coordinator's namespace, and object the name of the VolumeMove there once that is known.
	home, object string
	// spec is set for the one claim that asks for a planned move. That takes its pod's others along.
	spec *v1alpha1.VolumeMoveSpec
	// leader names that claim.
	leader string
}

// MovePlanned is the phase of a move that could be asked for.
const MovePlanned = "Planned"

func (m Move) ref() *corev1.ObjectReference { return model.ClaimRef(m.Namespace, m.Claim, m.uid) }

func (m Move) refused(why string) Move {
	m.Phase, m.Message = string(v1alpha1.Refused), why
	return m
}

func moveOf(c *model.Claim) Move {
	return Move{Move: survey.MoveOf(c), uid: c.UID, object: c.Move().Status.Move, leader: c.Name}
}

// PlanClaimMove plans the move of a claim, and of those that must share its node. An empty to lets placement choose.
// A move that has been asked for already comes back as it stands.
func (ad *Admin) PlanClaimMove(ctx context.Context, namespace, name, to string) ([]Move, error) {
	pvc, err := ad.cluster.API.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	c := model.ClaimOf(pvc)
	driver, err := ad.cluster.DriverOf(ctx, c)
	if err != nil {
		return nil, err
	}
	if c.Volume == "" || driver == "" {
		return []Move{moveOf(c).refused("it is not bound to a CSI volume")}, nil
	}
	s, err := ad.cluster.Load(ctx, driver)
	if err != nil {
		return nil, err
	}
	return ad.plannerFor(s).planMove(ctx, c, to, v1alpha1.ReasonRequested)
}

// PlanNodeMove plans the moves that would leave a node with no claim's volume, of one namespace or of
// metav1.NamespaceAll. It also counts the claims of other namespaces on the node.
func (ad *Admin) PlanNodeMove(ctx context.Context, namespace, node, to string) (moves []Move, others int, err error) {
	drivers, err := ad.cluster.DriversOn(ctx, node)
	if err != nil {
		return nil, 0, err
	}
	if len(drivers) == 0 {
		return nil, 0, fmt.Errorf("no sidecar has sent a heartbeat from node %s", node)
	}
	for _, driver := range drivers {
		s, err := ad.cluster.Load(ctx, driver)
		if err != nil {
			return nil, 0, err
		}
		planner := ad.plannerFor(s)
		for _, c := range claimsOn(s, node) {
			if namespace != metav1.NamespaceAll && c.Namespace != namespace {
				others++
				continue
			}
			if slices.ContainsFunc(moves, func(m Move) bool { return m.uid == c.UID }) {
				continue
			}
			more, err := planner.planMove(ctx, c, to, v1alpha1.ReasonDrain)
			if err != nil {
				return nil, 0, err
			}
			moves = append(moves, more...)
		}
	}
	slices.SortFunc(moves, func(a, b Move) int { return a.Compare(b.Move) })
	return moves, others, nil
}

// claimsOn returns the claims whose volumes are on a node or are leaving it, by name. Ephemeral ones go with their pods.
func claimsOn(s *survey.State, node string) []*model.Claim {
	ownerOf := s.Owners()
	var claims []*model.Claim
	for _, c := range s.Claims.List() {
		pv := s.Volumes.Get(c.Volume)
		ownVolume := pv != nil && s.Origin(pv) != "" && pv.StandsFor() == ""
		here := ownVolume && !c.Ephemeral && ownerOf(pv).Node == node
		status := c.Move().Status
		leaving := status.Phase.UnderWay() && status.From == node && s.Class(c.Class) != nil
		if here || leaving {
			claims = append(claims, c)
		}
	}
	slices.SortFunc(claims, func(a, b *model.Claim) int { return cmp.Compare(a.Key(), b.Key()) })
	return claims
}

// A movePlanner plans one driver's moves, each with those before it in mind.
type movePlanner struct {
	*plan.Planner
	state *survey.State
}

func (ad *Admin) plannerFor(s *survey.State) movePlanner {
	var pods *plan.Pods
	listOnce := func(ctx context.Context) (*plan.Pods, error) {
		if pods != nil {
			return pods, nil
		}
		pods = plan.NewPods(ad.cluster.API.CoreV1())
		return pods, pods.Load(ctx)
	}
	for _, c := range s.Claims.List() {
		if status := c.Move().Status; status.Phase.UnderWay() && status.Phase != v1alpha1.Reverting {
			coming := []v1alpha1.Volume{{Claim: c.Subject(), Bytes: c.Bytes}}
			s.Assumed.Expect(plan.Arrivals(s.View, status.To, coming, status.Phase != v1alpha1.Preparing))
		}
	}
	return movePlanner{&plan.Planner{View: s.View, API: ad.cluster.API, Sources: ad.cluster.Sources, Pods: listOnce}, s}
}

func (p movePlanner) planMove(ctx context.Context, c *model.Claim, to, reason string) ([]Move, error) {
	m := moveOf(c)
	m.home = p.state.Namespace
	switch under := survey.MoveAsked(c) && !m.Ended(); {
	case under && (to == "" || to == m.To):
		return []Move{m}, nil
	case under:
		return []Move{m.refused("it is being moved to " + m.To + " already; cancel that first")}, nil
	}
	m.Move = survey.Move{Namespace: c.Namespace, Claim: c.Name, From: p.View.NodeOf(c), To: to, Phase: MovePlanned}
	if !p.View.Moves {
		return []Move{m.refused("moves are off, as no coordinator runs with --mover-image, its permissions and the VolumeMove CRD")}, nil
	}
	planned, err := p.Plan(ctx, plan.Request{Claims: []*model.Claim{c}, To: to})
	if errors.As(err, new(plan.Refusal)) {
		return []Move{m.refused(err.Error())}, nil
	} else if err != nil {
		return nil, err
	}
	if len(planned.Volumes) == 0 {
		m.Phase, m.Message = string(v1alpha1.Done), "it is there already"
		return []Move{m}, nil
	}
	p.View.Assumed.Expect(plan.Arrivals(p.View, planned.To, planned.Volumes, false))

	var moves []Move
	first := planned.Volumes[0]
	m.To, m.leader = planned.To, first.Claim.Name
	for _, v := range planned.Volumes {
		m.Claim, m.uid, m.From = v.Claim.Name, v.Claim.UID, v.From
		if m.Plan, m.Message, err = p.describe(ctx, v, planned.Pods); err != nil {
			return nil, err
		}
		moves = append(moves, m)
	}
	moves[0].spec = &v1alpha1.VolumeMoveSpec{Namespace: c.Namespace, Claims: []string{first.Claim.Name}, To: to, Reason: reason}
	if to == "" {
		moves[0].spec.From = first.From
	}
	return moves, nil
}

// describe says what the move of one volume will do, and whether it will wait for a pod's owner.
func (p movePlanner) describe(ctx context.Context, v v1alpha1.Volume, pods []*plan.Pod) (_ *survey.MovePlan, wait string, err error) {
	described := &survey.MovePlan{Bytes: v.Bytes}
	if c := p.View.Claims.Get(cache.Key(v.Claim.Namespace, v.Claim.Name)); c != nil && p.View.Class(c.Class) != nil {
		described.MaxDowntime.Duration = p.View.Class(c.Class).MaxDowntime
	}
	// Someone who may not list these two still gets the rest.
	described.Snapshots, err = p.Sources.Dependents(ctx, model.VolumeOf(v.Original), v.From)
	if err != nil && !apierrors.IsForbidden(err) {
		return nil, "", err
	}
	budgets, err := p.API.PolicyV1().PodDisruptionBudgets(v.Claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil && !apierrors.IsForbidden(err) {
		return nil, "", fmt.Errorf("list PodDisruptionBudgets: %w", err)
	}
	for _, pod := range pods {
		if pod.Absent || pod.Node == "" || !slices.Contains(pod.Claims, v.Claim.Name) {
			continue
		}
		described.LivePass = !v.OnePass
		why, err := p.WhyNotEvict(ctx, pod.Namespace, pod.Controller)
		if err != nil {
			return nil, "", err
		}
		if why != "" {
			wait = fmt.Sprintf("the move will wait for pod %s to end, or for you to delete it, as %s", pod.Name, why)
			continue
		}
		described.Pods = append(described.Pods, pod.Name)
		for _, budget := range budgets.Items {
			selector, err := metav1.LabelSelectorAsSelector(budget.Spec.Selector)
			if err == nil && selector.Matches(pod.Labels) && budget.Status.DisruptionsAllowed == 0 && !slices.Contains(described.Budgets, budget.Name) {
				described.Budgets = append(described.Budgets, budget.Name)
			}
		}
	}
	return described, wait, nil
}
