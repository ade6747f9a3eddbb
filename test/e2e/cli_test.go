package e2e

import (
	"errors"
	"os/exec"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func (w *world) exitCode(args ...string) int {
	_, err := w.command(args...)
	if exit, failed := errors.AsType[*exec.ExitError](err); failed {
		return exit.ExitCode()
	}
	return 0
}

func TestExplainTakesWorkloadsVolumesNodesAndSeveralNames(t *testing.T) {
	w := newWorld(t)
	w.class(allowing(w.readyLabel()))
	w.trackCapacity()
	a, bare := w.node("a", "3Gi"), w.bareNode("bare", "1Gi")
	w.statefulSet("db", 1, w.podSpec(""), w.newClaim("data", "2Gi"))
	w.awaitExplained("sts/db", "Bound", `"object": "pod/db-0"`)
	a.awaitCapacity("1Gi")
	w.statefulSet("db", 2, w.podSpec(""), w.newClaim("data", "2Gi"))
	w.awaitExplained("StatefulSet/db", "NoNodeFits", "1 of its 2 pods", `"object": "pod/db-1"`)

	w.apply(`---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: web, namespace: WORLD}, spec: {
  selector: {matchLabels: {app: web}}, template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: none}]}}}}`)
	w.awaitExplained("deploy/web", "NoPods") // This control plane runs no controller for it.
	spec := w.podSpec("absent")
	must(w.api.CoreV1().Pods(w.name).Create(w.ctx, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web-1", Labels: map[string]string{"app": "web"}}, Spec: spec}, metav1.CreateOptions{}))(w)
	w.awaitExplained("deployment.apps/web", "ClaimMissing")

	w.awaitExplained("pv/"+w.awaitBound("data-db-0").Name, "Bound", a.name)
	w.awaitExplained("node/"+a.name, "NodeReady", "1 volume")
	w.awaitExplained("no/"+bare.name, "NoSidecar")
	w.awaitOutput([]string{"explain", "pvc", "data-db-0", "data-db-1", "-o", "json"}, `"explanations"`, `"pvc/data-db-0"`, `"pvc/data-db-1"`)
	w.awaitOutput([]string{"explain", "pod/absent", "pod/db-0"}, "not found", "pod/db-0: ")

	failing := w.bind("failing", a)
	a.driver.Inject("DeleteVolume", driver.Fault{Code: codes.Internal})
	w.deleteClaim("failing")
	w.awaitExplained("pv/"+failing, "DeleteFailed", "injected fault")
	w.editPV(failing, retain)
	w.awaitExplained("pv/"+failing, "Retained")
	a.driver.Stop()
	w.awaitExplained("node/"+a.name, "NodeUnserved", "driver not answering")
}

func TestExitCodeTellsTroubleFromErrors(t *testing.T) {
	w := newWorld(t)
	w.class(allowing(w.readyLabel()))
	a := w.node("a", "1Gi")
	w.bind("fine", a)
	status := []string{"status", "--driver", " " + strings.ToUpper(w.driver), "--exit-code"}
	awaitEqual(w, "status when all is well", func() int { return w.exitCode(status...) }, 0)

	w.claim("stuck", "1Gi", on(a), cloneOf("absent"))
	awaitEqual(w, "status with a stuck claim", func() int { return w.exitCode(status...) }, 2)
	equal(w, "the exit codes", []int{
		w.exitCode(status[:3]...), w.exitCode("explain", "pvc/stuck"), w.exitCode("explain", "pvc/fine", "--exit-code"),
		w.exitCode("explain", "pvc/fine", "pvc/stuck", "--exit-code"), w.exitCode("explain", "pvc/absent", "--exit-code"),
	}, []int{0, 0, 0, 2, 1})
}

func TestNewUsersMistakesGetPlainMessages(t *testing.T) {
	w := newWorld(t)
	w.node("a", "1Gi")
	for _, command := range []string{"status", "cleanup", "adopt node/any"} {
		w.awaitOutput(append(strings.Fields(command), "--driver", "typo.example.com"), `no such driver as "typo.example.com"`, w.driver)
	}
	for args, says := range map[string]string{
		"status": "there is no kubeconfig", "explain pod/db": "there is no kubeconfig", "move pvc/data --kubeconfig /absent": "the kubeconfig /absent does not exist",
		"version": "csi-node-provisioner ",
	} {
		cmd := exec.CommandContext(w.ctx, cli, strings.Fields(args)...)
		cmd.Env = []string{"HOME=" + t.TempDir()}
		out, err := cmd.CombinedOutput()
		w.contains(string(out), says)
		equal(w, args+" succeeds", err == nil, args == "version")
	}
}
