package e2e

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func (w *world) resize(claim, size string) {
	w.editClaim(claim, func(c *pvc) { c.Spec.Resources.Requests = sized(size) })
}

func (w *world) awaitSize(claim, size string) {
	w.Helper()
	w.eventually(claim+" to have "+size, func() bool { return w.getClaim(claim).Status.Capacity.Storage().Value() == bytesOf(size) })
}

func (w *world) awaitResizeState(claim string, state corev1.ClaimResourceStatus, conditions ...corev1.PersistentVolumeClaimConditionType) {
	w.Helper()
	stored := state
	if !cluster.AtLeast("1.32") {
		stored = ""
	}
	w.eventually(claim+" to be "+string(state), func() bool {
		status := w.getClaim(claim).Status
		return status.AllocatedResourceStatuses[corev1.ResourceStorage] == stored && slices.Equal(conditionsOf(status), slices.Sorted(slices.Values(conditions)))
	})
}

// conditionsOf returns a claim's conditions in order, but for the one that newer releases of Kubernetes set by themselves.
func conditionsOf(status corev1.PersistentVolumeClaimStatus) (kinds []corev1.PersistentVolumeClaimConditionType) {
	for _, c := range status.Conditions {
		if c.Type != "Unused" {
			kinds = append(kinds, c.Type)
		}
	}
	slices.Sort(kinds)
	return kinds
}

func (n *node) expands() []*csi.ControllerExpandVolumeRequest {
	return driver.Calls[*csi.ControllerExpandVolumeRequest](n.driver)
}

func TestOnlyTheOwnerExpandsAVolume(t *testing.T) {
	bothModes(t, func(w *world) {
		w.secret("key", "open sesame")
		w.class(parameters(map[string]string{"csi.storage.k8s.io/controller-expand-secret-name": "key", "csi.storage.k8s.io/controller-expand-secret-namespace": w.name}))
		a, b := w.node("a", "10Gi", flags("--enable-resize")), w.node("b", "10Gi", flags("--enable-resize"))
		name := w.bind("data", a)
		w.legacy("old", a)
		w.resize("data", "2Gi")
		w.awaitSize("data", "2Gi")
		w.awaitResizeState("data", "")
		equal(w, "annotation", w.getClaim("data").Annotations["volume.kubernetes.io/node-expansion-not-required"], "true")
		equal(w, "PV size", w.getPV(name).Spec.Capacity.Storage().String(), "2Gi")
		equal(w, "secrets", a.expands()[0].GetSecrets(), map[string]string{"password": "open sesame"})
		w.awaitEvent("data", "Resizing")
		w.awaitEvent("data", "VolumeResizeSuccessful")

		w.resize("old", "3Gi")
		w.awaitSize("old", "3Gi")
		a.awaitCapacity("5Gi")
		equal(w, "calls", []int{len(a.expands()), len(b.expands())}, []int{2, 0})
	})
}

func TestNeedForNodeExpansionSurvivesConflicts(t *testing.T) {
	w := newWorld(t, "--enable-resize")
	w.class()
	a := w.node("a", "10Gi", configured(func(c *driver.Config) { c.NodeExpansionRequired = true }))
	w.bind("data", a)
	status := func(r *http.Request) bool { return strings.HasSuffix(r.URL.Path, "/status") }
	a.proxy.Intercept(cluster.Matcher(status).First(1), cluster.Conflict)
	awaitCall, release := a.hold("ControllerExpandVolume", true)
	w.resize("data", "2Gi")
	awaitCall()
	w.awaitResizeState("data", corev1.PersistentVolumeClaimControllerResizeInProgress, corev1.PersistentVolumeClaimResizing)
	a.proxy.Intercept(cluster.Matcher(status).First(1), cluster.Conflict)
	release()
	w.awaitResizeState("data", corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimFileSystemResizePending)
	w.awaitEvent("data", "FileSystemResizeRequired")

	// A further request waits for kubelet to finish this one.
	queued := w.queued(a.sidecar, "resize")
	w.resize("data", "3Gi")
	w.awaitDrained(a.sidecar, "resize", queued)
	equal(w, "calls while the claim is with kubelet", len(a.expands()), 1)
	c := w.getClaim("data")
	c.Status.Capacity, c.Status.AllocatedResourceStatuses, c.Status.Conditions = sized("2Gi"), nil, nil
	must(w.api.CoreV1().PersistentVolumeClaims(w.name).UpdateStatus(w.ctx, c, metav1.UpdateOptions{}))(w)
	a.awaitCapacity("7Gi")
}

