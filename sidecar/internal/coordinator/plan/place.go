package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// place finds the plan's target, or checks the one that it has.
func (p *Planner) place(g *group, plan Plan, from string, r Request) (Plan, error) {
	candidates, err := p.candidates(plan, from)
	if err != nil {
		return Plan{}, err
	}
	request := p.request(g, plan.Volumes)
	for _, setback := range r.Setbacks {
		request.FailedOn = append(request.FailedOn, setback.Node)
	}
	var node string
	var statuses []placement.Status
	for _, plan.Volumes = range p.sizings(plan.Volumes, r.MustGrow) {
		request.Needs = p.needs(plan.Volumes, r.Setbacks)
		if node, statuses = placement.Choose(request, candidates); node != "" {
			break
		}
	}
	if node == "" {
		refusal := Refusal{why: "no other node suits. " + strings.TrimSuffix(placement.Summary(request, statuses), "."), NeedsNode: plan.To == ""}
		if plan.To != "" {
			refusal.why = fmt.Sprintf("node %s does not suit: %s", plan.To, statuses[0])
		}
		refusal.Passing = slices.ContainsFunc(statuses, func(s placement.Status) bool { return s.Reason == placement.Unmeasured })
		return Plan{}, refusal
	}
	plan.To = node
	plan.Volumes = slices.DeleteFunc(plan.Volumes, func(v v1alpha1.Volume) bool { return v.From == node })
	p.allotRoom(plan)
	return plan, nil
}

func (p *Planner) candidate(node *model.Node) placement.Candidate {
	candidate := p.View.Candidate(node)
	candidate.Assumed = p.View.Assumed.On(node.Name)
	return candidate
}

func (p *Planner) candidates(plan Plan, from string) (candidates []placement.Candidate, err error) {
	for _, node := range p.View.Nodes.List() {
		wanted := node.Name == plan.To || (plan.To == "" && node.Name != from)
		if !wanted {
			continue
		}
		if err := p.checkTarget(plan, node); err == nil {
			candidates = append(candidates, p.candidate(node))
		} else if plan.To != "" {
			return nil, err
		}
	}
	if len(candidates) == 0 {
		return nil, Refusal{why: "no other node is in service", Passing: true, NeedsNode: true}
	}
	return candidates, nil
}

func (p *Planner) checkTarget(plan Plan, node *model.Node) error {
	if node.Leaving() || (node.Closed() && plan.To == "") {
		return Refuse("node %s is itself being drained", node.Name)
	}
	for _, v := range plan.Volumes {
		if v.From != node.Name && p.View.Admitter(model.AffinityOf(v.Original.Spec.NodeAffinity))(node) {
			return Refuse("the PV of claim %s admits node %s already, so the two nodes may share their storage", v.Claim.Name, node.Name)
		}
	}
	return checkNode(p.View, node.Name)
}

func (p *Planner) claimOf(v v1alpha1.Volume) *model.Claim {
	return cmp.Or(p.View.Claims.Get(cache.Key(v.Claim.Namespace, v.Claim.Name)), &model.Claim{})
}

// needs counts each volume at its size or, if an earlier try found it to hold more, at that.
func (p *Planner) needs(volumes []v1alpha1.Volume, setbacks []v1alpha1.Setback) (needs []placement.Need) {
	for _, v := range volumes {
		need := placement.Need{Class: p.View.Class(p.claimOf(v).Class), Bytes: v.Bytes}
		for _, setback := range setbacks {
			need.Bytes = max(need.Bytes, setback.DataBytes[v.Claim.Name])
		}
		if need.Class != nil {
			needs = append(needs, need)
		}
	}
	return needs
}

// sizings returns the sizes to try, the best first: grown as the claims ask, as they are, and no larger than the claims ask.
// The last is for drivers that give every volume the size of its whole disk.
func (p *Planner) sizings(volumes []v1alpha1.Volume, mustGrow bool) [][]v1alpha1.Volume {
	grown, shrunk, exact := slices.Clone(volumes), slices.Clone(volumes), slices.Clone(volumes)
	for i, v := range volumes {
		asked := cmp.Or(p.claimOf(v).Bytes, v.Bytes)
		grown[i].Bytes = max(v.Bytes, asked)
		exact[i].Bytes = grown[i].Bytes
		if !v.Block {
			shrunk[i].Bytes = min(v.Bytes, asked)
			exact[i].Bytes = asked
		}
	}
	sizings := [][]v1alpha1.Volume{grown, volumes, shrunk}
	if mustGrow {
		sizings = [][]v1alpha1.Volume{grown, exact}
	}
	return slices.CompactFunc(sizings, slices.Equal)
}

// allotRoom tells each volume how much data it may bring. Without quotas, a volume can hold more than its size.
func (p *Planner) allotRoom(plan Plan) {
	h := p.View.Heartbeat(plan.To)
	if h == nil {
		return
	}
	promised := p.View.Assumed.On(plan.To).Bytes
	for _, v := range plan.Volumes {
		promised += v.Bytes
	}
	for i, v := range plan.Volumes {
		if free := h.Space[p.claimOf(v).Class].Free; free != nil {
			plan.Volumes[i].Room = v.Bytes + max(*free-promised, 0)
		}
	}
}

