// Package rescue frees claims from nodes that cannot answer for them. First it
// withdraws what drew the scheduler there, or the same node would be chosen again.
package rescue

import (
	"cmp"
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
	// Watched returns for how much of the time since a moment some coordinator has been in touch.
	Watched func(since time.Time) time.Duration
}

// A Rescuer watches over the nodes.
type Rescuer struct {
	Options
	nodes *loop.Loop[string]
	// waiting holds since when claims have waited on nodes that send no heartbeat.
	waiting loop.Map[types.UID, time.Time]
	// unserved times the labels of nodes without a driver.
	unserved   loop.Timers[string]
	challenges loop.Map[string, challenge]
}

// New returns a rescuer that follows o.View.
func New(o Options) *Rescuer {
	r := &Rescuer{Options: o}
	r.nodes = loop.New(r.sync, loop.Options{Name: "rescue", Workers: 8})
	r.nodes.Resync(r.suspects)
	r.inherit()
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

// inherit dates the claims that were waiting before this term, so that a coordinator that keeps restarting still gets to them.
func (r *Rescuer) inherit() {
	for _, node := range r.View.AwaitingOn.Terms() {
		for _, c := range r.View.AwaitingOn.Get(node) {
			if c.Written > 0 && r.View.NodeState(node) == placement.NoDriver {
				written := time.Unix(c.Written, 0)
				r.waiting.Set(c.UID, time.Now().Add(-r.View.Age(written, written)))
			}
		}
	}
}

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
	if old != nil && !stillWaits(old, current) {
		r.waiting.Delete(old.UID)
	}
	if current == nil {
		return
	}
	if node := r.View.Awaited(current); node != "" && node != state.Nowhere {
		r.nodes.Add(node)
	}
}

// stillWaits reports whether a claim is pending on the same node after a change.
func stillWaits(old, current *model.Claim) bool {
	return current != nil && current.Selected == old.Selected && current.Pending()
}

// A failure is why a node cannot answer.
type failure struct {
	reason names.Reason
	cause  string
	// stranded are the claims to take from the node, and withdraw says to take its labels and capacity too.
	stranded []*model.Claim
	withdraw bool
	prove    proof
}

func (r *Rescuer) sync(ctx context.Context, node string) (time.Duration, error) {
	nodeState := r.View.NodeState(node)
	h := r.View.Heartbeat(node)
	if nodeState != placement.NoDriver {
		r.unserved.Delete(node)
	}
	ch, _ := r.challenges.Get(node)
	switch {
	case nodeState == placement.NoNode:
		r.challenges.Delete(node)
		return r.evacuate(ctx, node, r.gone(node))
	case nodeState == placement.NoDriver:
		return r.syncDriverless(ctx, node)
	case nodeState == placement.Foreign && ch.sent.IsZero():
		r.challenges.Delete(node)
		return 0, nil
	case h == nil:
		return r.evacuate(ctx, node, r.down(node, "has sent no heartbeat, and does not answer", r.stillUnheard))
	}
	return r.syncHeard(ctx, h, nodeState)
}

// syncHeard times a node that has sent a heartbeat.
func (r *Rescuer) syncHeard(ctx context.Context, h *model.Heartbeat, nodeState placement.NodeState) (time.Duration, error) {
	left := h.LeaseDuration - r.Watched(r.View.LastHeard(h))
	symptom := fmt.Sprintf("has sent no heartbeat for %s", h.LeaseDuration)
	if nodeState == placement.Stopped {
		left = r.Grace - r.Watched(h.Seen)
		symptom = fmt.Sprintf("stopped and did not return within %s", r.Grace)
	}
	if left > 0 {
		r.challenges.Delete(h.Node)
		return left, nil
	}
	if r.handedBack(h) {
		r.challenges.Delete(h.Node)
		return 0, r.forget(ctx, h)
	}
	return r.evacuate(ctx, h.Node, r.down(h.Node, symptom, r.stillSilent(h)))
}

func (r *Rescuer) down(node, symptom string, prove proof) failure {
	return failure{
		reason:   names.SidecarDown,
		cause:    fmt.Sprintf("The sidecar on node %s %s", node, symptom),
		stranded: r.View.AwaitingOn.Get(node),
		withdraw: true,
		prove:    prove,
	}
}