func TestDriverThatExpandsOnlyOnTheNode(t *testing.T) {
	w := newWorld(t, "--enable-resize")
	w.class()
	a := w.node("a", "10Gi", configured(func(c *driver.Config) { c.NoControllerExpansion, c.NodeExpansionRequired = true, true }))
	name := w.bind("data", a)
	w.resize("data", "2Gi")
	w.awaitResizeState("data", corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimFileSystemResizePending)
	equal(w, "PV size, and calls", []any{w.getPV(name).Spec.Capacity.Storage().String(), len(a.expands())}, []any{"2Gi", 0})
}

func TestFailedExpansionCanBeLowered(t *testing.T) {
	w := newWorld(t, "--enable-resize")
	w.since("1.32")
	w.class()
	a := w.node("a", "10Gi")
	w.bind("data", a)
	asks := func(size string) func(any) bool {
		return func(r any) bool {
			return r.(*csi.ControllerExpandVolumeRequest).GetCapacityRange().GetRequiredBytes() == bytesOf(size)
		}
	}
	a.driver.Inject("ControllerExpandVolume", driver.Fault{Code: codes.OutOfRange, Match: asks("9Gi")})
	w.resize("data", "9Gi")
	w.awaitResizeState("data", corev1.PersistentVolumeClaimControllerResizeInfeasible, corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimControllerResizeError)
	w.awaitEvent("data", "VolumeResizeFailed", "9Gi", "Lower the request")
	w.awaitExplained("pvc/data", "ResizeFailed")
	equal(w, "calls for an infeasible size", len(a.expands()), 1)
	w.resize("data", "2Gi")
	w.awaitSize("data", "2Gi")

	// After an uncertain error the volume may have grown, so its target stands.
	recovered := a.driver.Inject("ControllerExpandVolume", driver.Fault{Code: codes.Unavailable, Match: asks("8Gi")})
	w.resize("data", "8Gi")
	w.awaitEvent("data", "VolumeResizeFailed", "8Gi")
	w.resize("data", "3Gi")
	recovered()
	w.eventually("the volume to reach its target", func() bool { return a.driver.Volumes()[0].Bytes == bytesOf("8Gi") })
}

func TestResizeIsOffByDefault(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	w.bind("data", a)
	w.resize("data", "2Gi")
	w.awaitExplained("pvc/data", "ResizeOff", "--enable-resize")
	equal(w, "calls", len(a.expands()), 0)
}

// giveUpOnNode does what kubelet does when NodeExpandVolume finds a size infeasible.
func (w *world) giveUpOnNode(claim string) {
	w.awaitResizeState(claim, corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimFileSystemResizePending)
	patch := []byte(`{"status": {"allocatedResourceStatuses": {"storage": "NodeResizeInfeasible"}}}`)
	must(w.api.CoreV1().PersistentVolumeClaims(w.name).Patch(w.ctx, claim, types.MergePatchType, patch, metav1.PatchOptions{}, "status"))(w)
}

func TestInfeasibleNodeExpansionCanBeLowered(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		onlyOnNode bool
		want       string
	}{
		"before any space is allocated":  {onlyOnNode: true, want: "2Gi"},
		"but allocated space is charged": {want: "9Gi"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--enable-resize", "--retry-interval-max=2s")
			w.since("1.32")
			w.class()
			a := w.node("a", "10Gi", configured(func(d *driver.Config) { d.NoControllerExpansion, d.NodeExpansionRequired = c.onlyOnNode, true }))
			volume := w.bind("data", a)
			w.resize("data", "9Gi")
			w.awaitEvent("data", "FileSystemResizeRequired")
			w.resize("data", "2Gi")
			w.giveUpOnNode("data")
			w.awaitResizeState("data", corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimFileSystemResizePending)
			equal(w, "the PV's size, and what quota charges",
				[]string{w.getPV(volume).Spec.Capacity.Storage().String(), w.getClaim("data").Status.AllocatedResources.Storage().String()}, []string{c.want, c.want})
		})
	}
}

func TestFullPoolGetsAdviceThatWorks(t *testing.T) {
	w := newWorld(t, "--enable-resize", "--retry-interval-max=1s")
	w.class()
	a := w.node("a", "2Gi")
	w.bind("data", a)
	w.resize("data", "5Gi")
	w.awaitExplained("pvc/data", "ResizeFailed", "freeing space")
	a.driver.SetPool(driver.DefaultPool, bytesOf("10Gi"))
	w.awaitSize("data", "5Gi")
}
