// Package plan works out which claims a move takes where, and refuses one whose pods
// the scheduler would not place. The coordinator and the move command both go by it.
package plan

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/replace"
)

// maxClaims bounds the claims that move together.
const maxClaims = 32

// A Refusal says why a claim cannot be moved now.
type Refusal struct {
	why string
	// Passing refusals are for a node that is out of service, as it is in an upgrade.
	Passing bool
	// NeedsNode refusals are those that a new node might end.
	NeedsNode bool
}

func (r Refusal) Error() string { return r.why }

// Refuse returns a Refusal.
func Refuse(format string, args ...any) error { return Refusal{why: fmt.Sprintf(format, args...)} }

// A Request asks for a plan.
type Request struct {
	// Claims are of one namespace.
	Claims []*model.Claim
	// To is empty for any other node.
	To string
	// MustGrow rules out the nodes that have no room for a pending resize.
	MustGrow bool
	// Setbacks are those of the move's earlier tries. Their nodes are the last resort.
	Setbacks []v1alpha1.Setback
}

// A Plan says which claims go where. It has no volumes if they are all there already.
type Plan struct {
	To      string
	Volumes []v1alpha1.Volume
	// Pods mount the claims.
	Pods []*Pod
}

// A Planner plans moves.
type Planner struct {
	View    *state.View
	API     kubernetes.Interface
	Sources datasource.Client
	// Pods returns all that exist.
	Pods func(context.Context) (*Pods, error)
}

// Arrivals returns what a move of these volumes brings to a node. It leaves out their sizes if the node has made them.
func Arrivals(v *state.View, to string, volumes []v1alpha1.Volume, made bool) (arrivals []placement.Arrival) {
	for _, volume := range volumes {
		c := v.Claims.Get(cache.Key(volume.Claim.Namespace, volume.Claim.Name))
		if c == nil {
			continue
		}
		arrival := placement.Arrival{Claim: c.Key(), Node: to, Class: c.Class}
		if !made {
			arrival.Bytes = volume.Bytes
		}
		arrivals = append(arrivals, arrival)
	}
	return arrivals
}

// Plan plans the move of some claims, with those that must share their node. The error may be a Refusal.
func (p *Planner) Plan(ctx context.Context, r Request) (Plan, error) {
	first := r.Claims[0]
	if r.To != "" && p.View.Nodes.Get(r.To) == nil {
		return Plan{}, Refuse("there is no node %.64q", r.To)
	}
	if len(r.Claims) == 1 && first.Pending() && first.Source != nil {
		return p.planClone(ctx, first)
	}
	from, err := Source(p.View, first)
	if err != nil {
		return Plan{}, err
	}
	g, err := p.gather(ctx, r.Claims)
	if err != nil {
		return Plan{}, err
	}
	plan := Plan{Pods: g.pods}
	if plan.To, err = agreedTarget(r, g.claims); err != nil {
		return Plan{}, err
	}
	for _, c := range g.claims {
		if plan.To != "" && p.View.NodeOf(c) == plan.To {
			continue
		}
		volume, err := p.volumeOf(ctx, c)
		if refusal, refused := errors.AsType[Refusal](err); refused && c != first {
			refusal.why = fmt.Sprintf("claim %s must share its node, but %s", c.Name, refusal.why)
			return Plan{}, refusal
		} else if err != nil {
			return Plan{}, err
		}
		plan.Volumes = append(plan.Volumes, volume)
	}
	if len(plan.Volumes) == 0 {
		return plan, nil
	}
	return p.place(g, plan, from, r)
}

// agreedTarget returns the node that the request or any of the claims asks for, or "" if none does.
func agreedTarget(r Request, claims []*model.Claim) (string, error) {
	to := r.To
	for _, c := range claims[len(r.Claims):] {
		asked := c.Move()
		if asked.Request == "" || asked.Request == names.AnyNode || asked.Answered() {
			continue
		}
		if to != "" && to != asked.Request {
			return "", Refuse("claim %s must share its node, but asks for node %s", c.Name, asked.Request)
		}
		to = asked.Request
	}
	return to, nil
}

// Source returns the node that a bound claim would be moved from, or a Refusal. It reads only the view.
func Source(v *state.View, c *model.Claim) (string, error) {
	pv := v.Volumes.Get(c.Volume)
	switch {
	case c.Terminating || (pv != nil && pv.Terminating):
		return "", Refuse("it or its PV is being deleted")
	case c.Volume == "":
		return "", Refuse("it is not bound")
	case !c.Bound || pv == nil || pv.MovedBy() != "":
		return "", Refusal{why: "its PV is missing, or is part of another move", Passing: true}
	case v.Class(c.Class) == nil || !v.Class(c.Class).AllowsMoves:
		return "", Refuse("class %s is not annotated %s=allowed", c.Class, names.Move)
	case v.Class(c.Class).MoveProblem != "":
		return "", Refuse("in class %s, %s", c.Class, v.Class(c.Class).MoveProblem)
	case pv.EveryNode:
		return "", Refuse("it has a volume on every node")
	case pv.StandsIn():
		return "", Refuse("its PV is part of a move, or is left from one")
	case c.Ephemeral:
		return "", Refuse("it is ephemeral, and is deleted with its pod")
	case !pv.Provisioned:
		return "", Refuse("its PV was written by hand")
	case pv.Affinity == "":
		return "", Refuse("its PV has no node affinity, so nothing would keep its pod on the new node")
	}
	node := v.Owner(pv).Node
	if node == "" {
		return "", Refuse("no node is known to hold its volume")
	}
	if h := v.Heartbeat(node); h != nil && h.Misses(pv.Name) {
		return "", Refuse("node %s has lost its volume", node)
	}
	return node, checkNode(v, node)
}

func checkNode(v *state.View, node string) error {
	if state := v.NodeState(node); state != placement.Serving && state != placement.Failing {
		return Refusal{why: fmt.Sprintf("node %s is out of service (%s)", node, state), Passing: true}
	}
	return nil
}

// volumeOf reads a bound claim and its PV live.
func (p *Planner) volumeOf(ctx context.Context, c *model.Claim) (v1alpha1.Volume, error) {
	from, err := Source(p.View, c)
	if err != nil {
		return v1alpha1.Volume{}, err
	}
	pv, err := client.Get(ctx, p.API.CoreV1().PersistentVolumes(), c.Volume)
	if err != nil {
		return v1alpha1.Volume{}, err
	}
	if seen := p.View.Volumes.Get(c.Volume); pv == nil || seen == nil || pv.UID != seen.UID || p.View.Owner(seen).Node != from {
		return v1alpha1.Volume{}, Refusal{why: "its PV has just changed", Passing: true}
	}
	if finalizer := replace.Obstacle(pv); finalizer != "" {
		return v1alpha1.Volume{}, Refuse("its PV has the finalizer %s, which would keep it from being made again", finalizer)
	}
	block := ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock
	// Kubelet stages a device once, under the name of one PV, and cannot publish it for a second.
	h := p.View.Heartbeat(from)
	stagedDevice := block && h != nil && h.Stages
	return v1alpha1.Volume{
		Claim:   c.Subject(),
		From:    from,
		Bytes:   model.Bytes(pv.Spec.Capacity.Storage()),
		Block:   block,
		OnePass: stagedDevice || slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOncePod),
		Original: &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: pv.Name, UID: pv.UID, Labels: pv.Labels, Annotations: pv.Annotations}, Spec: pv.Spec,
		},
	}, nil
}
