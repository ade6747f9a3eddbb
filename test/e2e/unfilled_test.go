package e2e

import (
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func leavesFailedClones(c *driver.Config) {
	c.LeaveFailedClones, c.NoListVolumes, c.NoGetCapacity = true, true, true
}

func TestWhatAFailedCloneLeavesIsRemovedOrReported(t *testing.T) {
	w := newWorld(t, "--retry-interval-max=1s")
	w.class()
	a := w.node("a", "1536Mi", configured(leavesFailedClones))
	w.bind("origin", a)

	mended := a.driver.Inject("DeleteVolume", driver.Fault{Code: codes.Internal})
	volume := w.claim("abandoned", "1Gi", on(a), cloneOf("origin"))
	w.awaitEvent("abandoned", "ProvisioningCleanupFailed", "injected fault")
	w.deleteClaim("abandoned")
	w.awaitEvent(a.name, "ProvisioningCleanupFailed", volume, "abandoned")
	mended()
	a.awaitVolumes(1)
	a.awaitSettled()

	w.claim("patient", "1Gi", on(a), cloneOf("origin"))
	w.awaitEvent("patient", "ProvisioningFailed", "no space left", "so it was deleted")
	a.driver.SetPool(driver.DefaultPool, bytesOf("2Gi"))
	w.awaitBoundOn("patient", a)
	a.awaitVolumes(2)
	for _, v := range a.driver.Volumes() {
		equal(w, v.Name+" is unfilled", v.Unfilled, false)
	}
}

func TestCloneWhoseReplyIsLostBindsWithADriverThatRefusesRepeats(t *testing.T) {
	w := newWorld(t, "--retry-interval-max=1s")
	w.class()
	a := w.node("a", "10Gi", configured(func(c *driver.Config) { c.RefuseRepeatedClones = true }))
	w.bind("origin", a)

	a.driver.Inject("CreateVolume", driver.Fault{Times: 1, AfterEffect: true, Code: codes.DeadlineExceeded})
	w.claim("copy", "1Gi", on(a), cloneOf("origin"))
	w.awaitEvent("copy", "ProvisioningFailed", "raise --timeout", "so it was deleted")
	w.awaitBoundOn("copy", a)
	a.awaitVolumes(2)
	a.awaitSettled()
}