func (r *Rescuer) gone(node string) failure {
	cause := fmt.Sprintf("Node %s does not exist", node)
	if node == state.Blank {
		cause = "The selected-node annotation is empty"
	}
	return failure{reason: names.NodeGone, cause: cause, stranded: r.View.AwaitingOn.Get(node), withdraw: true, prove: r.stillGone}
}

// syncDriverless gives each claim, and any label that the node was born with, its own grace.
func (r *Rescuer) syncDriverless(ctx context.Context, name string) (time.Duration, error) {
	overdue, next := r.overdue(name)
	f := failure{
		reason:   names.NoDriver,
		cause:    fmt.Sprintf("Driver %s has not started on node %s within %s", r.View.Driver, name, r.Grace),
		stranded: overdue,
		prove:    r.stillDriverless,
	}
	// Under the startup taint, a label is a promise that an autoscaler made.
	if node := r.View.Nodes.Get(name); node != nil && !node.Starting(r.View.Driver) && r.advertises(name) {
		left := r.unserved.Left(name, r.Grace)
		f.withdraw = left <= 0
		next = loop.Sooner(next, left)
	}
	again, err := r.evacuate(ctx, name, f)
	return loop.Sooner(again, next), err
}

// overdue returns the claims that have waited on a node for the grace, and when the next will have.
func (r *Rescuer) overdue(node string) (claims []*model.Claim, next time.Duration) {
	for _, c := range r.View.AwaitingOn.Get(node) {
		since := r.waiting.Update(c.UID, func(since time.Time, _ bool) time.Time { return cmp.Or(since, time.Now()) })
		left := r.Grace - r.Watched(since)
		next = loop.Sooner(next, left)
		if left <= 0 {
			claims = append(claims, c)
		}
	}
	return claims, next
}

// evacuate withdraws what a node advertises and, unless its sidecar puts that back, reschedules its claims.
func (r *Rescuer) evacuate(ctx context.Context, node string, f failure) (again time.Duration, errs error) {
	if wait := r.spare(node); wait > 0 {
		return wait, nil
	}
	_, challenged := r.challenges.Get(node)
	withdraw := f.withdraw && r.advertises(node)
	unanswered := challenged && r.View.Heartbeat(node) == nil
	if len(f.stranded) == 0 && !withdraw && !unanswered {
		return 0, nil
	}
	proven, err := f.prove(ctx, node)
	if err != nil || !proven || !r.Leading() {
		return 0, err // If the view is behind, its catching up brings the node back here.
	}
	if withdraw {
		errs = r.withdraw(ctx, node)
	}
	if ch, _ := r.challenges.Get(node); time.Since(ch.sent) < answerTime && f.reason != names.NodeGone {
		return answerTime - time.Since(ch.sent), errs
	}
	errs = errors.Join(errs, r.reschedule(ctx, f))
	if r.View.Heartbeat(node) == nil && errs == nil {
		r.challenges.Delete(node) // It may be another provisioner's from here on.
	}
	return 0, errs
}

func (r *Rescuer) reschedule(ctx context.Context, f failure) (errs error) {
	for _, c := range f.stranded {
		rescheduled, err := r.Writer.Reschedule(ctx, c)
		if rescheduled {
			r.Metrics.Rescued(f.reason)
			advice := r.advice(ctx, c, f)
			r.Events.Warn(c.Subject(), f.reason, "%s. The claim is released so that another node can be chosen.%s", f.cause, advice)
		}
		errs = errors.Join(errs, err)
	}
	return errs
}

// advice says what to turn on if nothing keeps the scheduler from choosing the node again.
func (r *Rescuer) advice(ctx context.Context, c *model.Claim, f failure) string {
	class := r.View.Class(c.Class)
	if f.reason == names.NodeGone || class == nil || class.Guarded() {
		return ""
	}
	if r.tracksCapacity(ctx) {
		return ""
	}
	return class.RepeatWarning()
}

// tracksCapacity reports whether the scheduler is known to read the driver's capacity.
func (r *Rescuer) tracksCapacity(ctx context.Context) bool {
	driver, err := r.Client.StorageV1().CSIDrivers().Get(ctx, r.View.Driver, metav1.GetOptions{})
	if apierrors.IsForbidden(err) {
		return !r.View.CapacitiesBy.Empty() // Published capacity is the next best sign.
	}
	return err == nil && ptr.Deref(driver.Spec.StorageCapacity, false)
}
