package expand

import (
	"errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

func (e *Expander) sayResizing(c *state.Claim) {
	e.Events.Normal(c.Subject(), names.Resizing, "External resizer is resizing volume %s", c.Volume)
}

func (e *Expander) sayFileSystemPending(c *state.Claim) {
	e.Events.Normal(c.Subject(), names.FileSystemResizeRequired, "Require file system resize of volume on node")
}

func (e *Expander) sayResized(c *state.Claim) {
	e.Events.Normal(c.Subject(), names.VolumeResizeSuccessful, "Resize volume succeeded")
}

func (e *Expander) warnInfeasible(c *state.Claim, size int64, cause error) {
	advice := "Lower the request to try another size."
	if errors.Is(cause, errCannotExpand) {
		advice = "Set allowVolumeExpansion to false on its class, so that such requests are refused."
	}
	e.Events.Warn(c.Subject(), names.VolumeResizeFailed, "Volume %s cannot grow to %s: %v. %s", c.Volume, model.Size(size), cause, advice)
}

func (e *Expander) warnFailed(c *state.Claim, size int64, cause error) {
	e.Events.Warn(c.Subject(), names.VolumeResizeFailed,
		"Volume %s did not grow to %s: %v. It will be tried again.", c.Volume, model.Size(size), cause)
}
