// Package findings has the warnings that either a coordinator or a standalone sidecar gives:
// of claims and classes that make no sense, and of volumes and PVs that differ.
//
// Nothing is ever deleted or recreated for that: an orphan may be
// retained data, and an empty volume in place of a lost one would hide the loss.
package findings

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// Findings are the differences on one node.
type Findings struct {
	// Orphans are the IDs of volumes without a PV.
	Orphans []string
	// Missing are the PVs without a volume.
	Missing []*model.Volume
	// Displaced are the PVs whose volume is here, although they point elsewhere.
	Displaced []*model.Volume
}

// Match takes a volume out of unmatchedIDs if pv, whose owner is held, is about the one on node.
func (f *Findings) Match(node string, pv *model.Volume, held owner.Owner, unmatchedIDs sets.Set[string]) {
	switch {
	case held.Status == owner.Displaced && slices.Contains(held.Candidates, node):
		f.Displaced = append(f.Displaced, pv)
		unmatchedIDs.Delete(pv.Handle)
	case held.Node == node:
		unmatchedIDs.Delete(pv.Handle)
	}
}

// maxAnnounced bounds the events for the PVs of one renamed node, which all say the same.
const maxAnnounced = 100

// Announce sets the node's metrics and warns of each finding once.
func (f Findings) Announce(node string, recorder *events.Recorder, m *metrics.Cluster) {
	m.OrphanedVolumes.WithLabelValues(node).Set(float64(len(f.Orphans)))
	m.MissingVolumes.WithLabelValues(node).Set(float64(len(f.Missing)))
	for _, id := range f.Orphans {
		recorder.WarnOnce(events.Node(node), names.VolumeOrphaned,
			"Volume %s on node %s has no PV. It is kept: it may be retained data, or in use by something that needs no PV. "+
				"To see whether it can have its PV back, run: %s", id, node, owner.AdoptCommand(node))
	}
	if len(f.Displaced) > 0 && recorder.First(events.Node(node), "displaced") {
		recorder.Warn(events.Node(node), names.VolumeDisplaced,
			"This node has volumes whose PVs point elsewhere, as after a rename. Nothing is deleted. Run: %s", owner.AdoptCommand(node))
	}
	for _, pv := range f.Displaced[:min(len(f.Displaced), maxAnnounced)] {
		about := pv.Subject()
		if namespace, name, named := strings.Cut(pv.Claim, "/"); named && !pv.Released {
			about = model.ClaimRef(namespace, name, pv.ClaimUID)
		}
		recorder.WarnOnce(about, names.VolumeDisplaced, "%s", owner.Owner{Status: owner.Displaced, Candidates: []string{node}}.Doubt(pv))
	}
	for _, v := range f.Missing {
		recorder.WarnOnce(v.Subject(), names.VolumeMissing,
			"The driver on node %s does not have volume %s. It will not be recreated; restore the disk, or delete claim %s.", node, v.Handle, v.Claim)
	}
}
