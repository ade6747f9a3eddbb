package inventory

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

const (
	// pageBytes leaves room in a heartbeat for the rest of its report.
	pageBytes = 64 << 10
	// pageLasts is how long a page stays in the heartbeat if its asker has gone.
	pageLasts = time.Minute
)

// answer puts the page that the adopt command asks for into the heartbeat.
func (k *Keeper) answer(ctx context.Context) (time.Duration, error) {
	var request string
	if node := k.Local.Node(); node != nil {
		request = node.ListRequest
	}
	switch left := pageLasts - time.Since(k.answeredAt); {
	case request != "" && request != k.answered:
		k.answered = request
		k.answeredAt = time.Now()
		k.page.Store(k.list(ctx, request))
		k.Changed()
		return pageLasts, nil
	case request != "" && left > 0:
		return left, nil
	}
	if last := k.page.Swap(nil); last != nil {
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
	if _, err := k.catchUp(ctx); err != nil {
		page.Error = "read a PV: " + err.Error()
		return page
	}
	candidates := k.withoutPV()
	for id := range listed {
		if k.unknown(id) {
			candidates = append(candidates, journal.History{Summary: journal.Summary{ID: id}})
		}
	}
	slices.SortStableFunc(candidates, func(a, b journal.History) int { return cmp.Compare(a.ID, b.ID) })

	_, after, _ := strings.Cut(request, " ")
	size := 0
	for _, s := range slices.DeleteFunc(candidates, func(s journal.History) bool { return s.ID <= after }) {
		if size > pageBytes {
			page.More = true
			break
		}
		found, err := k.recall(ctx, s)
		if err != nil {
			return &model.Listing{Request: request, Error: "ask for volume " + s.ID + ": " + err.Error()}
		}
		encoded, _ := json.Marshal(found) // Plain API types always encode.
		page.Volumes = append(page.Volumes, found)
		size += len(encoded)
	}
	return page
}

// unknown reports whether nothing on this node accounts for a listed volume.
func (k *Keeper) unknown(id string) bool {
	if model.Inline(id) || len(k.Journal.Inventory.NamesOf(id)) > 0 {
		return false
	}
	isHere := func(pv *model.Volume) bool { return pv.EveryNode || owner.Made(pv, k.Local.Here()) }
	hasID := func(e journal.Entry) bool { return e.VolumeID == id }
	return !slices.ContainsFunc(k.Local.PVsOf(id), isHere) && !slices.ContainsFunc(k.Journal.Entries(), hasID)
}
