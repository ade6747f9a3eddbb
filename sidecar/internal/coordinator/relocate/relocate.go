// Package relocate knows why a volume should move: its claim's annotation asks for it, its class calls for it, or it is
// a clone whose pod cannot run at its source. It only creates VolumeMoves, and shows on each claim how its move stands.
package relocate

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/move"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/plan"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Options are a Relocator's dependencies.
type Options struct {
	View   *state.View
	Live   client.Live
	Writer *client.Writer
	Events *events.Recorder
	// MoveAPI is nil, and Moves stays empty, if VolumeMoves cannot be read.
	MoveAPI v1alpha1.Moves
	Moves   *cache.Cache[v1alpha1.VolumeMove]
	// Off says why moves are off, or is empty.
	Off string
}

// A Relocator answers claims.
type Relocator struct {
	Options
	claims  *loop.Loop[string]
	byClaim *cache.Index[v1alpha1.VolumeMove]
	// asking finds the claims that have either annotation.
	asking *cache.Index[model.Claim]
	// deleted holds, by claim, a move that was deleted before the claim had been told of its end.
	deleted loop.Map[string, *v1alpha1.VolumeMove]
	// renewed holds the claims whose request has been removed or changed, even if it is back by now.
	renewed loop.Map[string, bool]
	// tries paces the requests that keep being refused.
	tries *loop.Damper
}

const all = "all"

// New returns a relocator that follows o.View and o.Moves.
func New(o Options) *Relocator {
	r := &Relocator{Options: o, tries: loop.NewDamper(2, time.Minute), byClaim: o.Moves.Index(move.Claims)}
	r.claims = loop.New(r.sync, loop.Options{Name: "move_requests", Workers: 4})
	r.asking = o.View.Claims.IndexBy(func(c *model.Claim) string { return state.When(c.Move() != model.Move{}, all) })
	r.claims.Resync(func() (keys []string) {
		for _, c := range r.asking.Get(all) {
			keys = append(keys, c.Key())
		}
		return keys
	})
	o.View.Claims.OnChange(r.claimChanged)
	o.Moves.OnChange(r.moveChanged)
	return r
}

// Run answers until ctx ends.
func (r *Relocator) Run(ctx context.Context) { r.claims.Run(ctx) }

func (r *Relocator) claimChanged(old, current *model.Claim) {
	c := cmp.Or(current, old)
	if old != nil && old.Move().Request != "" && (current == nil || current.Move().Request != old.Move().Request) {
		r.renewed.Set(c.Key(), true)
		r.claims.Add(c.Key())
	}
	if c.Move() != (model.Move{}) || r.byClaim.Count(c.Key()) > 0 {
		r.claims.Add(c.Key())
	}
}

func (r *Relocator) moveChanged(old, current *v1alpha1.VolumeMove) {
	if current == nil && old.Annotations[names.AskedBy] != "" && old.Status.Phase != v1alpha1.Refused {
		gone := old.DeepCopy()
		if !gone.Status.Phase.Ended() {
			gone.Status.Phase, gone.Status.Message = v1alpha1.Canceled, "it was deleted"
		}
		for _, key := range move.AskedClaims(gone) {
			r.deleted.Set(key, gone)
		}
	}
	for _, m := range []*v1alpha1.VolumeMove{old, current} {
		if m == nil {
			continue
		}
		for _, key := range move.Claims(m) {
			r.claims.Add(key)
		}
	}
}

func (r *Relocator) sync(ctx context.Context, key string) (time.Duration, error) {
	c, moves := r.View.Claims.Get(key), r.byClaim.Get(key)
	if c != nil && r.View.DriverOf(c) != r.View.Driver {
		r.renewed.Delete(key)
		r.deleted.Delete(key)
		return 0, nil
	}
	if withdrew, err := r.withdraw(ctx, key, c, moves); withdrew || err != nil {
		return time.Second, err
	}
	if c == nil {
		r.deleted.Delete(key)
		return 0, nil
	}
	if _, renewed := r.renewed.Get(key); renewed {
		return r.startAfresh(ctx, c)
	}
	gone, _ := r.deleted.Get(key)
	if gone != nil {
		moves = append(moves, gone)
	}
	verdict := decide(c, moves, r.View.Volumes.Get(c.Volume), r.View.NodeOf(c))
	if verdict.ask {
		return r.ask(ctx, c, moves, verdict)
	}
	if verdict.status == c.Move().Status {
		r.deleted.Delete(key)
	}
	return 0, r.show(ctx, c, verdict.status)
}

// withdraw calls off the moves that answer a request which no longer stands, and reports whether there were any.
func (r *Relocator) withdraw(ctx context.Context, key string, c *model.Claim, moves []*v1alpha1.VolumeMove) (withdrew bool, err error) {
	_, renewed := r.renewed.Get(key)
	for _, m := range moves {
		asked := m.Annotations[names.AskedBy]
		if asked == "" || !slices.Contains(move.AskedClaims(m), key) {
			continue
		}
		if c != nil && !renewed && asked == askedBy(c) {
			continue
		}
		patch := client.Fields{"metadata": client.Fields{"uid": m.UID, "annotations": client.Fields{names.AskedBy: nil}}}
		if !m.Status.Phase.Committed() {
			patch["spec"] = client.Fields{"cancel": true}
		}
		_, err := r.MoveAPI.Patch(ctx, m.Name, types.MergePatchType, client.Patch(patch), metav1.PatchOptions{})
		if err := client.Failure(err, "call move "+m.Name+" off"); err != nil {
			return false, err
		}
		withdrew = true
	}
	if c == nil && !withdrew {
		r.renewed.Delete(key)
	}
	return withdrew, nil
}

