package findings

import (
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// AnnounceClaim tells the owner of a pending claim of driver's what we will not do for
// it, and why. class is nil if it is missing or another driver's.
func AnnounceClaim(recorder *events.Recorder, c *model.Claim, driver string, class *model.Class) {
	if c.Provisioner != driver {
		return
	}
	AnnounceAnnotations(recorder, c)
	switch {
	case class == nil:
		recorder.WarnOnce(c.Subject(), names.ProvisioningFailed, "Class %s does not exist, or is not for driver %s.", c.Class, c.Provisioner)
	case c.Unclear:
		recorder.WarnOnce(c.Subject(), names.EveryNodeRefused, "No volume is made until annotation %s is corrected.", names.EveryNode)
	case c.EveryNode && class.EveryNodeRefusal(c) != "":
		recorder.WarnOnce(c.Subject(), names.EveryNodeRefused, "%s", class.EveryNodeRefusal(c))
	case c.Unsupported != "" && c.Selected == "": // The node that it selects would say so.
		recorder.WarnOnce(c.Subject(), names.ProvisioningFailed, "No node is chosen: %s.", c.Unsupported)
	case c.Populated:
		if recorder.First(c.Subject(), "populated") {
			recorder.Normal(c.Subject(), names.Provisioning, "Assuming an external populator will provision the volume")
		}
	}
}

// AnnounceAnnotations warns of a claim's annotations that make no sense.
func AnnounceAnnotations(recorder *events.Recorder, c *model.Claim) {
	for _, problem := range c.Problems {
		recorder.WarnOnce(c.Subject(), names.InvalidAnnotation, "The claim's %s.", problem)
	}
}

// AnnounceClass warns of a class's annotations that make no sense.
func AnnounceClass(recorder *events.Recorder, c *model.Class) {
	for _, problem := range c.Problems {
		recorder.WarnOnce(c.Subject(), names.InvalidAnnotation, "The class's %s.", problem)
	}
}

// AnnounceUnowned says why no node will delete a released volume, if that is so.
func AnnounceUnowned(recorder *events.Recorder, pv *model.Volume, held owner.Owner) {
	if doubt := held.Doubt(pv); doubt != "" {
		recorder.WarnOnce(pv.Subject(), names.VolumeFailedDelete, "No node will delete this volume. %s", doubt)
	}
}

// ModifyGrace is how long another controller, such as a driver's own resizer, has to take up a change of attributes.
const ModifyGrace = 3 * time.Second

// AnnounceUnmodified says why nothing applies a claim's new attributes. node holds its volume, or is empty for an every-node volume.
func AnnounceUnmodified(recorder *events.Recorder, c *model.Claim, node string) {
	if node == "" {
		recorder.WarnOnce(c.Subject(), names.VolumeModifyFailed,
			"The attributes of a volume on every node cannot be changed. Create a new claim in its place.")
		return
	}
	recorder.WarnOnce(c.Subject(), names.VolumeModifyFailed,
		"The new VolumeAttributesClass is not applied, as the sidecar on node %s does not modify volumes. Give it --enable-modify, and the RBAC rules for that.", node)
}