// request describes the pods that will follow a group's present ones, once these volumes have moved.
func (p *Planner) request(g *group, volumes []v1alpha1.Volume) placement.Request {
	leaving := sets.New[string]()
	for _, v := range volumes {
		leaving.Insert(v.Original.Name)
	}
	successors := g.successors()
	for _, pod := range successors {
		for _, c := range p.View.Mounted(pod) {
			if c.Ephemeral {
				leaving.Insert(c.Volume, c.Name)
			}
		}
	}
	request := p.View.Request(nil, successors, nil)
	request.Volumes = slices.DeleteFunc(request.Volumes, func(v placement.Volume) bool { return leaving.Has(v.Name) })
	if len(successors) > 0 {
		request.Cluster = p.View.Nodes.List()
		request.Neighbours = p.neighbours(g)
		request.Attached = p.attached
	}
	return request
}

// attached returns the keys of a pod's claims of the driver. A mover's do not count, as it makes way for the pod that it copies for.
func (p *Planner) attached(pod *model.Pod) (keys []string) {
	for _, c := range p.View.Mounted(pod) {
		pv := p.View.Volumes.Get(c.Volume)
		if p.View.DriverOf(c) == p.View.Driver && (pv == nil || !pv.StandsIn()) {
			keys = append(keys, c.Key())
		}
	}
	return keys
}

// neighbours returns the pods besides a group's that are on a node, or that other moves are taking to one.
func (p *Planner) neighbours(g *group) (neighbours []placement.Neighbour) {
	for _, pod := range g.all.List() {
		if slices.Contains(g.pods, pod) {
			continue
		}
		n := placement.Neighbour{Pod: pod.Pod, Node: p.View.Nodes.Get(pod.Node)}
		if next := p.View.Nodes.Get(p.View.Assumed.Destination(pod.Pod)); next != nil && next != n.Node {
			n = placement.Neighbour{Pod: pod.Successor, Node: next, Leaving: n.Node}
		}
		if n.Node != nil {
			neighbours = append(neighbours, n)
		}
	}
	return neighbours
}

// Obstacle says why the pods of a move that is under way could not run on its target any longer, or returns "".
func (p *Planner) Obstacle(ctx context.Context, to string, volumes []v1alpha1.Volume) (string, error) {
	node := p.View.Nodes.Get(to)
	if node == nil || volumes[0].Original == nil {
		return "", nil
	}
	if node.Leaving() {
		return "it is being drained", nil
	}
	var claims []*model.Claim
	for _, v := range volumes {
		claims = append(claims, p.claimOf(v))
	}
	g, err := p.gather(ctx, claims)
	if errors.As(err, new(Refusal)) {
		return err.Error(), nil
	}
	if err != nil {
		return "", err
	}
	candidate := p.candidate(node)
	candidate.NodeState = placement.Serving // The volumes exist, and the move looks after its nodes.
	_, statuses := placement.Choose(p.request(g, volumes), []placement.Candidate{candidate})
	if status := statuses[0]; status.Reason != placement.None {
		return status.String(), nil
	}
	return "", nil
}

// ObstacleAt says why a claim's pods cannot run on the node that has its volume, or returns "".
func (p *Planner) ObstacleAt(ctx context.Context, c *model.Claim, home string) (string, error) {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: c.Volume}}
	return p.Obstacle(ctx, home, []v1alpha1.Volume{{Claim: c.Subject(), Original: pv}})
}

// planClone plans a clone or restore that is made at its source, and moved to its selected node before it binds.
func (p *Planner) planClone(ctx context.Context, c *model.Claim) (Plan, error) {
	if !p.View.Movable(c) {
		return Plan{}, Refuse("class %s is not annotated %s=allowed", c.Class, names.Move)
	}
	sources, err := p.View.Sources(ctx, p.Sources, []*model.Claim{c})
	if err != nil {
		return Plan{}, Refuse("it waits for %v", err)
	}
	if len(sources) == 0 || sources[0].Node == c.Selected {
		return Plan{To: c.Selected}, nil
	}
	for _, node := range []string{sources[0].Node, c.Selected} {
		if err := p.checkRoom(c, node); err != nil {
			return Plan{}, err
		}
	}
	pvc, err := client.Live{API: p.API.CoreV1()}.PVC(ctx, c.Subject())
	if pvc == nil {
		return Plan{}, cmp.Or(err, Refuse("it has been deleted"))
	}
	class := cmp.Or(p.View.Class(c.Class), &model.Class{StorageClass: &storagev1.StorageClass{}})
	return Plan{To: c.Selected, Volumes: []v1alpha1.Volume{{
		Claim:   c.Subject(),
		From:    sources[0].Node,
		Bytes:   c.Bytes,
		Block:   ptr.Deref(pvc.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock,
		OnePass: true,
		Retain:  ptr.Deref(class.ReclaimPolicy, "") != corev1.PersistentVolumeReclaimDelete,
	}}}, nil
}

func (p *Planner) checkRoom(c *model.Claim, name string) error {
	node := p.View.Nodes.Get(name)
	if err := checkNode(p.View, name); err != nil || node == nil {
		return err
	}
	request := p.View.Request([]*model.Claim{c}, nil, nil)
	request.Among = []string{name}
	if status := placement.Filter(request, p.candidate(node)); status.Reason != placement.None {
		return Refuse("node %s does not suit: %s", name, status)
	}
	return nil
}
