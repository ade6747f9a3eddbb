package inventory

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// A difference counts once two listings this far apart show it. A single one
// may have caught a volume between its PV and its driver.
const confirmAfter = time.Second

// AuditOptions are an Auditor's dependencies.
type AuditOptions struct {
	Local    *state.View
	Journal  *journal.Journal
	Interval time.Duration
	// Changed is called when there is a new result. It must not block.
	Changed func()
}

// An Auditor compares the volumes that the driver lists with the node's PVs. It only reports.
type Auditor struct {
	AuditOptions
	task loop.Task
	// unmatched and missing hold when each volume ID and PV name was first found so.
	unmatched, missing map[string]time.Time

	mu     sync.Mutex
	result *model.Audit
}

// NewAuditor returns an auditor that follows o.Local.
func NewAuditor(o AuditOptions) *Auditor {
	a := &Auditor{AuditOptions: o}
	a.task = loop.NewTask(a.audit, loop.Options{RetryStart: time.Second, RetryMax: o.Interval})
	o.Local.Driver.OnChange(a.task.Kick)
	o.Local.Volumes.OnChange(a.volumeChanged)
	return a
}

func (a *Auditor) volumeChanged(old, current *state.Volume) {
	if old == nil && owner.MayHold(current.Volume, a.Local.Here()) {
		a.matched(current.Handle)
	}
	if current != nil {
		return
	}
	reclaimed := old.Released && old.Deletable
	missing := model.Report{Audit: a.Result()}.Misses(old.Name)
	if !reclaimed || missing {
		a.task.KickAfter(confirmAfter) // The PV went without its volume, or was all that was left.
	}
}

// Run audits until ctx ends.
func (a *Auditor) Run(ctx context.Context) { a.task.Run(ctx) }

// Result returns the last audit, or nil. Do not change it.
func (a *Auditor) Result() *model.Audit {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.result
}

// matched drops a volume whose PV has just been routed here. That is usually to
// delete it, and it would pass for an orphan once the PV is gone.
func (a *Auditor) matched(id string) {
	a.mu.Lock()
	listed := a.result != nil && slices.Contains(a.result.Unmatched, id)
	if listed {
		next := *a.result
		next.Unmatched = slices.DeleteFunc(slices.Clone(next.Unmatched), func(other string) bool { return other == id })
		a.result = &next
	}
	a.mu.Unlock()
	if listed {
		a.Changed()
	}
}

func (a *Auditor) audit(ctx context.Context) (time.Duration, error) {
	if !a.Local.Driver.Up() {
		return 0, nil
	}
	expected := a.Local.Volumes.List()
	ids, err := a.Local.Driver.Client.VolumeIDs(ctx)
	if err != nil {
		return 0, fmt.Errorf("list volumes: %w", err)
	}
	listed := sets.New(slices.DeleteFunc(ids, model.Inline)...)
	now := time.Now()
	accounted, oldestUnknown := a.accounted()
	a.unmatched = since(a.unmatched, listed.Difference(accounted), now)
	a.missing = since(a.missing, a.absent(expected, listed), now)

	// A volume that appeared after a create began may be that create's.
	confirmed := now.Add(-confirmAfter)
	unmatched := foundBy(a.unmatched, confirmed)
	if !oldestUnknown.IsZero() && oldestUnknown.Before(confirmed) {
		unmatched = foundBy(a.unmatched, oldestUnknown)
	}
	missing := foundBy(a.missing, confirmed)

	a.mu.Lock()
	a.result = &model.Audit{
		Unmatched: atMost(maxReported, unmatched),
		Partial:   len(a.unmatched) > min(len(unmatched), maxReported),
		Missing:   atMost(maxReported, missing),
	}
	a.mu.Unlock()
	a.Changed()

	switch {
	case len(foundBy(a.unmatched, confirmed)) < len(a.unmatched) || len(missing) < len(a.missing):
		return confirmAfter, nil
	case len(unmatched) < len(a.unmatched):
		return min(a.Interval, 10*confirmAfter), nil
	}
	return a.Interval, nil
}

// accounted returns the IDs that a PV or an open record accounts for, and when
// the oldest create whose ID is not known yet began.
func (a *Auditor) accounted() (ids sets.Set[string], oldestUnknown time.Time) {
	ids = sets.New[string]()
	for _, record := range a.Journal.Entries() {
		ids.Insert(record.VolumeID)
		oldest := oldestUnknown.IsZero() || record.Opened.Before(oldestUnknown)
		if record.VolumeID == "" && oldest {
			oldestUnknown = record.Opened
		}
	}
	for _, pv := range a.Local.Volumes.List() {
		if pv.EveryNode || owner.MayHold(pv.Volume, a.Local.Here()) {
			ids.Insert(pv.Handle)
		}
	}
	return ids, oldestUnknown
}

// absent returns the PVs of this node that existed throughout the listing, and that it lacks.
func (a *Auditor) absent(expected []*state.Volume, listed sets.Set[string]) sets.Set[string] {
	absent := sets.New[string]()
	for _, before := range expected {
		pv := a.Local.Volumes.Get(before.Name)
		if pv == nil || pv.EveryNode || pv.Released {
			continue
		}
		if owner.Made(pv.Volume, a.Local.Here()) && !listed.Has(pv.Handle) {
			absent.Insert(pv.Name)
		}
	}
	return absent
}

// since returns, for each current key, when it was first found.
func since(earlier map[string]time.Time, current sets.Set[string], now time.Time) map[string]time.Time {
	found := make(map[string]time.Time, len(current))
	for key := range current {
		found[key] = cmp.Or(earlier[key], now)
	}
	return found
}

func foundBy(found map[string]time.Time, deadline time.Time) (keys []string) {
	for key, at := range found {
		if !at.After(deadline) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}
