package move

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// maxClaims bounds the claims that move together.
const maxClaims = 32

// A Refusal says why a claim cannot be moved now.
type Refusal string

func (r Refusal) Error() string { return string(r) }

func refuse(format string, args ...any) error { return Refusal(fmt.Sprintf(format, args...)) }

// A Plan says which claims go where. It has none if they are all there already.
type Plan struct {
	To     string
	Claims []Placed
	// Pods mount the claims.
	Pods []*corev1.Pod
}

// Placed is a claim, and the node that has its data.
type Placed struct {
	*model.Claim
	From string
}

// A Planner plans moves from one moment's view. The coordinator and the move command both go by it.
type Planner struct {
	View    *state.View
	Sources datasource.Client

	pods    map[string][]*corev1.Pod
	running *state.RunningPods
	assumed map[string]placement.Assumed
}

// Assume counts a volume that is on its way to a node.
func (p *Planner) Assume(c *model.Claim, node string) {
	if p.assumed == nil {
		p.assumed = map[string]placement.Assumed{}
	}
	a := p.assumed[node]
	if a.ByClass == nil {
		a.ByClass = map[string]int64{}
	}
	a.ByClass[c.Class] += c.Bytes
	a.Volumes, a.Bytes = a.Volumes+1, a.Bytes+c.Bytes
	p.assumed[node] = a
}

// Plan plans the move of a claim, with those that must share its node. request is a node or names.AnyNode. The error may be a Refusal.
func (p *Planner) Plan(ctx context.Context, c *model.Claim, request string) (Plan, error) {
	if c.Volume == "" {
		return p.planCopy(ctx, c)
	}
	from, err := Source(p.View, c)
	if err != nil {
		return Plan{}, err
	}
	if request != names.AnyNode && p.View.Nodes.Get(request) == nil {
		return Plan{}, refuse("there is no node %.64q", request)
	}
	claims, pods, err := p.colocated(ctx, c)
	if err != nil {
		return Plan{}, err
	}
	plan := Plan{To: request, Pods: pods}
	for _, other := range claims {
		if asked := other.Move(); other.UID != c.UID && asked.Request != "" && !asked.Answered() && asked.Request != names.AnyNode {
			if plan.To != names.AnyNode && plan.To != asked.Request {
				return Plan{}, refuse("claim %s must share its node, but asks for node %s", other.Name, asked.Request)
			}
			plan.To = asked.Request
		}
	}
	for _, other := range claims {
		if p.View.NodeOf(other) == plan.To {
			continue
		}
		from, err := Source(p.View, other)
		if err != nil {
			return Plan{}, refuse("claim %s must share its node, but %v", other.Name, err)
		}
		plan.Claims = append(plan.Claims, Placed{other, from})
	}
	if len(plan.Claims) == 0 {
		return plan, nil
	}
	return p.place(ctx, plan, from, c.Move().Status.To)
}

// Source returns the node that a bound claim would be moved from, or a Refusal. It reads only the view.
func Source(v *state.View, c *model.Claim) (string, error) {
	pv := v.Volumes.Get(c.Volume)
	switch {
	case !c.Bound || pv == nil || c.Terminating || pv.Terminating:
		return "", refuse("it is not bound, or is being deleted")
	case v.Class(c.Class) == nil || !v.Class(c.Class).AllowsMoves:
		return "", refuse("class %s is not annotated %s=allowed", c.Class, names.Move)
	case pv.EveryNode:
		return "", refuse("it has a volume on every node")
	case pv.StandsFor() != "":
		return "", refuse("its PV is part of a move, or is left from one")
	case c.Ephemeral:
		return "", refuse("it is ephemeral, and is deleted with its pod")
	case !pv.Provisioned:
		return "", refuse("its PV was written by hand")
	case pv.Affinity == "":
		return "", refuse("its PV has no node affinity, so nothing would keep its pod on the new node")
	}
	node := v.Owner(pv).Node
	if node == "" {
		return "", refuse("no node is known to hold its volume")
	}
	return node, checkNode(v, node)
}

