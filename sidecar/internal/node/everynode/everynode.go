// Package everynode keeps this node's copy of each every-node volume.
//
// Such a claim has one PV, which the nodes race to create, and an independent
// volume of the same name and ID on each of them. Nothing in the API says which
// nodes hold one: each keeps its own record in the journal, and acts on it alone.
package everynode

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// Options are a Keeper's dependencies.
type Options struct {
	Local   *state.View
	Journal *journal.Journal
	Events  *events.Recorder
	// Poll is the time between checks that a copy still exists, or fits at last.
	Poll                 time.Duration
	RetryStart, RetryMax time.Duration
	// Reports reads the other nodes' heartbeats. It returns none if RBAC forbids that.
	Reports func(context.Context) ([]model.Report, error)
	// Changed says that a copy was made or deleted. It must not block.
	Changed func()
}

// A Keeper makes and deletes copies.
type Keeper struct {
	Options
	volumes *loop.Loop[string]
	// policies holds the last reclaim policy seen, as a PV can be gone by its turn.
	policies loop.Map[string, corev1.PersistentVolumeReclaimPolicy]
	// checked holds when the driver was last asked for each copy.
	checked loop.Map[string, time.Time]
	// mismatched are volumes for which the driver gave another ID. Asking again would not help.
	mismatched loop.Map[string, bool]
	// endings holds the PVs that the watch has seen go under Delete, and unexplained times the search for other witnesses.
	endings     loop.Map[string, *corev1.PersistentVolume]
	unexplained loop.Timers[string]
	// genuine holds the PVs that are known to have been bound, and so are not leftovers from a backup.
	genuine loop.Map[string, types.UID]
}

// New returns a keeper that follows o.Local.
func New(o Options) *Keeper {
	k := &Keeper{Options: o}
	k.volumes = loop.New(k.sync, loop.Options{Workers: 2, RetryStart: o.RetryStart, RetryMax: min(o.RetryMax, o.Poll)})
	k.volumes.Resync(k.known)
	o.Local.Claims.OnEach(k.claimChanged)
	o.Local.Volumes.OnEach(k.volumeChanged)
	o.Local.Volumes.OnDeleted(k.noteEnding)
	o.Local.OnNodeChange(k.queueAll)
	o.Local.OnOwnClass(func(string) { k.queueAll() })
	o.Local.Driver.OnChange(k.driverChanged)
	k.queueAll()
	return k
}

func (k *Keeper) claimChanged(c *state.Claim) {
	if k.wantsCopy(c) {
		k.volumes.Add(k.Local.Planner.Name(c.UID))
	}
}

func (k *Keeper) volumeChanged(pv *state.Volume) {
	if !pv.EveryNode {
		return
	}
	k.policies.Set(pv.Name, pv.Object.Spec.PersistentVolumeReclaimPolicy)
	if pv.Bound {
		k.genuine.Set(pv.Name, pv.UID)
	}
	k.volumes.Add(pv.Name)
}

func (k *Keeper) driverChanged() {
	for _, name := range k.checked.Keys() {
		k.checked.Delete(name) // A restart is when volumes vanish, and when drivers get fixed.
		k.mismatched.Delete(name)
	}
	k.queueAll()
}

// Run keeps the copies until ctx ends.
func (k *Keeper) Run(ctx context.Context) { k.volumes.Run(ctx) }

func (k *Keeper) wantsCopy(c *state.Claim) bool {
	return c.EveryNode && c.Provisioner == k.Local.Driver.Name
}

// known returns the name of every volume that a claim, a PV or a record speaks of.
func (k *Keeper) known() []string {
	volumes := k.policies.Keys()
	for _, c := range k.Local.Claims.List() {
		if k.wantsCopy(c) {
			volumes = append(volumes, k.Local.Planner.Name(c.UID))
		}
	}
	for _, record := range k.Journal.Copies() {
		volumes = append(volumes, record.Name())
	}
	return volumes
}

func (k *Keeper) queueAll() {
	for _, name := range k.known() {
		k.volumes.Add(name)
	}
}

func (k *Keeper) sync(ctx context.Context, name string) (time.Duration, error) {
	k.witness(name)
	record, open := k.Journal.Get(name)
	if open && record.State != journal.Copy {
		return k.Poll, nil // The claim was ordinary a moment ago, and that attempt is being reconciled.
	}
	// The policy is recorded even while the driver is away: the coordinator waits for it.
	if policy, seen := k.policies.Get(name); seen {
		if err := k.Journal.SetPolicy(name, policy); err != nil {
			return 0, err
		}
	}
	if !k.Local.Driver.Up() {
		return 0, nil
	}

	pv := k.Local.Volumes.Get(name)
	switch {
	case pv == nil || !pv.EveryNode:
		return k.syncWithoutPV(ctx, name)
	case pv.NeedsDelete():
		return 0, k.reclaim(ctx, pv)
	case pv.NeedsFinalizer():
		return time.Second, k.Local.Live.SetFinalizer(ctx, pv.Volume, true)
	case pv.Released || pv.Object.Spec.ClaimRef == nil:
		return 0, nil
	}
	return k.join(ctx, pv)
}

// syncWithoutPV handles a claim that has no PV yet, or a copy whose PV has gone.
func (k *Keeper) syncWithoutPV(ctx context.Context, name string) (time.Duration, error) {
	c := k.Local.ClaimFor(name)
	if c != nil && c.EveryNode && c.Pending() {
		return k.found(ctx, c)
	}
	if _, held := k.Journal.Get(name); held {
		if result, err := k.reconcile(ctx, name); err != nil || result == journal.StillOpen {
			if _, searching := k.unexplained.Get(name); searching {
				return witnessRecheck, err
			}
			return k.Poll, err
		}
	}
	k.witness(name)
	k.genuine.Delete(name)
	k.endings.Delete(name)
	k.unexplained.Delete(name)
	k.policies.Delete(name)
	k.checked.Delete(name)
	k.mismatched.Delete(name)
	return 0, nil
}
