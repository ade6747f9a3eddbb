package move

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/plan"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// queueRecheck is the pace at which moves that wait for their turn are looked at. A slot can come free by time alone.
const queueRecheck = time.Second

// A queue decides which moves start. It has one worker, so that each start sees the last.
type queue struct {
	*Controller
	task loop.Task
	// written holds the moves that we have written, until the cache has caught up.
	written map[types.UID]*v1alpha1.VolumeMove
	// awaited holds what each move's last plan could not have, so that it is not made again before that is free.
	awaited map[types.UID]needs
	// served holds when each namespace last had a move started.
	served map[string]time.Time
	// refused times the refusals that may pass.
	refused loop.Timers[types.UID]
}

// needs are the nodes that a move copies between, and the keys of its claims.
type needs struct{ nodes, claims []string }

func needsOf(to string, volumes []v1alpha1.Volume) needs {
	nodes, claims := sets.New(to), []string(nil)
	for _, v := range volumes {
		nodes.Insert(v.From)
		claims = append(claims, cache.Key(v.Claim.Namespace, v.Claim.Name))
	}
	return needs{nodes: sets.List(nodes), claims: claims}
}

// A round is what the moves that are under way have taken.
type round struct {
	perNode int
	slots   map[string]int
	claims  sets.Set[string]
}

func (r round) take(n needs, slot bool) {
	r.claims.Insert(n.claims...)
	for _, node := range n.nodes {
		if slot {
			r.slots[node]++
		}
	}
}

// check returns a wait unless all that is needed is free.
func (r round) check(n needs) error {
	if i := slices.IndexFunc(n.claims, r.claims.Has); i >= 0 {
		return waitFor("another move of claim %s", n.claims[i])
	}
	if i := slices.IndexFunc(n.nodes, func(node string) bool { return r.slots[node] >= r.perNode }); i >= 0 {
		return waitFor("other moves to or from node %s", n.nodes[i])
	}
	return nil
}

// holdsSlot reports whether a move is loading its nodes. One that waits for a person, a pod or a driver is not.
func holdsSlot(status v1alpha1.VolumeMoveStatus, grace time.Duration) bool {
	winding := status.Phase == v1alpha1.Retiring || status.Phase == v1alpha1.Reverting
	return !winding && status.Actor == "" && time.Since(status.AdvancedAt.Time) < grace
}

func newQueue(c *Controller) *queue {
	q := &queue{Controller: c, written: map[types.UID]*v1alpha1.VolumeMove{}, awaited: map[types.UID]needs{}, served: map[string]time.Time{}}
	q.task = loop.NewTask(q.admit, loop.Options{RetryStart: 100 * time.Millisecond, RetryMax: slowLook})
	return q
}

func (q *queue) admit(ctx context.Context) (again time.Duration, errs error) {
	r := round{perNode: q.PerNode, slots: map[string]int{}, claims: sets.New[string]()}
	var queued []*v1alpha1.VolumeMove
	var arrivals []placement.Arrival
	for _, move := range q.open() {
		if volumes := volumesOf(move); volumes != nil {
			r.take(needsOf(move.Status.To, volumes), holdsSlot(move.Status, q.Grace))
			arrivals = append(arrivals, arrivalsOf(q.View, move)...)
		} else if move.Status.Phase.Waiting() {
			queued = append(queued, move)
		}
	}
	q.View.Assumed.SetArrivals(arrivals)
	for _, move := range inTurn(queued, q.served) {
		if err := q.consider(ctx, r, move.DeepCopy()); !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
			errs = errors.Join(errs, err)
		}
	}
	if len(queued) == 0 {
		clear(q.served)
		return 0, errs
	}
	return queueRecheck, errs
}

func arrivalsOf(v *state.View, move *v1alpha1.VolumeMove) []placement.Arrival {
	if move.Status.Phase == v1alpha1.Reverting {
		return nil
	}
	return plan.Arrivals(v, move.Status.To, move.Status.Try.Volumes, move.Status.Phase != v1alpha1.Preparing)
}

