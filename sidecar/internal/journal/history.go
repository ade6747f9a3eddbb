package journal

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A History is all that is remembered of one volume. A move gives a volume several names, and each has its own entry.
type History struct {
	// Summary is the entry that says whose the volume is: the latest PV of a claim, or else that of a move.
	Summary
	// Superseded volumes are older copies: the claim has moved away from them, or never got to them.
	Superseded bool
}

// Histories returns the history of every ordinary volume, sorted by ID.
func (inv *Inventory) Histories() []History {
	defer inv.lock()()
	var histories []History
	for _, id := range slices.Sorted(maps.Keys(inv.namesOf)) {
		var entries []Summary
		for _, name := range inv.namesOf[id] {
			entries = append(entries, inv.volumes[name])
		}
		if !entries[0].EveryNode {
			histories = append(histories, historyOf(entries))
		}
	}
	return histories
}

func historyOf(entries []Summary) History {
	slices.SortFunc(entries, func(a, b Summary) int {
		return cmp.Or(cmp.Compare(b.Created, a.Created), cmp.Compare(a.Name, b.Name))
	})
	own := slices.IndexFunc(entries, func(s Summary) bool { return !s.StandsIn })
	left := slices.IndexFunc(entries, func(s Summary) bool { return s.LeftBehind })
	switch {
	case own < 0:
		return History{Summary: entries[0], Superseded: true}
	case left >= 0 && entries[left].Created >= entries[own].Created:
		return History{Summary: entries[left], Superseded: true}
	}
	return History{Summary: entries[own]}
}

// InService reports whether the volume of a move's own PV has been given to the claim since that PV was written.
// The PV is then from the past, as after etcd was restored, and the volume may have the only current data.
func (inv *Inventory) InService(standIn *corev1.PersistentVolume) bool {
	pv := model.VolumeOf(standIn)
	own, known := inv.Get(pv.StandsFor())
	if !pv.StandsIn() || !known || own.ID != pv.Handle {
		return false
	}
	return !pv.MoveSource() || own.Created > standIn.CreationTimestamp.Unix()
}
