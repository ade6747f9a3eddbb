package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// wantsMove reports whether a claim waits for a move. A clone or restore is queued for one by the router.
func wantsMove(c *model.Claim) bool {
	move := c.Move()
	if c.Volume == "" {
		return c.Pending() && c.Source != nil && c.Selected != "" && move.Status.To == c.Selected
	}
	return move.Request != "" && !move.Answered() && !c.Terminating
}

// needsAnswer also holds for a status that is left from a request which is no longer there.
func needsAnswer(c *model.Claim) bool {
	current := c.Move().Answered() && c.Move().Request != ""
	return wantsMove(c) || (c.Move().Status.Phase != "" && !current)
}

func (c *Controller) askingKeys() (keys []string) {
	for _, claim := range c.asking.Get(all) {
		keys = append(keys, claim.Key())
	}
	slices.Sort(keys)
	return keys
}

// isDrivers reports whether a claim has or will get a volume of the view's driver.
func isDrivers(v *state.View, c *model.Claim) bool {
	if pv := v.Volumes.Get(c.Volume); pv != nil {
		return pv.Driver == v.Driver
	}
	return v.Class(c.Class) != nil
}

// syncRequest answers a claim's annotations. As far as it can it goes by the caches, since a drain queues many claims at once.
func (c *Controller) syncRequest(ctx context.Context, key string) (time.Duration, error) {
	claim := c.View.Claims.Get(key)
	if claim == nil || !needsAnswer(claim) || !isDrivers(c.View, claim) || c.byClaim.Count(key) > 0 {
		return 0, nil
	}
	if !wantsMove(claim) {
		return 0, c.setStatus(ctx, claim, model.MoveStatus{})
	}
	if claim.Volume != "" && !claim.Bound {
		return 0, nil
	}
	if claim.Volume != "" {
		from, err := Source(c.View, claim)
		if err != nil {
			return 0, c.hold(ctx, claim, err)
		}
		if err := c.checkTurn(c.records.List(), from); err != nil {
			return 0, c.hold(ctx, claim, err)
		}
	}

	try := [...]string{string(claim.UID), claim.Move().Request}
	if claim.Move().Status.Phase == "" {
		c.tries.Forget(try)
	}
	if err := c.tries.Check(try); err != nil {
		return 0, err
	}
	err := c.start(ctx, claim)
	if !errors.As(err, new(waiting)) {
		c.tries.Count(try)
	}
	return 0, c.hold(ctx, claim, err)
}

// checkTurn returns a wait if one of the nodes has its fill of moves. One that waits for an eviction holds up no other.
func (c *Controller) checkTurn(records []*Record, nodes ...string) error {
	for _, node := range nodes {
		busy := 0
		for _, r := range records {
			p, _ := c.paces.Get(r.Name())
			idle := r.Phase == model.MoveRetiring || r.Phase == model.MoveReverting || (r.Phase == model.MoveEvicting && p.phase == r.Phase && time.Since(p.entered) > c.Grace)
			if !idle && slices.Contains(r.nodes(), node) {
				busy++
			}
		}
		if busy >= c.PerNode {
			return waitFor("other moves to or from node %s", node)
		}
	}
	return nil
}

