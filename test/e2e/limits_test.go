package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestPodWithTooManyClaimsForAGangIsWarnedAndStillRuns(t *testing.T) {
	w := worldFor(t, "--kube-api-qps=200") // Alone, as it fills the PV controller's one queue.
	w.class()
	a := w.node("a", "200Gi")
	var volumes []corev1.Volume
	for i := range 130 {
		name := fmt.Sprintf("%03d-%s", i, strings.Repeat("x", 249))
		w.claim(name, "1Gi")
		volumes = append(volumes, corev1.Volume{Name: fmt.Sprint("disk", i), VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name},
		}})
	}
	w.pod("vm", "", func(spec *corev1.PodSpec) { spec.Volumes = volumes })
	w.awaitPodOn("vm", a)

	// Once some are bound, the rest may be few enough for a gang.
	for _, c := range must(w.api.CoreV1().PersistentVolumeClaims(w.name).List(w.ctx, metav1.ListOptions{}))(w).Items {
		if size := len(c.Annotations[ours+"gang"]); size > 32<<10 {
			w.Fatalf("a gang takes %d bytes", size)
		}
	}
	w.eventually("a warning", func() bool {
		warnings := must(w.api.CoreV1().Events(w.name).List(w.ctx, metav1.ListOptions{FieldSelector: "reason=TooManyClaims"}))(w).Items
		return len(warnings) > 0 && strings.Contains(warnings[0].Message, "130 claims")
	})
}

// A release would send the pod to the back of the scheduler's queue, so a large burst would never end.
func TestSchedulerWithABacklogGetsLongerToSelectAPodsOtherClaims(t *testing.T) {
	w := newWorld(t)
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	for i := range 200 {
		w.pod(fmt.Sprint("waiting", i), "absent", func(spec *corev1.PodSpec) { spec.SchedulerName = "behind" })
	}
	w.pod("db", "data logs", requires(b))
	w.claim("logs", "1Gi")
	w.eventually("the scheduler to have seen the pod", func() bool { return len(w.events("db", "FailedScheduling")) > 0 })
	w.claim("data", "1Gi", on(a))
	w.slowly(12*time.Second, "the first claim keeps its node", func() bool { return w.getClaim("data").Annotations[selectedNode] == a.name })
	w.editClaim("logs", on(a))
	w.awaitBoundOn("data", a)
	w.awaitBoundOn("logs", a)
}

func TestClaimThatAPolicyKeepsFromItsNodeSaysSo(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	w.apply(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: WORLD}, spec: {
  matchConstraints: {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: WORLD}},
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [persistentvolumeclaims]}]},
  validations: [{expression: "!has(object.metadata.labels)", message: labels are not allowed here}]}}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: WORLD}, spec: {policyName: WORLD, validationActions: [Deny]}}`)
	w.eventually("the policy to take effect", func() bool {
		labelled := w.newClaim("probe", "1Gi", func(c *pvc) { c.Labels = map[string]string{"any": "thing"} })
		_, err := w.api.CoreV1().PersistentVolumeClaims(w.name).Create(w.ctx, labelled, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err != nil
	})

	w.claim("data", "1Gi", on(a))
	w.awaitEvent("data", "RoutingRefused", "labels are not allowed here", routeLabel)
	w.check(w.api.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Delete(w.ctx, w.name, metav1.DeleteOptions{}))
	w.awaitBoundOn("data", a)
	equal(w, "warnings", w.timesSaid("data", "RoutingRefused"), 1)
}

func TestClaimWhoseShortNameIsTakenHoldsBackItsGangAndIsStillReleased(t *testing.T) {
	w := newWorld(t, "--volume-name-uuid-length=1", "--rescue-grace=2s")
	w.class()
	a := w.node("a", "10Gi", flags("--volume-name-prefix="+w.name))
	// draw makes a claim again and again, until the first digit of its UID suits.
	draw := func(claim string, suits func(digit byte) bool) byte {
		for {
			if digit := w.claim(claim, "1Gi")[len("pvc-")]; suits(digit) {
				return digit
			}
			w.deleteClaim(claim)
		}
	}
	taken := draw("owner", func(byte) bool { return true })
	draw("twin", func(digit byte) bool { return digit == taken })
	draw("mate", func(digit byte) bool { return digit != taken })
	w.editClaim("owner", on(a))
	w.awaitBoundOn("owner", a)

	w.pod("db", "mate twin")
	w.awaitEvent("twin", "ProvisioningFailed", "--volume-name-uuid-length")
	w.awaitEvent("mate", "ProvisioningFailed", "waiting for the volume of claim twin")
	equal(w, "PVs written", len(a.writes("persistentvolumes")), 1)

	a.driver.Stop()
	w.awaitEvent("twin", "DriverUnavailable", "released")
	w.awaitBoundOn("owner", a)
}
