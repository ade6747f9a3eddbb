package everynode

import (
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

func (k *Keeper) sayProvisioned(c *state.Claim, name string) {
	k.Events.Normal(c.Subject(), names.ProvisioningSucceeded, "Successfully provisioned volume %s; each eligible node makes its own copy", name)
}

func (k *Keeper) warnNoPV(c *state.Claim, name string, err error) {
	k.Events.WarnOnce(c.Subject(), names.ProvisioningFailed, "Cannot create PV %s: %v", name, err)
}

func (k *Keeper) warnIDMismatch(claim events.Subject, got, want string) {
	k.Events.Warn(claim, names.CopyIDMismatch,
		"The driver on node %s gave the volume the ID %s, but the PV has %s, so that copy was deleted and pods cannot use the claim there. "+
			"A volume on every node needs a driver that gives the same ID to the same name on each node.", k.Local.NodeName, got, want)
}

func (k *Keeper) warnCopyFailed(claim events.Subject, err error) {
	if first := k.Events.First(claim, "no copy"); !first {
		return
	}
	k.Events.Warn(claim, names.CopyFailed,
		"Node %s has no copy of this volume: %v. Other nodes are not held up, and this one will try again.", k.Local.NodeName, err)
}

func (k *Keeper) warnDeleteFailed(pv *state.Volume, err error) {
	k.Events.WarnOnce(pv.Subject(), names.VolumeFailedDelete, "Node %s: %v", k.Local.NodeName, err)
}

func (k *Keeper) warnKeptInDoubt(record journal.Entry) {
	k.Events.Warn(events.Node(k.Local.NodeName), names.VolumeKept,
		"The copy of %s, made for claim %s, is kept: this node did not see its PV go, "+
			"and cannot rule out that its policy was Retain by then. If nobody wants the data, delete it with the driver's tools.",
		record.Name(), record.ClaimKey())
}

func (k *Keeper) sayRetained(record journal.Entry) {
	k.Events.Normal(events.Node(k.Local.NodeName), names.VolumeKept,
		"The copy of %s, made for claim %s, is kept under the Retain policy.", record.Name(), record.ClaimKey())
}
