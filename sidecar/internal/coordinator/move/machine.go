// Package move takes volumes to another node, with their data. docs/move.md describes the phases.
//
// A move asks for its target through a staging claim in our own namespace, so the node makes and deletes that volume
// like any other. Mover pods mount it, and a second PV for the source. The record's change to MoveSwitching is the
// commit: before it a move can only be undone, and after it only finished.
//
// Every step starts from live reads, and can be repeated or cut short at any point.
package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// Settings shape a move's objects.
type Settings struct {
	// Namespace is our own.
	Namespace             string
	Image, ServiceAccount string
	// Bandwidth is in bytes a second, or zero for no limit.
	Bandwidth int64
	// Grace is the unit of a move's patience with pods and nodes.
	Grace time.Duration
}

// A node may be out of service for outageGraces, as in an upgrade, and a pod may take startGraces to start or stop.
const (
	outageGraces = 4
	startGraces  = 10
	maxFailures  = 3
)

// A store is the API of one kind of object.
type store[T any] interface {
	Get(context.Context, string, metav1.GetOptions) (*T, error)
	Create(context.Context, *T, metav1.CreateOptions) (*T, error)
	Update(context.Context, *T, metav1.UpdateOptions) (*T, error)
	Delete(context.Context, string, metav1.DeleteOptions) error
}

// A cluster is what a move needs besides its own objects. Reads are live, and return nil for what does not exist.
type cluster interface {
	PVC(context.Context, *corev1.ObjectReference) (*corev1.PersistentVolumeClaim, error)
	Annotate(context.Context, *corev1.ObjectReference, client.Fields) error
	Rebind(ctx context.Context, pvc *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume, node string) (bool, error)
	// Users returns the pods that mount a claim on its source's node, and Movers a move's own.
	Users(context.Context, *Volume) ([]*corev1.Pod, error)
	Movers(ctx context.Context, move string) ([]*corev1.Pod, error)
	Evict(ctx context.Context, pod *corev1.Pod, dryRun bool) error
	Progress(context.Context, *corev1.Pod) mover.Progress
	// Obstacle says why the claims' pods could not run on the target, or returns "".
	Obstacle(context.Context, *Record) (string, error)
	Node(name string) (_ placement.NodeState, lastHeard time.Time)
}

// A machine takes moves through their phases.
type machine struct {
	Settings
	cluster
	records store[corev1.ConfigMap]
	pvs     store[corev1.PersistentVolume]
	staging store[corev1.PersistentVolumeClaim]
	pods    store[corev1.Pod]
	secrets store[corev1.Secret]

	// timers say since when a move has been waiting for something. A new coordinator starts them over.
	timers loop.Timers[timer]
}

type timer struct{ move, what string }

// A run is one look at a move, and the steps that follow from it.
type run struct {
	*machine
	*Record
	parts []part
	// senders are the pods that are copying now.
	senders []*corev1.Pod
	// finished says that the move is over, and its record gone.
	finished bool
}

// A part is a Volume with its live claim and that claim's PV, either of which may be nil.
type part struct {
	*Volume
	// name starts the names of its objects.
	name  string
	claim *corev1.PersistentVolumeClaim
	pv    *corev1.PersistentVolume
}

func (p part) sourceName() string { return p.name + "-source" }
func (p part) targetName() string { return p.name + "-target" }

// A waiting error says what a step waits for. A blocked one is for someone to clear.
type waiting struct {
	what    string
	blocked bool
}

func (w waiting) Error() string { return "waiting for " + w.what }

func waitFor(format string, args ...any) error { return waiting{what: fmt.Sprintf(format, args...)} }
func blockedOn(format string, args ...any) error {
	return waiting{what: fmt.Sprintf(format, args...), blocked: true}
}

// A setback is the error that has a move undone.
type setback struct {
	outcome model.MovePhase
	why     string
}

func (s setback) Error() string { return s.why }

func undo(outcome model.MovePhase, format string, args ...any) error {
	return setback{outcome, fmt.Sprintf(format, args...)}
}

// steps has the work of each phase. A step returns the next phase once its own is complete, or none at the end.
var steps = map[model.MovePhase]func(*run, context.Context) (model.MovePhase, error){
	model.MovePreparing: (*run).prepare,
	model.MoveCopying:   (*run).copyBulk,
	model.MoveEvicting:  (*run).evict,
	model.MoveFencing:   (*run).fence,
	model.MoveSyncing:   (*run).copyRest,
	model.MoveSwitching: (*run).switchOver,
	model.MoveRetiring:  (*run).retire,
	model.MoveReverting: (*run).revert,
}

