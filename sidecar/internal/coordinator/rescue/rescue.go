// Package rescue frees claims from nodes that cannot answer for them. First it
// withdraws what drew the scheduler there, or the same node would be chosen again.
package rescue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// Options are a Rescuer's dependencies.
type Options struct {
	View    *state.View
	Client  kubernetes.Interface
	Writer  *client.Writer
	Events  *events.Recorder
	Metrics *metrics.Cluster
	// Grace is how long a driver has to start, or a stopped sidecar to return.
	Grace time.Duration
	// LabelNodes is false where RBAC forbids it.
	LabelNodes bool
	// Leading reports whether we have been in touch with the API server all along.
	Leading func() bool
}

// A Rescuer watches over the nodes.
type Rescuer struct {
	Options
	nodes *loop.Loop[string]
	// waiting times claims on nodes without a driver, and unserved those nodes' labels.
	waiting  loop.Timers[types.UID]
	unserved loop.Timers[string]
}

// New returns a rescuer that follows o.View.
func New(o Options) *Rescuer {
	r := &Rescuer{Options: o}
	r.nodes = loop.New(r.sync, loop.Options{Name: "rescue", Workers: 8})
	r.nodes.Resync(r.suspects)
	o.View.Claims.OnChange(r.claimChanged)
	o.View.Heartbeats.OnEach(func(h *model.Heartbeat) { r.nodes.Add(h.Node) })
	o.View.Registrations.OnEach(func(reg *model.Registration) { r.nodes.Add(reg.Node) })
	o.View.Nodes.OnEach(func(node *model.Node) { r.nodes.Add(node.Name) })
	o.View.Capacities.OnEach(func(c *model.Capacity) {
		if c.Publisher != "" {
			r.nodes.Add(c.Publisher)
		}
	})
	return r
}

// Run rescues until ctx ends.
func (r *Rescuer) Run(ctx context.Context) { r.nodes.Run(ctx) }

// suspects returns the nodes that are not serving, whether they exist or are only named by a claim or a capacity object.
func (r *Rescuer) suspects() []string {
	nodes := slices.DeleteFunc(r.View.AwaitingOn.Terms(), func(term string) bool { return term == state.Nowhere })
	for _, node := range r.View.Nodes.List() {
		nodes = append(nodes, node.Name)
	}
	for _, c := range r.View.Capacities.List() {
		nodes = append(nodes, c.Publisher)
	}
	return slices.DeleteFunc(nodes, func(node string) bool { return node == "" || r.View.NodeState(node) == placement.Serving })
}

func (r *Rescuer) claimChanged(old, current *model.Claim) {
	if old != nil && (current == nil || current.Selected != old.Selected || !current.Pending()) {
		r.waiting.Delete(old.UID)
	}
	if current == nil {
		return
	}
	if node := r.View.Awaited(current); node != "" && node != state.Nowhere {
		r.nodes.Add(node)
	}
}

// A failure is why a node cannot answer.
type failure struct {
	reason names.Reason
	cause  string
	// prove confirms it with live reads.
	prove func(context.Context) (bool, error)
}

func (r *Rescuer) sync(ctx context.Context, node string) (time.Duration, error) {
	nodeState, h := r.View.NodeState(node), r.View.Heartbeat(node)
	if nodeState != placement.NoDriver {
		r.unserved.Delete(node)
	}
	switch {
	case nodeState == placement.NoNode:
		return 0, r.evacuate(ctx, node, r.gone(node), r.View.AwaitingOn.Get(node), true)
	case nodeState == placement.NoDriver:
		return r.syncDriverless(ctx, node)
	case h == nil:
		return 0, nil // Another provisioner serves it.
	}

	left, cause := r.View.LifeLeft(h), fmt.Sprintf("has sent no heartbeat for %s", h.LeaseDuration)
	if nodeState == placement.Stopped {
		left, cause = r.Grace-time.Since(h.Seen), fmt.Sprintf("stopped and did not return within %s", r.Grace)
	}
	if left > 0 {
		return left, nil
	}
	if r.handedBack(h) {
		return 0, r.forget(ctx, h)
	}
	down := failure{names.SidecarDown, fmt.Sprintf("The sidecar on node %s %s", node, cause), r.stillSilent(h)}
	return 0, r.evacuate(ctx, node, down, r.View.AwaitingOn.Get(node), true)
}

func (r *Rescuer) gone(node string) failure {
	if node == state.Blank {
		return failure{names.NodeGone, "The selected-node annotation is empty", func(context.Context) (bool, error) { return true, nil }}
	}
	return failure{names.NodeGone, fmt.Sprintf("Node %s does not exist", node), r.stillGone(node)}
}

// syncDriverless gives each claim, and any label that the node was born with, its own grace.
func (r *Rescuer) syncDriverless(ctx context.Context, name string) (again time.Duration, err error) {
	expired := func(left time.Duration) bool {
		if left > 0 && (again == 0 || left < again) {
			again = left
		}
		return left <= 0
	}
	var overdue []*model.Claim
	for _, c := range r.View.AwaitingOn.Get(name) {
		if expired(r.waiting.Left(c.UID, r.Grace)) {
			overdue = append(overdue, c)
		}
	}
	// Under the startup taint, a label is a promise that an autoscaler made.
	node := r.View.Nodes.Get(name)
	withdraw := node != nil && !node.Tainted(names.StartupTaint(r.View.Driver)) && r.advertises(name) && expired(r.unserved.Left(name, r.Grace))
	cause := fmt.Sprintf("Driver %s has not started on node %s within %s", r.View.Driver, name, r.Grace)
	return again, r.evacuate(ctx, name, failure{names.NoDriver, cause, r.stillDriverless(name)}, overdue, withdraw)
}

func (r *Rescuer) evacuate(ctx context.Context, node string, p failure, stranded []*model.Claim, withdraw bool) error {
	withdraw = withdraw && r.advertises(node)
	if len(stranded) == 0 && !withdraw {
		return nil
	}
	if proven, err := p.prove(ctx); err != nil || !proven || !r.Leading() {
		return err // If the view is behind, its catching up brings the node back here.
	}
	var errs error
	if withdraw {
		errs = r.withdraw(ctx, node)
	}
	for _, c := range stranded {
		released, err := r.Writer.Reschedule(ctx, c)
		if released {
			r.Metrics.Rescued(p.reason)
			r.Events.Warn(c.Subject(), p.reason, "%s. The claim is released so that another node can be chosen.%s", p.cause, r.advice(ctx, c, p))
		}
		errs = errors.Join(errs, err)
	}
	return errs
}

// advice says what to turn on if nothing keeps the scheduler from choosing the node again.
func (r *Rescuer) advice(ctx context.Context, c *model.Claim, p failure) string {
	class := r.View.Class(c.Class)
	if p.reason == names.NodeGone || class == nil || class.Guarded() {
		return ""
	}
	driver, err := r.Client.StorageV1().CSIDrivers().Get(ctx, r.View.Driver, metav1.GetOptions{})
	// If we may not read the CSIDriver, published capacity is the next best sign.
	if (err == nil && ptr.Deref(driver.Spec.StorageCapacity, false)) || (apierrors.IsForbidden(err) && len(r.View.CapacitiesBy.Terms()) > 0) {
		return ""
	}
	return class.RepeatWarning()
}
