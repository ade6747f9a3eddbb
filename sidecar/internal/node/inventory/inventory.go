// Package inventory is a node's account of what its disk has. A Keeper remembers the node's volumes, notices when
// that memory is lost, and tells which of them have no PV. An Auditor checks the driver's list against the PVs.
package inventory

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

const (
	// recheck is how long the driver's word stands that it has a volume, or lacks it.
	recheck = 10 * time.Minute
	// gather lets changes in quick succession share a new summary.
	gather = time.Second
	// A heartbeat stays small: it has maxUnclaimed unclaimed IDs and former names, and maxReported of each other finding.
	maxUnclaimed = 16
	maxReported  = 256
	// maxHints is ten times the pods that the largest nodes run.
	maxHints = 5000
)

// Options are a Keeper's dependencies.
type Options struct {
	Local   *state.View
	Journal *journal.Journal
	// Disk is nil if the journal is in memory.
	Disk *journal.Disk
	// LastReport is the node's heartbeat from before this start, or nil.
	LastReport *model.Report
	// Pod is the sidecar's own, or empty.
	Pod    string
	Events *events.Recorder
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

	// inService holds the PVs of moves whose volume has since been the claim's own.
	inService loop.Map[string, bool]

	// vouches holds, by the name of a claim's PV, the UIDs that the node has vouched for.
	vouches loop.Map[string, []string]

	// strays is nil until the first summary.
	strays atomic.Pointer[strays]
	page   atomic.Pointer[model.Listing]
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

	o.Local.Volumes.OnEach(k.volumeChanged)
	o.Journal.OnChange(func(r journal.Record) { k.volumes.AddAfter(r.Name(), gather) })
	o.Local.Self.OnChange(k.nodeChanged)
	o.Local.Driver.OnChange(k.driverChanged)
	return k
}

func (k *Keeper) volumeChanged(pv *state.Volume) {
	k.volumes.Add(pv.Name)
	for _, heir := range k.Local.PVsOf(pv.Handle) {
		k.volumes.Add(heir.Name)
	}
	if pv.MovedBy() != "" {
		k.Changed() // A move waits to hear from its target before it gives up the old volume.
	}
}

func (k *Keeper) nodeChanged(old, current *model.Node) {
	k.listing.Kick()
	if current != nil && (old == nil || old.UID != current.UID) {
		k.queueAll()
	}
}

func (k *Keeper) driverChanged() {
	k.driver.forget()
	k.queueAll()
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
	strays := k.currentStrays()
	r.Unclaimed = strays.unclaimed
	r.Rebuilt = strays.rebuilt
	r.Superseded = strays.superseded
	r.Journal = k.run
	r.Listing = k.page.Load()
	r.DeletedCopies = k.Journal.Inventory.Witnessed()
	r.InService = slices.Sorted(slices.Values(k.inService.Keys()))
	r.Vouches = k.vouched()
	if strays.problem != "" {
		r.Problems = append(slices.Clip(r.Problems), strays.problem)
	}
	if loss := k.loss.Load(); loss != nil {
		r.Problems = append(slices.Clip(r.Problems), *loss)
	}
	if missing := k.missing.Keys(); len(missing) > 0 {
		audit := ptr.Deref(r.Audit, model.Audit{Partial: true})
		audit.Missing = atMost(maxReported, sets.List(sets.New(missing...).Insert(audit.Missing...)))
		r.Audit = &audit
	}
}

func (k *Keeper) sync(ctx context.Context, name string) (time.Duration, error) {
	again, err := k.remember(ctx, name)
	vouchErr := k.vouch(ctx, name) // A vouch is withdrawn whatever else fails.
	return again, errors.Join(err, vouchErr)
}

// remember brings what the node remembers of a PV up to date.
func (k *Keeper) remember(ctx context.Context, name string) (time.Duration, error) {
	pv := k.Local.Volumes.Get(name)
	known, remembered := k.Journal.Inventory.Get(name)
	outdated := pv != nil && k.Journal.Inventory.InService(pv.Object)
	k.flag(&k.inService, name, outdated)
	if outdated || (pv != nil && pv.BeingReplaced()) {
		return 0, nil // It is from the past, or is being replaced, and says nothing of whose the volume is.
	}
	if pv == nil || (pv.Released && pv.Deletable) {
		if remembered {
			k.summary.KickAfter(gather)
		}
		k.flag(&k.missing, name, false)
		return 0, nil
	}
	// It may have come from a backup, and the gate must be able to tell.
	unproven := !pv.Bound && (!remembered || !known.Continues(pv.Object))
	if unproven && (remembered || pv.Deletable) {
		return 0, nil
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
	if k.currentStrays().any() {
		k.summary.KickAfter(gather)
	}
	if node := k.Local.Node(); node != nil && pv.Released {
		return 0, k.Journal.Inventory.RememberReleased(node, pv.Object)
	}
	return 0, k.Journal.Inventory.Remember(k.Local.NodeName, pv.Object)
}

// isHere reports whether a PV's volume is on this node, and is the one that the PV was made for.
func (k *Keeper) isHere(ctx context.Context, pv *state.Volume) (bool, error) {
	// The journal sees to an ordinary volume for as long as its record is open.
	if record, open := k.Journal.Get(pv.Name); open || pv.EveryNode {
		return open && pv.EveryNode && record.VolumeID == pv.Handle, nil
	}
	if !owner.MayHold(pv.Volume, k.Local.Here()) {
		return false, nil
	}
	held, err := k.Local.Owner(ctx, pv.Volume)
	if err != nil || held.Node != k.Local.NodeName {
		return false, err
	}
	namesakes := k.Journal.Inventory.NamesOf(pv.Handle)
	if slices.Contains(namesakes, pv.Name) {
		return true, nil
	}
	if held.Disputed {
		return false, nil
	}
	if free, err := k.takeOverID(pv, namesakes); err != nil || !free {
		return false, err
	}
	present, err := k.driver.has(ctx, pv.Object)
	missing := err == nil && !present && !pv.Released
	k.flag(&k.missing, pv.Name, missing)
	return present, err
}

// takeOverID forgets the other names of a PV's volume ID, and reports whether the ID is free for the PV.
// A PV takes over an ID that has none only if an admin wrote it, or a move did.
func (k *Keeper) takeOverID(pv *state.Volume, namesakes []string) (bool, error) {
	kin := k.Journal.Inventory.Kin(pv.Handle, pv.Lineage())
	for _, other := range namesakes {
		entitled := pv.Creator == "" || slices.Contains(kin, other)
		if !entitled || k.Local.Volumes.Get(other) != nil {
			return false, nil
		}
		if other == pv.StandsFor() {
			continue // The move may yet be undone, and only this name says that the volume is the claim's.
		}
		if err := k.Journal.Inventory.Forget(other); err != nil {
			return false, err
		}
	}
	return true, nil
}

// flag puts a PV's name in a set that the heartbeat reports, or takes it out.
func (k *Keeper) flag(set *loop.Map[string, bool], name string, on bool) {
	if was, _ := set.Get(name); was == on {
		return
	}
	if on {
		set.Set(name, true)
	} else {
		set.Delete(name)
	}
	k.Changed()
}

func atMost[T any](limit int, list []T) []T { return list[:min(len(list), limit)] }