// advance takes a move as far as it can go now. The error says what stopped it.
func (m *machine) advance(ctx context.Context, record *Record) (*run, error) {
	r := &run{machine: m, Record: record}
	for {
		next, err := r.step(ctx)
		if s, undone := errors.AsType[setback](err); undone {
			next, r.Outcome, r.Why = model.MoveReverting, s.outcome, s.why
		} else if err != nil {
			return r, err
		}
		if next == "" {
			return r, r.finish(ctx)
		}
		if err := r.enter(ctx, next); err != nil {
			return r, err
		}
	}
}

func (r *run) step(ctx context.Context) (model.MovePhase, error) {
	if err := r.observe(ctx); err != nil {
		return "", err
	}
	if r.committed() || r.Phase == model.MoveReverting {
		return steps[r.Phase](r, ctx)
	}
	if err := r.checkWanted(); err != nil {
		return "", err
	}
	next, err := steps[r.Phase](r, ctx)
	if errors.As(err, new(waiting)) {
		err = cmp.Or(r.checkNodes(r.nodes()...), err) // A source that dies after the last pass has done its part.
	}
	return next, err
}

func (r *run) observe(ctx context.Context) (err error) {
	r.parts, r.senders = make([]part, len(r.Volumes)), nil
	for i, v := range r.Volumes {
		p := part{Volume: v, name: fmt.Sprint(r.Name(), "-", i)}
		if p.claim, err = r.PVC(ctx, v.Claim); err != nil {
			return err
		}
		if pv := cmp.Or(v.Original, v.Next); pv != nil {
			if p.pv, err = get(ctx, r.pvs, pv.Name); err != nil {
				return err
			}
		}
		r.parts[i] = p
	}
	return nil
}

// checkWanted returns a setback unless the move is still asked for, and its volumes are as they were.
func (r *run) checkWanted() error {
	if r.object.DeletionTimestamp != nil {
		return undo(model.MoveCanceled, "its record was deleted")
	}
	for _, p := range r.parts {
		if p.claim == nil || p.claim.DeletionTimestamp != nil {
			return undo(model.MoveQueued, "claim %s was deleted", p.Claim.Name)
		}
		switch c := model.ClaimOf(p.claim); {
		case p.Original == nil && (c.Volume != "" || c.Selected != r.To):
			return undo(model.MoveQueued, "claim %s no longer waits for a volume on node %s", c.Name, r.To)
		case p.Original == nil:
		case p.Asked && c.Move().Request != p.Request && c.Move().Request != r.To:
			return undo(model.MoveCanceled, "claim %s no longer asks for it", c.Name)
		case p.pv == nil || p.pv.UID != p.Original.UID || p.pv.DeletionTimestamp != nil:
			return undo(model.MoveFailed, "PV %s was deleted or replaced", p.Original.Name)
		case r.Phase != model.MovePreparing && !r.holds(p.pv):
			return undo(model.MoveQueued, "PV %s lost its annotation %s", p.pv.Name, names.MovedBy)
		case !p.pv.Spec.Capacity.Storage().Equal(*p.Original.Spec.Capacity.Storage()),
			!ptr.Equal(p.pv.Spec.VolumeAttributesClassName, p.Original.Spec.VolumeAttributesClassName):
			return undo(model.MoveQueued, "the size or the attributes of claim %s changed", c.Name)
		}
	}
	return nil
}

// holds reports whether a PV, which may be nil, is marked as this move's.
func (r *run) holds(pv *corev1.PersistentVolume) bool {
	return pv != nil && pv.Annotations[names.MovedBy] == r.Name()
}

// checkNodes returns nil if the nodes serve. One that is gone, or out of service for long, is a setback.
func (r *run) checkNodes(nodes ...string) (err error) {
	for _, node := range nodes {
		outage := timer{r.Name(), "node " + node}
		switch state, _ := r.Node(node); {
		case state == placement.Serving || state == placement.Failing:
			r.timers.Delete(outage)
		case state != placement.NoNode && r.timers.Left(outage, outageGraces*r.Grace) > 0:
			err = blockedOn("node %s (%s)", node, state)
		case r.Fenced: // A node that comes and goes must not have the pods evicted again and again.
			return undo(model.MoveFailed, "node %s is out of service (%s)", node, state)
		default:
			return undo(model.MoveQueued, "node %s is out of service (%s)", node, state)
		}
	}
	return err
}