func checkNode(v *state.View, node string) error {
	if state := v.NodeState(node); state != placement.Serving && state != placement.Failing {
		return refuse("node %s is out of service (%s)", node, state)
	}
	if !v.Heartbeat(node).Stages {
		return refuse("the sidecar on node %s is too old to take part in a move", node)
	}
	return nil
}

// colocated returns the driver's claims that must share a node with c, through any chain of pods and groups, and their pods.
func (p *Planner) colocated(ctx context.Context, c *model.Claim) (claims []*model.Claim, pods []*corev1.Pod, err error) {
	all, err := p.podsIn(ctx, c.Namespace)
	join := func(others []*model.Claim) {
		for _, other := range others {
			pv := p.View.Volumes.Get(other.Volume)
			if pv != nil && p.View.Origin(pv) != "" && !other.Ephemeral && !slices.ContainsFunc(claims, func(c *model.Claim) bool { return c.UID == other.UID }) {
				claims = append(claims, other)
			}
		}
	}
	claims = []*model.Claim{c}
	for i := 0; i < len(claims) && err == nil; i++ {
		join(p.View.Group(claims[i]))
		for _, pod := range all {
			if model.Mounts(pod, claims[i].Name) && !slices.Contains(pods, pod) {
				pods = append(pods, pod)
				join(p.View.Mounted(model.SuccessorOf(pod)))
			}
		}
		if len(claims) > maxClaims {
			err = refuse("it must share its node with more than %d claims", maxClaims)
		}
	}
	return claims, pods, err
}

func (p *Planner) podsIn(ctx context.Context, namespace string) ([]*corev1.Pod, error) {
	if p.pods == nil {
		p.pods, p.running = map[string][]*corev1.Pod{}, &state.RunningPods{API: p.Sources.Core}
	}
	if _, listed := p.pods[namespace]; !listed {
		pods := cache.New(p.Sources.Core.Pods(namespace), cache.Selector{}, func(pod *corev1.Pod) *corev1.Pod {
			if len(model.SuccessorOf(pod).Claims) == 0 {
				return nil
			}
			return pod
		})
		if err := pods.Load(ctx); err != nil {
			return nil, fmt.Errorf("list pods: %w", err)
		}
		p.pods[namespace] = pods.List()
	}
	return p.pods[namespace], nil
}

// request describes a plan's claims, for the pods that will follow the present ones.
func (p *Planner) request(plan Plan) placement.Request {
	var successors []*model.Pod
	leaving := sets.New[string]()
	for _, object := range plan.Pods {
		pod := model.SuccessorOf(object)
		successors = append(successors, pod)
		for _, c := range p.View.Mounted(pod) {
			if c.Ephemeral {
				leaving.Insert(c.Volume, c.Name)
			}
		}
	}
	request := p.View.Request(nil, successors, nil)
	for _, c := range plan.Claims {
		if leaving.Insert(c.Volume); p.View.Class(c.Class) != nil {
			request.Needs = append(request.Needs, placement.Need{Class: p.View.Class(c.Class), Bytes: c.Bytes})
		}
	}
	request.Volumes = slices.DeleteFunc(request.Volumes, func(v placement.Volume) bool { return leaving.Has(v.Name) })
	return request
}

// place finds the plan's target, or checks the one that it has. lastTried is the last resort.
func (p *Planner) place(ctx context.Context, plan Plan, from, lastTried string) (Plan, error) {
	request := p.request(plan)
	request.FailedOn = []string{lastTried}
	var candidates []placement.Candidate
	for _, node := range p.View.Nodes.List() {
		if err := p.checkTarget(plan, node); node.Name == plan.To && err != nil {
			return Plan{}, err
		} else if node.Name == plan.To || (plan.To == names.AnyNode && node.Name != from && err == nil) {
			candidate := p.View.Candidate(node)
			candidate.Assumed = p.assumed[node.Name]
			candidates = append(candidates, candidate)
		}
	}
	choice, err := p.choose(ctx, request, candidates)
	switch {
	case err != nil:
		return Plan{}, err
	case len(candidates) == 0:
		return Plan{}, refuse("no other node is in service")
	case choice.Node == "" && plan.To != names.AnyNode:
		return Plan{}, refuse("node %s does not suit: %s", plan.To, choice.Statuses[0])
	case choice.Node == "":
		return Plan{}, refuse("no other node suits. %s", strings.TrimSuffix(placement.Summary(request, choice.Statuses), "."))
	}
	plan.To = choice.Node
	plan.Claims = slices.DeleteFunc(plan.Claims, func(c Placed) bool { return c.From == plan.To })
	return plan, nil
}

