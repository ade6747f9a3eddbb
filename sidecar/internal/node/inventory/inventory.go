// Package inventory has a node remember its volumes, notice when it has lost that
// memory, and tell which of them have no PV.
package inventory

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

const (
	// recheck is how long the driver's word stands that it has a volume, or lacks it.
	recheck = 10 * time.Minute
	// gather lets changes in quick succession share a new summary.
	gather = time.Second
	// A heartbeat stays small: it has this many missing PVs, and this many unclaimed IDs and former names.
	maxMissing   = 256
	maxUnclaimed = 16
)

// Options are a Keeper's dependencies.
type Options struct {
	Local   *state.View
	Journal *journal.Journal
	// Disk is nil if the journal is in memory.
	Disk *journal.Disk
	// LastReport is the node's heartbeat from before this start, or nil.
	LastReport *model.Report
	Events     *events.Recorder
	// Changed is called when there is something new to report. It must not block.
	Changed func()
}

// A Keeper keeps the journal's inventory in step with the node's PVs.
type Keeper struct {
	Options
	run                     model.JournalRun
	volumes                 *loop.Loop[string]
	summary, listing, guard loop.Task
	driver                  presence

	// missing holds the PVs whose volumes the driver lacks.
	missing loop.Map[string, bool]

	unclaimed atomic.Pointer[model.Unclaimed]
	page      atomic.Pointer[model.Listing]
	// loss says how the state directory was lost, if it was. wiped says that it may well be again.
	loss  atomic.Pointer[string]
	wiped atomic.Bool
	// answered is the last request for a listing.
	answered   string
	answeredAt time.Time
}

// New returns a keeper that follows o.Local, and begins the journal's run.
func New(o Options) *Keeper {
	k := &Keeper{Options: o, run: o.Journal.Begin(o.LastReport), driver: presence{local: o.Local}}
	k.volumes = loop.New(k.sync, loop.Options{RetryStart: time.Second, RetryMax: time.Minute})
	k.summary = loop.NewTask(k.summarize, loop.Options{})
	k.listing = loop.NewTask(k.answer, loop.Options{})
	k.guard = loop.NewTask(k.checkDisk, loop.Options{})

	o.Local.Volumes.OnEach(func(pv *state.Volume) {
		k.volumes.Add(pv.Name)
		for _, heir := range o.Local.PVsOf(pv.Handle) {
			k.volumes.Add(heir.Name)
		}
		if pv.MovedBy() != "" {
			k.Changed() // A move waits to hear from its target before it gives up the source.
		}
	})
	o.Journal.OnChange(func(r journal.Record) { k.volumes.AddAfter(r.Name(), gather) })
	o.Local.Self.OnEach(func(*model.Node) { k.listing.Kick() })
	o.Local.Driver.OnChange(func() {
		k.driver.forget()
		k.queueAll()
	})
	return k
}

// Run keeps the inventory until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	k.checkStart()
	loop.All(ctx, k.volumes.Run, k.summary.Run, k.listing.Run, k.guard.Run)
	_, _ = k.checkDisk(ctx) // A preStop hook runs just before this.
}

func (k *Keeper) queueAll() {
	for _, pv := range k.Local.Volumes.List() {
		k.volumes.Add(pv.Name)
	}
	k.summary.KickAfter(gather)
}

// Report adds what the keeper knows to a heartbeat.
func (k *Keeper) Report(r *model.Report) {
	r.Journal, r.Unclaimed, r.Listing = &k.run, k.unclaimed.Load(), k.page.Load()
	r.DeletedCopies = k.Journal.Inventory.Witnessed()
	if loss := k.loss.Load(); loss != nil {
		r.Problems = append(slices.Clip(r.Problems), *loss)
	}
	if missing := slices.Sorted(slices.Values(k.missing.Keys())); r.Audit == nil && len(missing) > 0 {
		r.Audit = &model.Audit{Partial: true, Missing: missing[:min(len(missing), maxMissing)]}
	}
}

func (k *Keeper) sync(ctx context.Context, name string) (time.Duration, error) {
	pv := k.Local.Volumes.Get(name)
	known, remembered := k.Journal.Inventory.Get(name)
	if pv == nil || (pv.Released && pv.Deletable) {
		if remembered {
			k.summary.KickAfter(gather)
		}
		k.setMissing(name, false)
		return 0, nil
	}
	if remembered && !pv.Bound && !known.Continues(pv.Object) {
		return 0, nil // It may be a leftover from a backup, and the gate must be able to tell.
	}
	if here, err := k.isHere(ctx, pv); err != nil || !here {
		return recheck, err
	}

	unlock, free := k.Local.Locks.TryLock(name)
	if !free {
		return gather, nil
	}
	defer unlock()
	if k.Local.Volumes.Get(name) != pv {
		return 0, nil // Its volume may have been deleted meanwhile. The change brings it back here.
	}
	if k.unclaimed.Load() != nil {
		k.summary.KickAfter(gather)
	}
	return 0, k.Journal.Inventory.Remember(k.Local.NodeName, pv.Object)
}

// isHere reports whether a PV's volume is on this node, and is the one that the PV was made for.
func (k *Keeper) isHere(ctx context.Context, pv *state.Volume) (bool, error) {
	// The journal sees to an ordinary volume for as long as its record is open.
	if record, open := k.Journal.Get(pv.Name); open || pv.EveryNode {
		return open && pv.EveryNode && record.VolumeID == pv.Handle, nil
	}
	if holds, err := k.Local.Holds(ctx, pv.Volume); err != nil || !holds {
		return false, err
	}
	namesakes := k.Journal.Inventory.NamesOf(pv.Handle)
	if slices.Contains(namesakes, pv.Name) {
		return true, nil
	}
	// A PV takes over an ID that has none only if an admin wrote it, or a move did.
	kin := k.Journal.Inventory.Kin(pv.Handle, pv.Lineage())
	for _, other := range namesakes {
		if (pv.Creator != "" && !slices.Contains(kin, other)) || k.Local.Volumes.Get(other) != nil {
			return false, nil
		}
		if err := k.Journal.Inventory.Forget(other); err != nil {
			return false, err
		}
	}
	present, err := k.driver.has(ctx, pv.Object)
	k.setMissing(pv.Name, err == nil && !present && !pv.Released)
	return present, err
}

func (k *Keeper) setMissing(name string, missing bool) {
	if was, _ := k.missing.Get(name); was == missing {
		return
	}
	if k.missing.Delete(name); missing {
		k.missing.Set(name, true)
	}
	k.Changed()
}
