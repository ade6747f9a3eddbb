package everynode

import (
	"context"
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// A node that sees a PV go under Delete says so in its heartbeat. One that missed
// it looks for that this often, and for this long.
const (
	witnessRecheck = 3 * time.Second
	witnessWait    = 10 * time.Second
)

// reclaim deletes this node's copy of a Released PV, and then the PV. The other
// nodes do not need it: they see it go, or hear of that from this one.
func (k *Keeper) reclaim(ctx context.Context, seen *state.Volume) error {
	switch result, err := k.reconcile(ctx, seen.Name); {
	case result == journal.Discarded:
		k.genuine.Set(seen.Name, seen.UID)
	case err != nil:
		k.warnDeleteFailed(seen, err)
		return err
	}
	// The watch may not have brought a last-minute switch to Retain.
	object, err := k.Local.Live.PV(ctx, seen.Name)
	if err != nil || object == nil {
		return err
	}
	pv := model.VolumeOf(object)
	if _, held := k.Journal.Get(pv.Name); held || !pv.NeedsDelete() {
		return nil
	}
	_, err = k.Local.Live.RemovePV(ctx, pv)
	return err
}

// reconcile has the journal decide about a copy, and says what became of it.
func (k *Keeper) reconcile(ctx context.Context, name string) (journal.Result, error) {
	record, _ := k.Journal.Get(name)
	result, err := k.Journal.ReconcileCopy(ctx, name, func(e journal.Entry) (journal.Testimony, error) { return k.ending(ctx, e) })
	switch {
	case err != nil:
	case result == journal.Discarded:
		k.Changed()
	case result == journal.Kept && record.Deletable():
		k.warnKeptInDoubt(record)
	case result == journal.Kept:
		k.sayRetained(record)
	}
	return result, err
}

// noteEnding notes the last state of a PV. One that only lost its label was not terminating.
func (k *Keeper) noteEnding(last *state.Volume) {
	reclaimed := last.Terminating && last.Released && last.Deletable
	if last.EveryNode && reclaimed && last.ClaimUID != "" {
		k.endings.Set(last.Name, last.Object)
	}
}

// witness tells the nodes that were away that a PV has gone under Delete.
func (k *Keeper) witness(name string) {
	last, ended := k.endings.Get(name)
	if uid, _ := k.genuine.Get(name); ended && last.UID == uid {
		k.Journal.Inventory.Witness(last.Spec.ClaimRef.UID)
		k.genuine.Delete(name)
		k.Changed()
	}
}

// ending finds out how the PV of a copy ended.
func (k *Keeper) ending(ctx context.Context, e journal.Entry) (journal.Testimony, error) {
	if last, seen := k.endings.Get(e.Name()); seen {
		if remembered, known := k.Journal.Inventory.Get(e.Name()); !known || remembered.Continues(last) {
			return journal.Reclaimed, nil
		}
	}
	if k.Local.Volumes.Get(e.Name()) != nil {
		return journal.Pending, nil // The watch is about to tell.
	}
	reports, err := k.Reports(ctx)
	if err != nil {
		return journal.Pending, err
	}
	if slices.ContainsFunc(reports, func(r model.Report) bool { return slices.Contains(r.DeletedCopies, e.Claim().UID) }) {
		return journal.Reclaimed, nil
	}
	if e.Deletable() {
		if left := k.unexplained.Left(e.Name(), witnessWait); left > 0 {
			return journal.Pending, nil
		}
	}
	return journal.Unwitnessed, nil
}