func (p *Planner) checkTarget(plan Plan, node *model.Node) error {
	for _, c := range plan.Claims {
		if pv := p.View.Volumes.Get(c.Volume); pv != nil && c.From != node.Name && p.View.Admitter(pv.Affinity)(node) {
			return refuse("the PV of claim %s admits node %s already, so the two nodes may share their storage", c.Name, node.Name)
		}
	}
	return checkNode(p.View, node.Name)
}

func (p *Planner) choose(ctx context.Context, request placement.Request, candidates []placement.Candidate) (state.Choice, error) {
	return state.ChooseChecked(ctx, p.running, func(check func(state.Choice) bool) state.Choice {
		choice := state.Choice{Batch: state.Batch{Pods: request.Pods}}
		request.Neighbours = p.View.Neighbours(p.running, state.NotPlaced)
		choice.Node, choice.Statuses = placement.Choose(request, candidates)
		check(choice)
		return choice
	})
}

// obstacle says why the pods of a move's claims could not run on its target any longer, or returns "".
func (p *Planner) obstacle(ctx context.Context, r *Record) (string, error) {
	c, node := p.View.Claims.Get(r.Volumes[0].claimKey()), p.View.Nodes.Get(r.To)
	if c == nil || node == nil || r.Volumes[0].Original == nil {
		return "", nil
	}
	claims, pods, err := p.colocated(ctx, c)
	if err != nil || len(pods) == 0 {
		return "", err
	}
	plan := Plan{Pods: pods}
	for _, other := range claims {
		if slices.Contains(r.claimKeys(), other.Key()) {
			plan.Claims = append(plan.Claims, Placed{Claim: other})
		}
	}
	request := p.request(plan)
	request.Needs = nil // The volumes exist.
	choice, err := p.choose(ctx, request, []placement.Candidate{p.View.Candidate(node)})
	if err != nil || choice.Node != "" || choice.Statuses[0].Reason.AboutStorage() {
		return "", err
	}
	return choice.Statuses[0].String(), nil
}

// planCopy plans a clone or restore that is made at its source, and moved to its selected node before it binds.
func (p *Planner) planCopy(ctx context.Context, c *model.Claim) (Plan, error) {
	if !p.View.Movable(c) {
		return Plan{}, refuse("class %s is not annotated %s=allowed", c.Class, names.Move)
	}
	sources, err := p.View.Sources(ctx, p.Sources, []*model.Claim{c})
	if err != nil {
		return Plan{}, refuse("it waits for %v", err)
	}
	if len(sources) == 0 || sources[0].Node == c.Selected {
		return Plan{To: c.Selected}, nil
	}
	for _, node := range []string{sources[0].Node, c.Selected} {
		if err := checkNode(p.View, node); err != nil {
			return Plan{}, err
		}
		request := placement.Request{Needs: []placement.Need{{Class: p.View.Class(c.Class), Bytes: c.Bytes}}, Among: []string{node}}
		if object := p.View.Nodes.Get(node); object != nil {
			if status := placement.Filter(request, p.View.Candidate(object)); status.Reason != placement.None {
				return Plan{}, refuse("node %s does not suit: %s", node, status)
			}
		}
	}
	return Plan{To: c.Selected, Claims: []Placed{{c, sources[0].Node}}}, nil
}
