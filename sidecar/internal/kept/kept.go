// Package kept says which data would be lost with its node, and keeps autoscalers away from a node that has any.
package kept

import (
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// Data counts what must not go with a node.
type Data struct {
	Volumes int
	// Deleting are volumes whose claim is gone, and whose policy is Delete. Most are gone in a moment.
	Deleting int
	// WithoutPV are the volumes that the node reports, and that no PV places on it.
	WithoutPV int
	Snapshots int
}

// Lasting reports whether there is data that nothing is about to delete.
func (d Data) Lasting() bool { return d.Volumes+d.WithoutPV+d.Snapshots > 0 }

// A Volume is a PV with its claim and its class, either of which may be nil.
type Volume struct {
	*model.Volume
	Claim *model.Claim
	Class *model.Class
	// MovedClaim is the key of the user's claim, while the PV is part of a move.
	MovedClaim string
	// Superseded says that a move has left the volume behind, and that the claim's present one is well.
	Superseded bool
}

// Count counts the kept ones among a node's PVs, and the volumes that its report adds to them.
func Count(volumes []Volume, report model.Report) Data {
	var data Data
	handles := sets.New[string]()
	for _, v := range volumes {
		handles.Insert(v.Handle)
		switch {
		case v.expendable():
		case v.disposable() && !v.claimed():
			data.Deleting++
		default:
			data.Volumes++
		}
	}
	data.WithoutPV = withoutPV(report, handles)
	return data
}

func (v Volume) claimed() bool { return v.Claim != nil && v.Claim.UID == v.ClaimUID }

// disposable reports whether the volume goes when its claim does.
func (v Volume) disposable() bool {
	inMove := v.MovedBy() != "" || v.StandsFor() != ""
	return v.Deletable && v.Provisioned && !inMove
}

// expendable reports whether the volume's owner has said that it may go with its node.
func (v Volume) expendable() bool {
	ephemeral := v.claimed() && v.Claim.Ephemeral
	scratch := v.Class != nil && v.Class.DeletesOnNodeLoss
	givenUp := v.disposable() && (ephemeral || scratch)
	return v.EveryNode || givenUp
}

func withoutPV(report model.Report, handles sets.Set[string]) int {
	count := sets.New(report.UnmatchedIDs()...).Difference(handles).Len()
	if unclaimed := report.Unclaimed; unclaimed != nil {
		unlisted := unclaimed.Count - len(unclaimed.IDs)
		count = max(count, unlisted+sets.New(unclaimed.IDs...).Difference(handles).Len())
	}
	return count
}
