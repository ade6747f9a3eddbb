// Package findings announces where a driver's volumes and the cluster's PVs
// differ. Nothing is ever deleted or recreated for that: an orphan may be
// retained data, and an empty volume in place of a lost one would hide the loss.
package findings

import (
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Findings are the differences on one node.
type Findings struct {
	// Orphans are the IDs of volumes without a PV.
	Orphans []string
	// Missing are the PVs without a volume.
	Missing []*model.Volume
}

// Announce sets the node's metrics and warns of each finding once.
func (f Findings) Announce(node string, recorder *events.Recorder, m *metrics.Cluster) {
	m.OrphanedVolumes.WithLabelValues(node).Set(float64(len(f.Orphans)))
	m.MissingVolumes.WithLabelValues(node).Set(float64(len(f.Missing)))
	for _, id := range f.Orphans {
		recorder.WarnOnce(events.Node(node), names.VolumeOrphaned,
			"Volume %s on node %s has no PV. It is kept, as it may be retained data; if it is not, delete it with the driver's tools.", id, node)
	}
	for _, v := range f.Missing {
		recorder.WarnOnce(v.Subject(), names.VolumeMissing,
			"The driver on node %s does not have volume %s. It will not be recreated; restore the disk, or delete claim %s.", node, v.Handle, v.Claim)
	}
}
