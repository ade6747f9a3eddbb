package relocate

import (
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/idle"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/move"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/plan"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

const (
	// settleTime is how long a volume that has followed its pod stays, so that it is not moved back and forth.
	settleTime = time.Hour
	// maxPause bounds the wait after moves that have failed.
	maxPause = time.Hour
)

// FollowerOptions are a Follower's dependencies.
type FollowerOptions struct {
	Options
	// Planner is not used while moves are off.
	Planner *plan.Planner
	// Idle is nil if there are no blockers. There are then no placeholders either.
	Idle *idle.Pods
	// Grace is the unit of its patience.
	Grace time.Duration
}

// A Follower asks for the moves that classes call for: from a node that is drained, that is full, or that no longer suits the pod.
type Follower struct {
	FollowerOptions
	claims  *loop.Loop[string]
	byClaim *cache.Index[v1alpha1.VolumeMove]
	// watched holds the claims that have a cause or an automatic move, and causes how long each cause has lasted.
	watched loop.Map[string, bool]
	causes  loop.Timers[cause]
}

type cause struct{ claim, reason string }

// NewFollower returns a follower of o.View and o.Moves.
func NewFollower(o FollowerOptions) *Follower {
	f := &Follower{FollowerOptions: o, byClaim: o.Moves.Index(move.Claims)}
	f.claims = loop.New(f.sync, loop.Options{Name: "automatic_moves", Workers: 2})
	f.claims.Resync(f.watched.Keys)
	o.View.Claims.OnEach(func(c *model.Claim) {
		if c.NeedsResize() || f.byClaim.Count(c.Key()) > 0 {
			f.claims.Add(c.Key())
		}
	})
	o.View.Pods.OnEach(func(pod *model.Pod) {
		if pod.Unschedulable {
			f.queue(pod.ClaimKeys())
		}
	})
	o.View.Nodes.OnChange(f.nodeChanged)
	o.View.Classes.OnEach(f.classChanged)
	o.Moves.OnEach(func(m *v1alpha1.VolumeMove) { f.queue(move.Claims(m)) })
	if o.Idle != nil {
		o.Idle.All.OnEach(func(pod *model.IdlePod) {
			if pod.Role == names.Placeholder {
				f.claims.Add(pod.Subject)
			}
		})
	}
	return f
}

// Run follows until ctx ends.
func (f *Follower) Run(ctx context.Context) { f.claims.Run(ctx) }

func (f *Follower) queue(keys []string) {
	for _, key := range keys {
		f.claims.Add(key)
	}
}

func (f *Follower) nodeChanged(old, current *model.Node) {
	if old == nil || current == nil || (old.Drain == current.Drain && old.Cordoned == current.Cordoned) {
		return
	}
	// Nodes are seldom drained, and a PV that an admin has pinned to one is in no index by its name.
	for _, origin := range f.View.VolumesAt.Terms() {
		if some := f.View.VolumesAt.Any(origin); some != nil && (some.Creator == current.Name || f.View.Owner(some).Node == current.Name) {
			for _, pv := range f.View.VolumesAt.Get(origin) {
				f.claims.Add(pv.Claim)
			}
		}
	}
}

func (f *Follower) classChanged(class *model.Class) {
	if class.Of(f.View.Driver) != nil && (class.OnDrain == model.DrainMoves || class.MovesWhenFull || class.MovesWhenUnschedulable) {
		f.queue(f.View.Claims.Keys(func(c *model.Claim) bool { return c.Class == class.Name }))
	}
}

// automatic returns the moves that were made for a claim itself: those that are open first, and then the latest.
func automatic(key string, moves []*v1alpha1.VolumeMove) []*v1alpha1.VolumeMove {
	own := slices.DeleteFunc(slices.Clone(moves), func(m *v1alpha1.VolumeMove) bool {
		return m.Annotations[names.Automatic] == "" || !slices.Contains(move.AskedClaims(m), key)
	})
	slices.SortFunc(own, func(a, b *v1alpha1.VolumeMove) int {
		switch aEnded, bEnded := a.Status.Phase.Ended(), b.Status.Phase.Ended(); {
		case aEnded == bEnded:
			return lastChange(b).Compare(lastChange(a))
		case aEnded:
			return 1
		}
		return -1
	})
	return own
}

func (f *Follower) sync(ctx context.Context, key string) (time.Duration, error) {
	c, moves := f.View.Claims.Get(key), f.byClaim.Get(key)
	if c != nil && f.View.DriverOf(c) != f.View.Driver {
		return 0, nil
	}
	own := automatic(key, moves)
	s, found := f.situationOf(c)
	f.watched.Set(key, true)
	if open := find(moves, func(m *v1alpha1.VolumeMove) bool { return !m.Status.Phase.Ended() }); open != nil {
		if found && len(own) > 0 && !own[0].Status.Phase.Ended() && !s.stands(own[0].Spec.Reason) {
			return 0, f.callOff(ctx, own[0], s.node.Name)
		}
		if open.Status.Phase == "" {
			return 0, nil
		}
		return 0, f.reserve(ctx, key, open.Status.NeedsNode && open.Spec.Reason == v1alpha1.ReasonDrain)
	}
	if !found {
		return 0, f.forget(ctx, key, own)
	}
	reason, again, err := f.reasonToMove(ctx, s)
	if err != nil {
		return 0, err
	}
	if reason != "" {
		return f.ask(ctx, s, reason, moves, own)
	}
	if s.unschedulable || c.NeedsResize() {
		return again, f.tidy(ctx, key, own)
	}
	return 0, f.forget(ctx, key, own)
}

// callOff cancels a move whose cause has passed, unless it has begun to stop its pods.
func (f *Follower) callOff(ctx context.Context, m *v1alpha1.VolumeMove, node string) error {
	fenced := m.Status.Try != nil && m.Status.Try.Fenced
	if fenced || m.Spec.Cancel || m.Status.Phase.Committed() || node != m.Spec.From {
		return nil
	}
	metadata := client.Fields{"resourceVersion": m.ResourceVersion, "annotations": client.Fields{names.Automatic: names.Withdrawn}}
	err := client.Merge(ctx, f.MoveAPI, m.Name, client.Fields{"metadata": metadata, "spec": client.Fields{"cancel": true}})
	return client.Failure(err, "call move "+m.Name+" off")
}

func (f *Follower) forget(ctx context.Context, key string, own []*v1alpha1.VolumeMove) error {
	if err := f.tidy(ctx, key, own); err != nil {
		return err
	}
	f.watched.Delete(key)
	f.causes.Delete(cause{key, v1alpha1.ReasonFull})
	f.causes.Delete(cause{key, v1alpha1.ReasonUnschedulable})
	return nil
}

// tidy removes what is left of a cause that has passed.
func (f *Follower) tidy(ctx context.Context, key string, own []*v1alpha1.VolumeMove) error {
	if err := f.reserve(ctx, key, false); err != nil {
		return err
	}
	return f.dropRefused(ctx, own)
}

// dropRefused deletes those of some moves that never began. They tell nothing that the next refusal will not.
func (f *Follower) dropRefused(ctx context.Context, moves []*v1alpha1.VolumeMove) error {
	for _, m := range moves {
		if m.Status.Phase != v1alpha1.Refused {
			continue
		}
		if err := client.Delete(ctx, f.MoveAPI, m.Name); err != nil {
			return err
		}
	}
	return nil
}

func (f *Follower) ask(ctx context.Context, s situation, reason string, moves, own []*v1alpha1.VolumeMove) (time.Duration, error) {
	c, why := s.claim, causeInWords(reason, s.node.Name)
	if f.Off != "" {
		f.Events.WarnOnce(c.Subject(), names.MoveRefused, "The volume should move, as %s, but moves are off: %s.", why, f.Off)
		return 0, nil
	}
	if len(own) > 0 {
		latest := own[0].Status
		if latest.Phase == v1alpha1.Refused && f.Events.First(c.Subject(), "refused "+reason) {
			f.Events.Warn(c.Subject(), names.MoveRefused, "The volume should move, as %s, but cannot: %s. It is moved if that changes.", why, latest.Message)
		}
		if err := f.reserve(ctx, c.Key(), latest.NeedsNode && reason == v1alpha1.ReasonDrain); err != nil {
			return 0, err
		}
		if err := f.dropRefused(ctx, own[1:]); err != nil {
			return 0, err
		}
	}
	if until := notBefore(reason, s.node.Name, own, f.Grace); time.Now().Before(until) {
		if own[0].Status.Phase == v1alpha1.Done && reason == v1alpha1.ReasonUnschedulable {
			f.Events.WarnOnce(c.Subject(), names.MoveWaiting, "The volume has followed its pod within the hour, and does not again before %s.", until.UTC().Format(time.RFC3339))
		}
		return time.Until(until), nil
	}
	return 0, client.Create(ctx, f.MoveAPI, &v1alpha1.VolumeMove{
		ObjectMeta: metav1.ObjectMeta{Name: nameFor(c, moves, reason), Annotations: map[string]string{names.Automatic: "true"}},
		Spec:       v1alpha1.VolumeMoveSpec{Namespace: c.Namespace, Claims: []string{c.Name}, From: s.node.Name, Reason: reason},
	})
}

func causeInWords(reason, node string) string {
	switch reason {
	case v1alpha1.ReasonDrain:
		return "node " + node + " is being drained"
	case v1alpha1.ReasonFull:
		return "node " + node + " has no room for it to grow"
	}
	return "its pod cannot run on node " + node
}

// notBefore says when a claim may have another move, given those that it has had, the latest first.
// Each failure doubles the pause, since a move that fails may have stopped the pod.
func notBefore(reason, node string, own []*v1alpha1.VolumeMove, grace time.Duration) (until time.Time) {
	later := func(m *v1alpha1.VolumeMove, pause time.Duration) {
		if end := lastChange(m).Add(pause); end.After(until) {
			until = end
		}
	}
	pause := grace / 3
	for _, m := range slices.Backward(own) {
		switch phase := m.Status.Phase; {
		case phase == v1alpha1.Done && reason == v1alpha1.ReasonUnschedulable && m.Spec.Reason == reason:
			later(m, settleTime)
		case m.Spec.From != node || m.Annotations[names.Automatic] == names.Withdrawn:
		case phase == v1alpha1.Refused, phase == v1alpha1.Done: // After Done, the claim's PV may be late to show.
			later(m, grace/3)
		default:
			pause = min(2*pause, maxPause)
			later(m, pause)
		}
	}
	return until
}

// reserve keeps a placeholder for as long as a claim's move lacks a node. One is enough for all of a pod's claims.
func (f *Follower) reserve(ctx context.Context, key string, wanted bool) error {
	if f.Idle == nil {
		return nil
	}
	placeholder := f.Idle.Placeholder(key)
	if !wanted || (placeholder != nil && placeholder.Ended) {
		return f.Idle.Remove(ctx, placeholder)
	}
	if placeholder != nil || f.Off != "" {
		return nil
	}
	pod, err := f.podOf(ctx, key)
	if err != nil {
		return err
	}
	reserved := func(claim string) bool { return claim < key && f.byClaim.Count(claim) > 0 }
	if pod != nil && slices.ContainsFunc(model.ClaimKeysOf(pod), reserved) {
		return nil
	}
	return f.Idle.Reserve(ctx, key, pod)
}

// podOf returns a pod that mounts a claim, or nil.
func (f *Follower) podOf(ctx context.Context, key string) (*corev1.Pod, error) {
	pods, err := f.Planner.Pods(ctx)
	if err != nil {
		return nil, err
	}
	mounting := pods.Mounting(key)
	if len(mounting) == 0 {
		return nil, nil
	}
	namespace, _, _ := strings.Cut(key, "/")
	return client.Get(ctx, f.Live.API.Pods(namespace), mounting[0].Name)
}
