// Package lostnode deals with the volumes of nodes that no longer exist. It
// deletes claims, so it acts only where a class asks for that, after a grace
// period, on live reads, and not when many nodes vanish together.
package lostnode

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// Options are a Recoverer's dependencies.
type Options struct {
	View    *state.View
	Client  kubernetes.Interface
	Events  *events.Recorder
	Metrics *metrics.Cluster
	// Grace is how long a node must have been absent.
	Grace time.Duration
	// MaxPercent is the share of nodes that may be lost at once before the brake trips.
	MaxPercent int
	// MayDelete is false where RBAC forbids deleting claims.
	MayDelete bool
	// Leading reports whether we have been in touch with the API server all along.
	Leading func() bool
}

// A Recoverer finds lost volumes, and removes them or says what could be done.
type Recoverer struct {
	Options
	scan   loop.Task
	absent loop.Timers[string]
}

// gather lets a scan see the nodes that vanish together as a whole.
const gather = time.Second

// New returns a recoverer that follows o.View.
func New(o Options) *Recoverer {
	r := &Recoverer{Options: o}
	r.scan = loop.NewTask(r.sync, loop.Options{RetryStart: time.Second, RetryMax: time.Minute})
	o.View.Classes.OnEach(func(*model.Class) { r.scan.KickAfter(gather) })
	o.View.Nodes.OnChange(func(old, current *model.Node) {
		if old == nil {
			r.absent.Delete(current.Name)
		}
		if !model.SameNode(old, current) {
			r.scan.KickAfter(gather)
		}
	})
	o.View.Heartbeats.OnChange(func(old, current *model.Heartbeat) {
		if old == nil || current == nil || !slices.Equal(old.UnmatchedIDs(), current.UnmatchedIDs()) {
			r.scan.KickAfter(gather)
		}
	})
	o.View.Volumes.OnEach(func(pv *model.Volume) {
		if place := o.View.Origin(pv); place != "" && o.View.Nodes.Get(place) == nil {
			r.scan.KickAfter(gather)
		}
	})
	return r
}

// Run recovers until ctx ends.
func (r *Recoverer) Run(ctx context.Context) { r.scan.Run(ctx) }

func (r *Recoverer) sync(ctx context.Context) (again time.Duration, errs error) {
	lost := r.lost()
	braked := r.brake(lost)
	r.Metrics.LostNodes.Set(float64(len(lost)))
	for _, place := range r.absent.Keys() {
		if lost[place] == nil {
			r.absent.Delete(place)
		}
	}
	for place, volumes := range lost {
		left := r.absent.Left(place, r.Grace)
		if left <= 0 {
			errs = errors.Join(errs, r.handle(ctx, volumes, braked))
			left = loop.ResyncPeriod
		}
		again = loop.Sooner(again, left)
	}
	return again, errs
}

// lost returns, by origin, the PVs whose node is gone and that no node has or could have.
func (r *Recoverer) lost() map[string][]*model.Volume {
	lost := r.View.WithoutNode()
	ownerOf := r.View.Owners()
	for origin, volumes := range lost {
		lost[origin] = slices.DeleteFunc(volumes, func(pv *model.Volume) bool { return ownerOf(pv).Status != owner.Lost })
	}
	maps.DeleteFunc(lost, func(_ string, volumes []*model.Volume) bool { return len(volumes) == 0 })
	return lost
}

// leftOver reports whether a PV is a move's own, and was about to be deleted with its volume.
func leftOver(pv *model.Volume) bool { return pv.StandsFor() != "" && pv.Released && pv.Deletable }

// expendable reports whether a PV's class and policy both allow its removal, or a move has given it up.
func expendable(pv *model.Volume, class *model.Class) bool {
	classAllows := class != nil && class.DeletesOnNodeLoss
	policyAllows := pv.Deletable && pv.Provisioned
	inMove := pv.MovedBy() != "" || pv.StandsFor() != ""
	return leftOver(pv) || (classAllows && policyAllows && !inMove)
}

// brake reports whether too many nodes with claims to delete are lost for it to be mere hardware failure.
func (r *Recoverer) brake(lost map[string][]*model.Volume) bool {
	places, affinities := sets.New[string](), sets.New[model.Affinity]()
	for place, volumes := range lost {
		for _, pv := range volumes {
			if expendable(pv, r.View.Class(pv.Class)) && !pv.Released {
				places.Insert(place)
				affinities.Insert(pv.Affinity)
			}
		}
	}
	// One node can go by two places, or by two affinities, but hardly by both.
	count := min(places.Len(), affinities.Len())
	total := 0
	for _, node := range r.View.Nodes.List() {
		if r.View.Heartbeat(node.Name) != nil || r.View.Registrations.Get(node.Name) != nil {
			total++
		}
	}
	if count < 2 || count*100 <= r.MaxPercent*(total+count) {
		r.Metrics.LostNodeBrake.Set(0)
		return false
	}
	r.Metrics.LostNodeBrake.Set(1)
	return true
}

func (r *Recoverer) handle(ctx context.Context, volumes []*model.Volume, braked bool) error {
	var expendables []*model.Volume
	for _, pv := range volumes {
		mayDelete := r.MayDelete || (leftOver(pv) && r.View.Moves)
		switch {
		case !expendable(pv, r.View.Class(pv.Class)):
			r.warnLost(pv)
		case !mayDelete:
			r.warnForbidden(pv)
		case braked && !pv.Released:
			r.warnTooManyLost(pv)
		default:
			expendables = append(expendables, pv)
		}
	}
	if len(expendables) == 0 {
		return nil
	}
	return r.remove(ctx, expendables)
}

func (r *Recoverer) claimOf(pv *model.Volume) *model.Claim {
	if c := r.View.Claims.Get(pv.Claim); c != nil && c.Volume == pv.Name && !pv.Released {
		return c
	}
	return nil
}
