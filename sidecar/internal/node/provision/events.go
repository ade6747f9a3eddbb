package provision

import (
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

func (p *Provisioner) warnRescheduled(c *state.Claim, reason names.Reason, cause, advice string) {
	p.Events.Warn(c.Subject(), reason, "%s The claim is released so that another node can be chosen.%s", cause, advice)
}

func (p *Provisioner) warnCleanupFailed(claim events.Subject, err error) {
	if first := p.Events.First(claim, "cleanup"); first {
		p.Events.Warn(claim, names.CleanupFailed,
			"Node %s %v. It will keep trying, and can make no other volume for this claim until it succeeds. "+
				"A claim that is deleted and created again does not have to wait for that.", p.Local.NodeName, err)
	}
}

// warnLeftOver is said of the Node, as the claim has gone or been rescheduled.
func (p *Provisioner) warnLeftOver(record journal.Record, err error) {
	node := events.Node(p.Local.NodeName)
	if first := p.Events.First(node, "cleanup of "+record.Name()); first {
		p.Events.Warn(node, names.CleanupFailed, "Volume %s, begun for claim %s, may still take space: the node %v. "+
			"It will keep trying. You can also delete the volume with the driver's tools.", record.Name(), record.ClaimKey(), err)
	}
}

func (p *Provisioner) warnKept(record journal.Record) {
	p.Events.Warn(events.Node(p.Local.NodeName), names.VolumeKept,
		"Volume %s, made for claim %s, has no PV of its own but may hold data, so it is kept. "+
			"If nobody wants that data, delete it with the driver's tools.", record.Name(), record.ClaimKey())
}

func (p *Provisioner) warnNotProvisioned(pv *state.Volume) {
	p.Events.WarnOnce(pv.Subject(), names.VolumeFailedDelete,
		"This PV was not made by a provisioner, so its data is kept. To have it deleted, annotate the PV with %s=%s.",
		names.ProvisionedBy, pv.Driver)
}

func (p *Provisioner) warnBackingOff(failing time.Duration, err error, what, until string) {
	p.Events.Warn(events.Node(p.Local.NodeName), names.NodeFailing,
		"Creates have failed for %s: %v. The node takes no new %s %s.", failing, err, what, until)
}
