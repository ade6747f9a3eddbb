package modify

import (
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

func (m *Modifier) sayModifying(c *state.Claim, class string) {
	m.Events.Normal(c.Subject(), names.VolumeModify,
		"Node %s is modifying volume %s to VolumeAttributesClass %s", m.Local.NodeName, c.Volume, class)
}

func (m *Modifier) sayModified(c *state.Claim, class string) {
	m.Events.Normal(c.Subject(), names.VolumeModifySuccessful, "Volume %s now has VolumeAttributesClass %s", c.Volume, class)
}

func (m *Modifier) sayCanceled(c *state.Claim) {
	m.Events.Normal(c.Subject(), names.VolumeModifyCanceled, "The claim no longer names a VolumeAttributesClass, so the change is called off")
}

func (m *Modifier) warnFailed(c *state.Claim, cause string) {
	m.Events.Warn(c.Subject(), names.VolumeModifyFailed, "%s", cause)
}

func (m *Modifier) warnMissing(c *state.Claim, class string) {
	m.Events.WarnOnce(c.Subject(), names.VolumeModifyFailed, "VolumeAttributesClass %q does not exist. It is applied once it does.", class)
}

func (m *Modifier) warnUnsupported(c *state.Claim) {
	m.Events.WarnOnce(c.Subject(), names.VolumeModifyFailed,
		"The driver on node %s cannot change a volume's attributes: it lacks the MODIFY_VOLUME capability.", m.Local.NodeName)
}
