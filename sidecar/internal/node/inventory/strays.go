package inventory

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// strays is what a heartbeat says of the remembered volumes that have no PV on this node.
type strays struct {
	unclaimed  *model.Unclaimed
	rebuilt    *model.Rebuilt
	superseded map[string]string
	problem    string
}

func (s *strays) any() bool { return s.unclaimed != nil }

// currentStrays does not wait for the driver: the very first heartbeat must hold back the claims that these volumes are for.
func (k *Keeper) currentStrays() *strays {
	if k.strays.Load() == nil {
		k.strays.CompareAndSwap(nil, k.sumUp(k.withoutPV()))
	}
	return k.strays.Load()
}

// summarize leaves out what the driver no longer has. In doubt a volume counts: that only keeps data.
func (k *Keeper) summarize(ctx context.Context) (time.Duration, error) {
	undecided, err := k.catchUp(ctx)
	present := slices.DeleteFunc(k.withoutPV(), func(h journal.History) bool {
		found, _ := k.recall(ctx, h)
		return found.Absent
	})
	next := k.sumUp(present)
	if last := k.strays.Swap(next); !reflect.DeepEqual(last, next) {
		k.Changed()
	}
	if undecided {
		return time.Minute, err
	}
	return recheck, err
}

func (k *Keeper) sumUp(volumes []journal.History) *strays {
	s := &strays{}
	if last := k.strays.Load(); last != nil && last.rebuilt != nil {
		s.rebuilt = &model.Rebuilt{Pod: k.Pod} // Other nodes may be yet to come, although this one is adopted.
	}
	if len(volumes) == 0 {
		return s
	}
	s.unclaimed = &model.Unclaimed{Count: len(volumes)}
	s.superseded = map[string]string{}
	formerNames := sets.New[string]()
	var hints []model.Hint
	for _, h := range volumes {
		if len(s.unclaimed.IDs) < maxUnclaimed {
			s.unclaimed.IDs = append(s.unclaimed.IDs, h.ID)
		}
		if h.Superseded && len(s.superseded) < maxReported {
			s.superseded[h.ID] = h.Lineage
		}
		if !h.Superseded && formerNames.Len() < maxUnclaimed {
			formerNames.Insert(h.Node)
		}
		if k.awaitsClaim(h) {
			hints = append(hints, model.HintOf(h.Claim, h.PV, h.ReleasedOn != ""))
		}
	}
	s.unclaimed.Nodes = sets.List(formerNames)
	if len(hints) > 0 {
		s.rebuilt = &model.Rebuilt{Pod: k.Pod, Volumes: atMost(maxHints, hints)}
	}
	if len(hints) > maxHints {
		s.problem = fmt.Sprintf("It has %d volumes from an earlier cluster, and claims wait for only %d of them. "+
			"Adopt the node before you apply the workloads", len(hints), maxHints)
	}
	return s
}

// awaitsClaim reports whether a claim of a volume's name may come for it. That is so if its PV went with the
// cluster, and not by anyone's choice: the Node is younger than the PV, and has not seen it Released.
func (k *Keeper) awaitsClaim(h journal.History) bool {
	node := k.Local.Node()
	if node == nil || h.Superseded || h.Claim == "" {
		return false
	}
	if class := k.Local.Class(h.Class); class != nil && class.DeletesOnNodeLoss && class.CreationTimestamp.Unix() <= h.Created {
		return false // The class has outlived the PV, and asked for it to be written off.
	}
	return h.Created < node.Created.Unix() && h.ReleasedOn != node.UID
}

// withoutPV returns the remembered volumes that have no PV on this node, sorted by ID.
func (k *Keeper) withoutPV() []journal.History {
	return slices.DeleteFunc(k.Journal.Inventory.Histories(), func(h journal.History) bool {
		return slices.ContainsFunc(k.Local.PVsOf(h.ID), func(pv *model.Volume) bool {
			return pv.Lineage() == h.Lineage && owner.MayHold(pv, k.Local.Here())
		})
	})
}

// recall returns all that is known of a remembered volume.
func (k *Keeper) recall(ctx context.Context, h journal.History) (model.FoundVolume, error) {
	r, err := k.Journal.Inventory.Recall(h.Name)
	if err != nil {
		return model.FoundVolume{ID: h.ID}, nil // Only its ID is left, as if the driver had listed it.
	}
	present, err := k.driver.has(ctx, r.PV)
	return model.FoundVolume{ID: h.ID, Remembered: &r, Absent: !present && err == nil, Superseded: h.Superseded}, err
}