// start writes a move's record, if live reads show that it is still wanted.
func (c *Controller) start(ctx context.Context, claim *model.Claim) error {
	live := c.newRecords(c.API)
	if err := live.Load(ctx); err != nil {
		return fmt.Errorf("list moves: %w", err)
	}
	planner, moving := &Planner{View: c.View, Sources: c.Sources}, sets.New[string]()
	for _, r := range live.List() {
		for _, key := range r.claimKeys() {
			if moving.Insert(key); r.Phase == model.MovePreparing && c.View.Claims.Get(key) != nil {
				planner.Assume(c.View.Claims.Get(key), r.To)
			}
		}
	}
	if now, err := c.machine.PVC(ctx, claim.Subject()); now == nil || now.ResourceVersion != claim.ResourceVersion || moving.Has(claim.Key()) {
		return err // The watch will bring what has changed.
	}

	plan, err := planner.Plan(ctx, claim, claim.Move().Request)
	switch {
	case err != nil:
		return err
	case len(plan.Claims) == 0 && claim.Volume == "":
		return c.setStatus(ctx, claim, model.MoveStatus{})
	case len(plan.Claims) == 0:
		return c.setStatus(ctx, claim, model.MoveStatus{Phase: model.MoveDone, Request: claim.Move().Request, From: plan.To, To: plan.To})
	}
	var volumes []*Volume
	for _, member := range plan.Claims {
		if moving.Has(member.Key()) {
			return waitFor("the move of claim %s, which must share its node", member.Name)
		}
		if err := c.checkTurn(live.List(), member.From, plan.To); err != nil {
			return err
		}
		v, err := c.volumeOf(ctx, member)
		if err != nil {
			return err
		}
		volumes = append(volumes, v)
	}

	record := newRecord(c.View.Driver, plan.To, volumes)
	if _, err := c.machine.records.Create(ctx, record.encode(), metav1.CreateOptions{}); err != nil {
		return fmt.Errorf("create the move's record: %w", err)
	}
	c.sayStarted(record)
	return nil
}

func (c *Controller) volumeOf(ctx context.Context, member Placed) (*Volume, error) {
	pvc, err := c.machine.PVC(ctx, member.Subject())
	if pvc == nil {
		return nil, cmp.Or(err, waitFor("claim %s, which is gone", member.Name))
	}
	v := &Volume{
		Claim: member.Subject(), From: member.From, Request: member.Move().Request, Asked: member.Volume != "" && wantsMove(member.Claim),
		Block:   ptr.Deref(pvc.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock,
		OnePass: member.Volume == "" || slices.Contains(pvc.Spec.AccessModes, corev1.ReadWriteOncePod),
	}
	if member.Volume == "" {
		class := c.View.Class(member.Class)
		v.Retain = class == nil || ptr.Deref(class.ReclaimPolicy, "") == corev1.PersistentVolumeReclaimRetain
		return v, nil
	}
	pv, err := get(ctx, c.machine.pvs, member.Volume)
	if seen := c.View.Volumes.Get(member.Volume); pv == nil || seen == nil || pv.UID != seen.UID || c.View.Owner(seen).Node != member.From {
		return nil, cmp.Or(err, waitFor("PV %s, which has just changed", member.Volume))
	}
	v.Original = stored(pv)
	return v, nil
}

// hold shows why a claim's move does not start, if err is a refusal or a wait.
func (c *Controller) hold(ctx context.Context, claim *model.Claim, err error) error {
	status := model.MoveStatus{Phase: model.MoveQueued, Request: claim.Move().Request, To: claim.Move().Status.To}
	switch {
	case errors.As(err, new(Refusal)), client.Rejected(err):
		status.Phase = model.MoveRefused
		warnRefused(c.Events, claim, err.Error())
	case !errors.As(err, new(waiting)):
		return err
	}
	status.Message = err.Error()
	return c.setStatus(ctx, claim, status)
}

// setStatus writes nothing to a claim that has changed since it was seen.
func (c *Controller) setStatus(ctx context.Context, seen *model.Claim, status model.MoveStatus) error {
	if seen.Move().Status == status {
		return nil
	}
	patch := client.Patch(client.Fields{"metadata": client.Fields{"resourceVersion": seen.ResourceVersion, "annotations": statusAnnotation(status)}})
	_, err := c.API.CoreV1().PersistentVolumeClaims(seen.Namespace).Patch(ctx, seen.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return client.Failure(err, "write claim "+seen.Key())
}

// NewRefuser returns a loop that tells the claims which ask for a move why moves are off.
func NewRefuser(v *state.View, recorder *events.Recorder, why string) *loop.Loop[string] {
	claims := loop.New(func(_ context.Context, key string) (time.Duration, error) {
		if claim := v.Claims.Get(key); claim != nil && wantsMove(claim) && isDrivers(v, claim) {
			warnRefused(recorder, claim, why)
			return 10 * time.Minute, nil
		}
		return 0, nil
	}, loop.Options{})
	v.Claims.OnEach(func(claim *model.Claim) {
		if wantsMove(claim) {
			claims.Add(claim.Key())
		}
	})
	return claims
}
