package e2e

import (
	"net/http"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func TestOnlyOurFinalizerGoesEvenAfterAConflict(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	name := w.bind("data", a)
	w.editPV(name, func(v *pv) { v.Finalizers = append(v.Finalizers, "example.com/backup") })
	a.proxy.Intercept(cluster.Writes("persistentvolumes", http.MethodPatch).First(1), cluster.Conflict)

	w.deleteClaim("data")
	w.eventually("only the other finalizer to be left", func() bool { return slices.Equal(w.getPV(name).Finalizers, []string{"example.com/backup"}) })
	a.awaitVolumes(0)
	equal(w, "a patch met the conflict", slices.ContainsFunc(a.writes("persistentvolumes"), func(r cluster.Request) bool { return r.Status == http.StatusConflict }), true)
}

func TestDeletingThePVFirstStillDeletesTheVolume(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	name := w.bind("data", a)
	w.check(w.api.CoreV1().PersistentVolumes().Delete(w.ctx, name, metav1.DeleteOptions{}))
	w.bind("later", a)
	equal(w, "deletes while the claim lives", len(a.deletes()), 0)
	w.deleteClaim("data")
	w.awaitNoPV(name)
	a.awaitVolumes(1)
}

func TestRetainKeepsTheData(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	born := w.bind("born", a, inClass(w.namedClass(w.name+"-keep", retained)))
	equal(w, "writes for a retained PV", len(a.writes("persistentvolumes")), 1)
	switched, old := w.bind("switched", a), w.legacy("old", a)

	for claim, name := range map[string]string{"born": born, "switched": switched, "old": old} {
		a.write(name, claim)
		w.editPV(name, retain)
		w.deleteClaim(claim)
		w.deletePV(name)
		equal(w, "data", a.read(name), claim)
	}
	equal(w, "deletes", len(a.deletes()), 0)
}

func TestSwitchToRetainThatTheWatchHasNotBroughtIsHonoured(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	name := w.bind("data", a)
	a.driver.Stop()
	a.awaitLabel(w.readyLabel(), false)
	w.deleteClaim("data")
	w.eventually("the PV to be released", func() bool { return w.getPV(name).Status.Phase == corev1.VolumeReleased })
	w.awaitMetric(a.sidecar, metric+"driver_ready", 0)
	w.eventually("the sidecar to have seen it", func() bool {
		adds, _ := a.sidecar.Metric(w.ctx, "workqueue_adds_total", map[string]string{"name": "volumes"})
		return adds > 0
	})

	defer a.proxy.HoldWatches("persistentvolumes")()
	w.editPV(name, retain)
	reads := a.requestsAbout(name)
	queued := w.queued(a.sidecar, "volumes")
	a.serve()
	w.eventually("the sidecar to check the PV", func() bool { return a.requestsAbout(name) > reads })
	w.awaitDrained(a.sidecar, "volumes", queued)
	equal(w, "deletes", len(a.deletes()), 0)
}

func TestDeletingAPVSparesItsNamesake(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	name := w.bind("data", a)
	namesake := w.getPV(name)
	awaitCall, release := a.hold("DeleteVolume", true)
	w.deleteClaim("data")
	awaitCall()

	// While the driver works, an admin replaces the PV, unseen by the sidecar.
	catchUp := a.proxy.HoldWatches("persistentvolumes")
	w.editPV(name, func(v *pv) { v.Finalizers = nil })
	w.deletePV(name)
	namesake.ObjectMeta, namesake.Spec.ClaimRef = metav1.ObjectMeta{Name: name}, nil
	must(w.api.CoreV1().PersistentVolumes().Create(w.ctx, namesake, metav1.CreateOptions{}))(w)
	release()
	w.eventually("the deletion to be refused", func() bool {
		return slices.ContainsFunc(a.writes("persistentvolumes"), func(r cluster.Request) bool { return r.Status == http.StatusConflict })
	})
	catchUp()
	equal(w, "deletion timestamp", w.getPV(name).DeletionTimestamp, nil)
}

func TestStaticVolumeIsKeptUntilItIsHandedOver(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	name := w.legacy("data", a, func(v *pv) { v.Annotations, v.Finalizers, v.Spec.CSI.VolumeAttributes = nil, nil, nil })
	w.deleteClaim("data")
	w.awaitEvent(name, "VolumeFailedDelete", "not made by a provisioner")
	equal(w, "deletes", len(a.deletes()), 0)

	w.editPV(name, func(v *pv) { metav1.SetMetaDataAnnotation(&v.ObjectMeta, "pv.kubernetes.io/provisioned-by", w.driver) })
	w.awaitNoPV(name)
	a.awaitVolumes(0)
}

func TestAttachedVolumeIsNotDeleted(t *testing.T) {
	w := newWorld(t, "--retry-interval-max=1s")
	w.class()
	a := w.node("a", "10Gi", configured(func(c *driver.Config) { c.PublishUnpublish = true }))
	name := w.bind("data", a)
	w.apply(`{apiVersion: storage.k8s.io/v1, kind: VolumeAttachment, metadata: {name: WORLD},
spec: {attacher: DRIVER, nodeName: %s, source: {persistentVolumeName: %s}}}`, a.name, name)
	w.deleteClaim("data")
	w.awaitEvent(name, "VolumeFailedDelete", "still attached")
	equal(w, "deletes", len(a.deletes()), 0)

	w.check(w.api.StorageV1().VolumeAttachments().Delete(w.ctx, w.name, metav1.DeleteOptions{}))
	w.awaitNoPV(name)
}

func TestMissingSecretDoesNotBlockDeletion(t *testing.T) {
	w := newWorld(t)
	w.secret("key", "open sesame")
	w.class(parameters(map[string]string{"csiProvisionerSecretName": "key", "csiProvisionerSecretNamespace": w.name}))
	a := w.node("a", "10Gi")
	name, old := w.bind("data", a), w.legacy("old", a)

	// A PV without the annotations goes by its class.
	w.deleteClaim("old")
	w.awaitNoPV(old)
	equal(w, "secrets", a.deletes()[0].GetSecrets(), map[string]string{"password": "open sesame"})

	w.check(w.api.CoreV1().Secrets(w.name).Delete(w.ctx, "key", metav1.DeleteOptions{}))
	w.deleteClaim("data")
	w.awaitNoPV(name)
	a.awaitVolumes(0)
}

func TestVolumesFollowTheirDiskToARenamedNode(t *testing.T) {
	w := newWorld(t, brisk...) // The first node takes the coordinator's Lease with it.
	w.class()
	before := w.node("before", "10Gi")
	name := w.bind("data", before)
	before.powerOff()
	before.remove()

	after := w.node("after", "10Gi", configured(func(c *driver.Config) { c.Dir, c.Topology = before.config.Dir, before.config.Topology }))
	w.deleteClaim("data")
	w.awaitNoPV(name)
	after.awaitVolumes(0)
}

func TestTerminatingClaimGetsNoVolume(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.bareNode("a", "10Gi")
	w.claim("doomed", "1Gi", on(a), func(c *pvc) {
		c.Finalizers, c.Labels = []string{"example.com/hold"}, map[string]string{routeLabel: a.name}
	})
	w.awaitHandedOver("doomed")
	w.check(w.api.CoreV1().PersistentVolumeClaims(w.name).Delete(w.ctx, "doomed", metav1.DeleteOptions{}))
	a.start()
	w.bind("later", a)
	equal(w, "creates", len(a.creates()), 1)
}

func TestNotFoundEndsADeletionOnlyIfTheVolumeIsGone(t *testing.T) {
	t.Parallel()
	for name, options := range map[string][]nodeOption{"listed": nil, "validated": {noListing}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--retry-interval-max=1s")
			w.class()
			a := w.node("a", "10Gi", options...)
			volume := w.bind("data", a)
			poolReturns := a.driver.Inject("DeleteVolume", driver.Fault{Code: codes.NotFound})
			w.deleteClaim("data")
			w.awaitEvent(volume, "VolumeFailedDelete", "still has the volume")

			a.driver.Inject("DeleteVolume", driver.Fault{Code: codes.NotFound, AfterEffect: true})
			poolReturns()
			w.awaitNoPV(volume)
			a.awaitVolumes(0)
		})
	}
}