// enter records the next phase. The record in hand keeps its phase unless that lands.
func (r *run) enter(ctx context.Context, next model.MovePhase) error {
	last := r.Phase
	r.Phase = next
	if err := r.save(ctx); err != nil {
		r.Phase = last
		return err
	}
	return nil
}

func (r *run) save(ctx context.Context) error {
	stored, err := r.records.Update(ctx, r.encode(), metav1.UpdateOptions{})
	if err != nil {
		return fmt.Errorf("write the record of move %s: %w", r.Name(), err)
	}
	r.object = stored
	return nil
}

// finish tells the claims how the move ended, and removes its record.
func (r *run) finish(ctx context.Context) error {
	for _, p := range r.parts {
		if err := r.announce(ctx, p, r.answer(p)); err != nil {
			return err
		}
	}
	r.object.Finalizers = slices.DeleteFunc(r.object.Finalizers, func(f string) bool { return f == names.MoveFinalizer })
	if err := r.save(ctx); err != nil {
		return err
	}
	if err := remove(ctx, r.records, r.Name()); err != nil {
		return err
	}
	r.finished = true
	return nil
}

// answer returns a claim's last status. That is empty if it has asked nothing, or has asked for something else since.
func (r *run) answer(p part) model.MoveStatus {
	if p.claim == nil {
		return model.MoveStatus{}
	}
	status := r.status(p, r.Why)
	status.Phase, status.Move = r.Outcome, ""
	switch request := status.Request; {
	case p.Original == nil && r.Outcome != model.MoveDone:
		status.Phase = model.MoveQueued // It has no other way to get its volume.
	case request == "", request != p.Request && request != r.To && (p.Asked || request != names.AnyNode):
		return model.MoveStatus{}
	case r.Outcome == model.MoveQueued && !p.Asked && request == p.Request:
		status.Phase = model.MoveDone // Its own request was answered earlier.
	}
	return status
}

func (r *run) status(p part, message string) model.MoveStatus {
	return model.MoveStatus{
		Phase: r.Phase, Request: model.ClaimOf(p.claim).Move().Request, Move: r.Name(), From: p.From, To: r.To, Message: message,
	}
}

// announce shows a status on a claim, unless it is there already or another move has the claim.
func (r *run) announce(ctx context.Context, p part, status model.MoveStatus) error {
	if p.claim == nil || model.ClaimOf(p.claim).Move().Status == status || (p.pv != nil && p.pv.Annotations[names.MovedBy] != "" && !r.holds(p.pv)) {
		return nil
	}
	return r.Annotate(ctx, p.Claim, statusAnnotation(status))
}

// statusAnnotation removes the annotation for an empty status.
func statusAnnotation(status model.MoveStatus) client.Fields {
	if status == (model.MoveStatus{}) {
		return client.Fields{names.MoveStatus: nil}
	}
	status.Message = fmt.Sprintf("%.600s", status.Message)
	return client.Fields{names.MoveStatus: string(client.Patch(status))}
}

// forget drops a move's timers.
func (m *machine) forget(move string) {
	for _, t := range m.timers.Keys() {
		if t.move == move {
			m.timers.Delete(t)
		}
	}
}

// get returns nil for an object that does not exist.
func get[T any](ctx context.Context, s store[T], name string) (*T, error) {
	object, err := s.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, client.Failure(err, "read "+name)
	}
	return object, nil
}

// create is content with an object that exists already.
func create[T any](ctx context.Context, s store[T], object *T) error {
	if _, err := s.Create(ctx, object, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

func remove[T any](ctx context.Context, s store[T], name string) error {
	return client.Failure(s.Delete(ctx, name, metav1.DeleteOptions{}), "delete "+name)
}

// update writes a PV in place, unless it has changed since it was read.
func (m *machine) update(ctx context.Context, pv *corev1.PersistentVolume) error {
	stored, err := m.pvs.Update(ctx, pv, metav1.UpdateOptions{})
	if err != nil {
		return fmt.Errorf("write PV %s: %w", pv.Name, err)
	}
	*pv = *stored
	return nil
}

// removePV deletes a PV, unless it has changed since it was read.
func (m *machine) removePV(ctx context.Context, pv *corev1.PersistentVolume) error {
	if pv.DeletionTimestamp != nil {
		return nil
	}
	if err := m.pvs.Delete(ctx, pv.Name, client.Unchanged(pv.UID, pv.ResourceVersion)); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("delete PV %s: %w", pv.Name, err)
	}
	return nil
}
