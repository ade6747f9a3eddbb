package e2e

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const (
	modifying   = corev1.PersistentVolumeClaimVolumeModifyingVolume
	modifyError = corev1.PersistentVolumeClaimVolumeModifyVolumeError
	inProgress  = corev1.PersistentVolumeClaimModifyVolumeInProgress
	infeasible  = corev1.PersistentVolumeClaimModifyVolumeInfeasible
)

// attributes adds a VolumeAttributesClass with one parameter, whose value is its name.
func (w *world) attributes(name, key string) {
	w.since("1.34")
	w.apply("---\n{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: WORLD-%s}, driverName: DRIVER, parameters: {%s: %[1]s}}", name, key)
}

func (w *world) modify(claim, attributes string) {
	w.editClaim(claim, func(c *pvc) { c.Spec.VolumeAttributesClassName = new(w.name + "-" + attributes) })
}

func (w *world) awaitModifyState(claim string, state corev1.PersistentVolumeClaimModifyVolumeStatus, conditions ...corev1.PersistentVolumeClaimConditionType) {
	w.Helper()
	awaitEqual(w, "the status and conditions of "+claim, func() []any {
		status := w.getClaim(claim).Status
		return []any{ptr.Deref(status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{}).Status, conditionsOf(status)}
	}, []any{state, slices.Sorted(slices.Values(conditions))})
}

func (w *world) awaitAttributes(claim, attributes string) {
	w.Helper()
	want := w.name + "-" + attributes
	w.eventually(claim+" to have "+want, func() bool {
		status := w.getClaim(claim).Status
		return ptr.Deref(status.CurrentVolumeAttributesClassName, "") == want && status.ModifyVolumeStatus == nil
	})
	equal(w, "the PV's class", w.awaitBound(claim).Spec.VolumeAttributesClassName, &want)
}

func (n *node) modifies() []*csi.ControllerModifyVolumeRequest {
	return driver.Calls[*csi.ControllerModifyVolumeRequest](n.driver)
}

func TestOnlyTheOwnerModifiesAVolume(t *testing.T) {
	bothModes(t, func(w *world) {
		w.secret("key", "open sesame")
		w.since("1.34")
		w.class(parameters(map[string]string{"csi.storage.k8s.io/controller-modify-secret-name": "key", "csi.storage.k8s.io/controller-modify-secret-namespace": w.name}))
		a, b := w.node("a", "10Gi", flags("--enable-modify")), w.node("b", "10Gi", flags("--enable-modify"))
		w.bind("data", a)
		w.legacy("old", a)

		w.modify("data", "fast")
		w.awaitModifyState("data", corev1.PersistentVolumeClaimModifyVolumePending)
		w.awaitExplained("pvc/data", "AttributesClassMissing")
		awaitCall, release := a.hold("ControllerModifyVolume", false)
		w.attributes("fast", "iops")
		awaitCall()
		w.awaitModifyState("data", inProgress, modifying)
		release()
		w.awaitAttributes("data", "fast")
		w.awaitModifyState("data", "")
		w.awaitEvent("data", "VolumeModifySuccessful")
		equal(w, "the request", []map[string]string{a.modifies()[0].GetSecrets(), a.modifies()[0].GetMutableParameters()},
			[]map[string]string{{"password": "open sesame"}, {"iops": "fast"}})

		w.modify("old", "fast")
		w.awaitAttributes("old", "fast")
		equal(w, "calls to the other node", len(b.modifies()), 0)
	})
}

func TestInfeasibleAttributesCanBeReplacedOrCalledOff(t *testing.T) {
	w := newWorld(t, "--enable-modify")
	w.class()
	w.attributes("wrong", "colour")
	w.attributes("fast", "iops")
	a := w.node("a", "10Gi")
	w.bind("data", a)

	w.modify("data", "wrong")
	w.awaitModifyState("data", infeasible, modifying, modifyError)
	w.awaitExplained("pvc/data", "ModifyFailed", "colour")
	equal(w, "calls", len(a.modifies()), 1)

	w.editClaim("data", func(c *pvc) { c.Spec.VolumeAttributesClassName = nil })
	w.awaitEvent("data", "VolumeModifyCanceled")
	w.awaitModifyState("data", infeasible, modifyError)

	w.apply("{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: WORLD-foreign}, driverName: other.example.com, parameters: {iops: high}}")
	w.modify("data", "foreign")
	w.awaitExplained("pvc/data", "ModifyFailed", "is for driver other.example.com")
	w.awaitModifyState("data", infeasible, modifying, modifyError)
	equal(w, "calls", len(a.modifies()), 1)

	w.modify("data", "fast")
	w.awaitAttributes("data", "fast")
	w.awaitModifyState("data", "")
}

func TestChangeInDoubtIsFinishedBeforeTheNext(t *testing.T) {
	w := newWorld(t, "--enable-modify")
	w.class()
	w.attributes("fast", "iops")
	w.attributes("wide", "throughput")
	a := w.node("a", "10Gi")
	w.bind("data", a)

	recovered := a.driver.Inject("ControllerModifyVolume", driver.Fault{Code: codes.Unavailable})
	w.modify("data", "fast")
	w.awaitEvent("data", "VolumeModifyFailed", "Still modifying")
	a.sidecar.Kill()
	w.modify("data", "wide")
	recovered()
	a.restartSidecar()
	w.awaitAttributes("data", "wide")
	equal(w, "the attributes", a.driver.Volumes()[0].MutableParameters, map[string]string{"iops": "fast", "throughput": "wide"})
}

func TestResizeAndModifyOfOneClaimBothFinish(t *testing.T) {
	w := newWorld(t, "--enable-modify", "--enable-resize")
	w.class()
	w.attributes("fast", "iops")
	a := w.node("a", "10Gi")
	w.bind("data", a)
	a.proxy.Intercept(cluster.Matcher(func(r *http.Request) bool { return strings.HasSuffix(r.URL.Path, "/status") }).First(3), cluster.Conflict)
	w.editClaim("data", func(c *pvc) {
		c.Spec.Resources.Requests, c.Spec.VolumeAttributesClassName = sized("2Gi"), new(w.name+"-fast")
	})
	w.awaitSize("data", "2Gi")
	w.awaitAttributes("data", "fast")
	w.awaitModifyState("data", "")
}

func TestModifyIsOffByDefault(t *testing.T) {
	bothModes(t, func(w *world) {
		w.class()
		w.attributes("fast", "iops")
		a := w.node("a", "10Gi")
		w.bind("data", a)
		w.modify("data", "fast")
		w.awaitEvent("data", "VolumeModifyFailed", "--enable-modify")
		w.awaitExplained("pvc/data", "ModifyOff")
		equal(w, "calls", len(a.modifies()), 0)
	})
}