// open returns the moves that have not ended and may be the driver's, as far as we know them. It forgets the others.
func (q *queue) open() (moves []*v1alpha1.VolumeMove) {
	written, awaited := q.written, q.awaited
	q.written, q.awaited = map[types.UID]*v1alpha1.VolumeMove{}, map[types.UID]needs{}
	for _, move := range q.Moves.List() {
		if ours := written[move.UID]; ours != nil && newer(ours, move) {
			move = ours
			q.written[move.UID] = ours
		}
		if move.Status.Phase.Ended() || !q.mayBeOurs(move) {
			q.refused.Delete(move.UID)
			continue
		}
		if move.Status.Phase.Waiting() {
			q.awaited[move.UID] = awaited[move.UID]
		}
		moves = append(moves, move)
	}
	return moves
}

func newer(a, b *v1alpha1.VolumeMove) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return err == nil && order > 0
}

// inTurn orders moves: drains first, then one of each namespace in turn, and within a namespace the oldest.
func inTurn(moves []*v1alpha1.VolumeMove, served map[string]time.Time) []*v1alpha1.VolumeMove {
	slices.SortFunc(moves, func(a, b *v1alpha1.VolumeMove) int {
		return cmp.Or(cmp.Compare(priority(a), priority(b)), a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	turn, ahead := map[*v1alpha1.VolumeMove]int{}, map[string]int{}
	for _, move := range moves {
		turn[move] = ahead[move.Spec.Namespace]
		ahead[move.Spec.Namespace]++
	}
	slices.SortStableFunc(moves, func(a, b *v1alpha1.VolumeMove) int {
		return cmp.Or(cmp.Compare(priority(a), priority(b)), cmp.Compare(turn[a], turn[b]), served[a.Spec.Namespace].Compare(served[b.Spec.Namespace]))
	})
	return moves
}

// priority is lower for the moves that go first.
func priority(move *v1alpha1.VolumeMove) int {
	if hasReason(move, v1alpha1.ReasonDrain) {
		return 0
	}
	return 1
}

// consider starts a move, ends it, or says what it waits for.
func (q *queue) consider(ctx context.Context, r round, move *v1alpha1.VolumeMove) error {
	before := move.Status.DeepCopy()
	err := q.decide(ctx, r, move)
	refusal, refused := errors.AsType[plan.Refusal](err)
	switch {
	case errors.Is(err, errForeign):
		return nil
	case refused && (!refusal.Passing || q.refused.Left(move.UID, outageGraces*q.Grace) <= 0):
		settle(move, v1alpha1.Refused, err.Error())
	case errors.As(err, new(waiting)) && before.Phase == v1alpha1.Queued && strings.HasPrefix(before.Message, "waiting"):
		q.refused.Delete(move.UID)
		return nil // It has been said, and which move is in the way changes all the time.
	case err != nil:
		settle(move, v1alpha1.Queued, err.Error())
	}
	move.Status.Driver = q.View.Driver
	move.Status.NeedsNode = refusal.NeedsNode
	if equality.Semantic.DeepEqual(before, &move.Status) {
		return nil
	}
	if err := q.objects.save(ctx, move); err != nil {
		return err
	}
	q.written[move.UID] = move
	if volumes := volumesOf(move); volumes != nil {
		r.take(needsOf(move.Status.To, volumes), true)
		q.View.Assumed.Expect(arrivalsOf(q.View, move))
		q.served[move.Spec.Namespace] = time.Now()
		q.sayStarted(move)
	} else if move.Status.Phase.Ended() {
		q.countEnded(move.Status.Phase)
	}
	return nil
}

// decide gives a move its first try, or an end. As far as it can it goes by the caches, since many moves may be waiting.
func (q *queue) decide(ctx context.Context, r round, move *v1alpha1.VolumeMove) error {
	claims, err := q.claimsOf(ctx, move)
	if errors.Is(err, errForeign) {
		return err
	}
	if why := calledOff(move); why != "" {
		settle(move, v1alpha1.Canceled, why)
		return nil
	}
	if err != nil {
		return err
	}
	if q.Off != "" {
		return plan.Refuse("moves are off: %s", q.Off)
	}
	if err := r.check(needs{claims: AskedClaims(move)}); err != nil {
		return err
	}
	if node := q.View.NodeOf(claims[0]); claims[0].Bound {
		if from := clean(move.Spec.From); from != "" && node != "" && node != from {
			move.Status.From, move.Status.To = from, node
			settle(move, v1alpha1.Done, "")
			return nil
		}
		if _, err := plan.Source(q.View, claims[0]); err != nil {
			return err
		}
		move.Status.From = node
	}
	for _, n := range []needs{{nodes: []string{move.Status.From, Target(move)}}, q.awaited[move.UID]} {
		if err := r.check(n); err != nil {
			return err
		}
	}
	return q.start(ctx, r, move, claims)
}

func (q *queue) start(ctx context.Context, r round, move *v1alpha1.VolumeMove, claims []*model.Claim) error {
	planned, err := q.planner.Plan(ctx, plan.Request{
		Claims: claims, To: Target(move), MustGrow: hasReason(move, v1alpha1.ReasonFull), Setbacks: move.Status.Setbacks,
	})
	if err != nil {
		return err
	}
	if len(planned.Volumes) == 0 {
		move.Status.To = planned.To
		settle(move, v1alpha1.Done, "it is there already")
		return nil
	}
	q.awaited[move.UID] = needsOf(planned.To, planned.Volumes)
	if err := r.check(q.awaited[move.UID]); err != nil {
		return err
	}
	if err := q.objects.open(ctx, move); err != nil {
		return err
	}
	q.machine.begin(move, names.MovePrefix+rand.String(10), planned)
	return nil
}

// begin puts a move at the start of a try.
func (m *machine) begin(move *v1alpha1.VolumeMove, name string, planned plan.Plan) {
	move.Status.From, move.Status.To = planned.Volumes[0].From, planned.To
	move.Status.Try = &v1alpha1.Try{Name: name, Volumes: planned.Volumes}
	(&run{machine: m, status: &move.Status}).enter(v1alpha1.Preparing)
	describe(move)
}

var errForeign = errors.New("the move is for another driver's coordinator")

// claimsOf returns the claims that a move names. The error may be a Refusal, a wait or errForeign.
func (q *queue) claimsOf(ctx context.Context, move *v1alpha1.VolumeMove) (claims []*model.Claim, err error) {
	if err := checkSpec(move.Spec); err != nil {
		return nil, err
	}
	for _, key := range AskedClaims(move) {
		c := q.View.Claims.Get(key)
		if c == nil {
			return nil, q.explainAbsence(ctx, key)
		}
		claims = append(claims, c)
	}
	driver := q.View.DriverOf(claims[0])
	if driver == q.View.Driver {
		return claims, nil
	}
	_, err = q.API.CoordinationV1().Leases(q.Namespace).Get(ctx, names.CoordinatorLease(driver), metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, plan.Refuse("claim %s has no volume of a driver whose coordinator runs in namespace %s", claims[0].Name, q.Namespace)
	}
	return nil, errForeign // In doubt, another driver's move is left alone.
}

func (q *queue) explainAbsence(ctx context.Context, key string) error {
	namespace, name, _ := strings.Cut(key, "/")
	live, err := q.machine.PVC(ctx, model.ClaimRef(namespace, name, ""))
	switch {
	case err != nil:
		return err
	case live == nil:
		return plan.Refuse("there is no claim %s", key)
	}
	return waitFor("claim %s, which is new", key)
}
