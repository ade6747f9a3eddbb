package inventory

import (
	"cmp"
	"context"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

const (
	// pageBytes leaves room in a heartbeat for the rest of its report.
	pageBytes = 100 << 10
	// pageLasts is how long a page stays in the heartbeat if its asker has gone.
	pageLasts = time.Minute
)

// withoutPV returns the remembered volumes that have no PV on this node, sorted by ID.
func (k *Keeper) withoutPV() []journal.Summary {
	found := slices.DeleteFunc(k.Journal.Inventory.All(), func(s journal.Summary) bool {
		return s.EveryNode || slices.ContainsFunc(k.Local.PVsOf(s.ID), func(pv *model.Volume) bool {
			return pv.Lineage() == s.Lineage && owner.MayHold(pv, k.Local.Here())
		})
	})
	slices.SortFunc(found, func(a, b journal.Summary) int { return cmp.Compare(a.ID, b.ID) })
	return found
}

// recall returns all that is known of a remembered volume.
func (k *Keeper) recall(ctx context.Context, s journal.Summary) (model.FoundVolume, error) {
	r, err := k.Journal.Inventory.Recall(s.Name)
	if err != nil {
		return model.FoundVolume{ID: s.ID}, nil // Only its ID is left, as if the driver had listed it.
	}
	present, err := k.driver.has(ctx, r.PV)
	return model.FoundVolume{ID: s.ID, Remembered: &r, Absent: !present && err == nil}, err
}

// summarize counts the volumes without a PV. In doubt one counts: that only keeps data.
func (k *Keeper) summarize(ctx context.Context) (time.Duration, error) {
	var next *model.Unclaimed
	nodes := sets.New[string]()
	for _, s := range k.withoutPV() {
		if found, _ := k.recall(ctx, s); found.Absent {
			continue
		}
		if next = cmp.Or(next, &model.Unclaimed{}); len(next.IDs) < maxUnclaimed {
			next.IDs = append(next.IDs, s.ID)
		}
		if next.Count++; nodes.Len() < maxUnclaimed && !nodes.Has(s.Node) {
			next.Nodes = sets.List(nodes.Insert(s.Node))
		}
	}
	if !reflect.DeepEqual(k.unclaimed.Swap(next), next) {
		k.Changed()
	}
	return recheck, nil
}

// answer puts the page that the adopt command asks for into the heartbeat.
func (k *Keeper) answer(ctx context.Context) (time.Duration, error) {
	var request string
	if node := k.Local.Node(); node != nil {
		request = node.ListRequest
	}
	switch left := pageLasts - time.Since(k.answeredAt); {
	case request != "" && request != k.answered:
		k.answered, k.answeredAt = request, time.Now()
		k.page.Store(k.list(ctx, request))
		k.Changed()
		return pageLasts, nil
	case request != "" && left > 0:
		return left, nil
	}
	if k.page.Swap(nil) != nil {
		k.Changed()
	}
	return 0, nil
}

func (k *Keeper) list(ctx context.Context, request string) *model.Listing {
	page := &model.Listing{Request: request}
	listed, err := k.driver.list(ctx)
	if err != nil {
		page.Error = "list volumes: " + err.Error()
		return page
	}
	candidates := k.withoutPV()
	for id := range listed {
		if k.unknown(id) {
			candidates = append(candidates, journal.Summary{ID: id})
		}
	}
	slices.SortStableFunc(candidates, func(a, b journal.Summary) int { return cmp.Compare(a.ID, b.ID) })

	_, after, _ := strings.Cut(request, " ")
	size := 0
	for _, s := range slices.DeleteFunc(candidates, func(s journal.Summary) bool { return s.ID <= after }) {
		if page.More = size > pageBytes; page.More {
			break
		}
		found, err := k.recall(ctx, s)
		if err != nil {
			return &model.Listing{Request: request, Error: "ask for volume " + s.ID + ": " + err.Error()}
		}
		encoded, _ := json.Marshal(found) // Plain API types always encode.
		page.Volumes, size = append(page.Volumes, found), size+len(encoded)
	}
	return page
}

// unknown reports whether nothing on this node accounts for a listed volume.
func (k *Keeper) unknown(id string) bool {
	return !model.Inline(id) && len(k.Journal.Inventory.NamesOf(id)) == 0 &&
		!slices.ContainsFunc(k.Local.PVsOf(id), func(pv *model.Volume) bool { return pv.EveryNode || owner.Made(pv, k.Local.Here()) }) &&
		!slices.ContainsFunc(k.Journal.Entries(), func(e journal.Entry) bool { return e.VolumeID == id })
}