// startAfresh takes an earlier request's answer from a claim.
func (r *Relocator) startAfresh(ctx context.Context, c *model.Claim) (time.Duration, error) {
	r.deleted.Delete(c.Key())
	r.tries.Forget(c.UID)
	if c.Move().Status.Phase.Ended() {
		return time.Second, r.show(ctx, c, model.MoveStatus{})
	}
	r.renewed.Delete(c.Key())
	return time.Millisecond, nil
}

// ask creates the move that a claim waits for, or shows why it cannot have one.
func (r *Relocator) ask(ctx context.Context, c *model.Claim, moves []*v1alpha1.VolumeMove, v verdict) (time.Duration, error) {
	if r.Off != "" {
		return 0, r.refuse(ctx, c, "moves are off: "+r.Off)
	}
	if v.refused != nil {
		return r.askAgain(ctx, c, v.refused)
	}
	spec := v1alpha1.VolumeMoveSpec{Namespace: c.Namespace, Claims: []string{c.Name}, To: c.Selected, Reason: v1alpha1.ReasonClone}
	var annotations map[string]string
	if c.Volume != "" {
		from, err := plan.Source(r.View, c)
		if refusal, _ := errors.AsType[plan.Refusal](err); err != nil && !refusal.Passing && !v.status.Phase.UnderWay() {
			return 0, r.refuse(ctx, c, err.Error())
		}
		spec.To, spec.Reason = c.Move().Request, v1alpha1.ReasonRequested
		if spec.To == names.AnyNode {
			spec.From, spec.To = cmp.Or(state.When(v.status.Phase.UnderWay(), v.status.From), from, r.View.NodeOf(c)), ""
		}
		annotations = map[string]string{names.AskedBy: askedBy(c)}
	}
	object := &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{Name: nameFor(c, moves, spec.Reason), Annotations: annotations}, Spec: spec}
	err := client.Create(ctx, r.MoveAPI, object)
	if client.Rejected(err) || apierrors.IsNotFound(err) {
		return 0, r.refuse(ctx, c, "its VolumeMove cannot be created: "+err.Error())
	}
	return 0, err
}

// askAgain shows a refusal, and in time deletes the move to make way for another.
func (r *Relocator) askAgain(ctx context.Context, c *model.Claim, refused *v1alpha1.VolumeMove) (time.Duration, error) {
	if c.Volume == "" {
		if sent, err := r.sendElsewhere(ctx, c); sent || err != nil {
			return 0, err
		}
	}
	if err := r.refuse(ctx, c, refused.Status.Message); err != nil {
		return 0, err
	}
	if ended := refused.Status.CompletedAt; ended != nil && time.Since(ended.Time) < 2*time.Second {
		return 2 * time.Second, nil
	}
	if err := r.tries.Check(c.UID); err != nil {
		return 0, err
	}
	r.tries.Count(c.UID)
	return 0, client.Failure(r.MoveAPI.Delete(ctx, refused.Name, client.Unchanged(refused.UID, refused.ResourceVersion)), "delete move "+refused.Name)
}

// nameFor is the same for as long as the same moves are known, so a cache that is behind causes no second one.
func nameFor(c *model.Claim, moves []*v1alpha1.VolumeMove, reason string) string {
	known := []string{askedBy(c), c.Selected, reason}
	for _, m := range moves {
		known = append(known, string(m.UID))
	}
	slices.Sort(known)
	sum := sha256.Sum256([]byte(strings.Join(known, "\n")))
	return fmt.Sprintf("%s-%x", strings.TrimRight(fmt.Sprintf("%.40s", c.Name), ".-"), sum[:4])
}

func (r *Relocator) refuse(ctx context.Context, c *model.Claim, why string) error {
	if r.Events.First(c.Subject(), "move to "+c.Move().Request) {
		r.Events.Warn(c.Subject(), names.MoveRefused, "The volume cannot be moved: %s. It is moved if that changes while the claim still asks for it.", why)
	}
	status := model.MoveStatus{Phase: v1alpha1.Refused, Request: c.Move().Request, Message: why}
	if c.Volume == "" {
		status.To = c.Selected
	}
	return r.show(ctx, c, status)
}

// show writes nothing to a claim that has changed since it was seen.
func (r *Relocator) show(ctx context.Context, seen *model.Claim, status model.MoveStatus) error {
	status.Message = fmt.Sprintf("%.600s", status.Message)
	if seen.Move().Status == status {
		return nil
	}
	var value any
	if status != (model.MoveStatus{}) {
		value = string(client.Patch(status))
	}
	patch := client.Patch(client.Fields{"metadata": client.Fields{"resourceVersion": seen.ResourceVersion, "annotations": client.Fields{names.MoveStatus: value}}})
	_, err := r.Live.API.PersistentVolumeClaims(seen.Namespace).Patch(ctx, seen.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return client.Failure(err, "write claim "+seen.Key())
}
