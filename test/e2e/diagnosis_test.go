package e2e

import (
	"os/exec"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// awaitVerdict waits until explain and status give the same exit code.
func (w *world) awaitVerdict(code int, targets ...string) {
	w.Helper()
	for _, target := range targets {
		awaitEqual(w, "the exit code of explain "+target, func() int { return w.exitCode("explain", target, "--exit-code") }, code)
	}
	if !w.poll(patience, func() bool { return w.exitCode("status", "--driver", w.driver, "--exit-code") == code }) {
		w.Fatalf("status never gave %d:\n%s", code, must(w.command("status", "--driver", w.driver))(w))
	}
}

// guardedMoveWorld has nothing for status to complain of.
func guardedMoveWorld(t *testing.T) (w *moveWorld, a, b *node) {
	w = newMoveWorld(t, "--rescue-grace=5s")
	w.class(allowing(w.readyLabel()), movable)
	return w, w.node("a", "10Gi"), w.node("b", "10Gi")
}

func TestAPodThatIsKeptDownShowsEverywhere(t *testing.T) {
	w, a, b := guardedMoveWorld(t)
	w.application("db", a, "data")
	all := []string{"pod/db-0", "sts/db", "pvc/data", "node/" + a.name}
	w.awaitVerdict(0, all...)

	keepDown := func() {
		a.cordon(true)
		w.deletePod("db-0")
		w.awaitExplained("pod/db-0", "PodCannotRunAtVolume", "cordoned")
		w.awaitMetric(w.leader, "csi_node_provisioner_pods_down", 1)
	}
	keepDown()
	w.awaitVerdict(2, all...)
	w.awaitEvent("db-0", "KeptDown", a.name)
	w.awaitOutput([]string{"status", "--driver", w.driver}, "Needs attention", "pod/db-0 in "+w.name, "ready, cordoned")
	w.shell(w.advised("pod/db-0", "kubectl uncordon"))
	w.awaitWriting("data", a)
	w.awaitMetric(w.leader, "csi_node_provisioner_pods_down", 0)

	keepDown()
	w.shell(w.advised("pod/db-0", "csi-node-provisioner move"))
	w.awaitWriting("data", b)
	w.awaitVerdict(0, all...)
}

func TestAFailedMountRaisesTheAlert(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	leader, _ := w.startCoordinator("--rescue-grace=3s")
	w.class(allowing(w.readyLabel()))
	a := w.node("a", "10Gi")
	w.bind("data", a)
	w.pod("db", "data")
	w.awaitPodOn("db", a)
	pod := must(w.api.CoreV1().Pods(w.name).Get(w.ctx, "db", metav1.GetOptions{}))(w)
	must(w.api.CoreV1().Events(w.name).Create(w.ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: "from-kubelet"},
		InvolvedObject: corev1.ObjectReference{Kind: "Pod", Namespace: w.name, Name: pod.Name, UID: pod.UID},
		Type:           corev1.EventTypeWarning, Reason: "FailedMount", Message: "bad superblock", LastTimestamp: metav1.Now(),
	}, metav1.CreateOptions{}))(w)
	w.awaitMetric(leader, metric+"pods_down", 1)
	w.awaitEvent("db", "KeptDown", "bad superblock")
	w.awaitVerdict(2, "pod/db")

	// What keeps it from starting now, such as its image, is no matter of storage.
	mounted := `{"status": {"conditions": [{"type": "PodReadyToStartContainers", "status": "True"}]}}`
	must(w.api.CoreV1().Pods(w.name).Patch(w.ctx, "db", types.StrategicMergePatchType, []byte(mounted), metav1.PatchOptions{}, "status"))(w)
	w.awaitMetric(leader, metric+"pods_down", 0)
	w.awaitVerdict(0, "pod/db")
}

func TestABudgetThatBlocksAMoveIsNamed(t *testing.T) {
	w, a, b := guardedMoveWorld(t)
	w.application("db", a, "data")
	w.protect("db")
	w.awaitOutput([]string{"move", "pvc/data", "--dry-run"}, "budget db", "delet")

	w.ask("data", b.name)
	w.awaitExplained("pvc/data", "MoveBlocked", "budget db")
	w.awaitVerdict(2, "pvc/data", "pod/db-0", "sts/db")
	w.awaitMetric(w.leader, "csi_node_provisioner_stuck_claims", 1)
	w.shell(w.advised("pvc/data", "kubectl cordon"))
	w.awaitPhase("data", "Done")
	w.awaitWriting("data", b)
	w.awaitVerdict(0, "pvc/data")
	w.awaitMetric(w.leader, "csi_node_provisioner_stuck_claims", 0)
}

func TestATenantLearnsWhatItMay(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	w.bind("well", a)
	a.driver.Inject("CreateVolume", driver.Fault{Code: codes.PermissionDenied})
	w.claim("refused", "1Gi", on(a))
	w.pod("db", "refused")
	w.apply(`---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: tenant, namespace: WORLD},
 rules: [{apiGroups: [""], resources: [pods, persistentvolumeclaims, events], verbs: [get, list]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: tenant, namespace: WORLD},
 roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tenant}, subjects: [{kind: ServiceAccount, name: tenant}]}`)
	must(w.api.CoreV1().ServiceAccounts(w.name).Create(w.ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "tenant"}}, metav1.CreateOptions{}))(w)
	kubeconfig := must(w.control.WriteKubeconfig(must(w.control.ServiceAccountConfig(w.ctx, w.name, "tenant", nil))(w)))(w)

	for target, says := range map[string]string{"pvc/well": "is bound", "pvc/refused": "PermissionDenied", "pod/db": "PermissionDenied"} {
		var out []byte
		if !w.poll(patience, func() bool {
			out, _ = exec.CommandContext(w.ctx, cli, "explain", target, "-n", w.name, "--kubeconfig", kubeconfig).CombinedOutput()
			return strings.Contains(string(out), says)
		}) {
			t.Fatalf("explain %s never said %q:\n%s", target, says, out)
		}
		w.contains(string(out), "Not read: the cluster's PVs")
	}
}

func TestAMoveSaysWhatWouldSurprise(t *testing.T) {
	w, a, b := guardedMoveWorld(t)
	w.application("db", a, "data", func(c *pvc) { c.Spec.AccessModes[0] = corev1.ReadWriteOncePod })
	w.snapshot("nightly", "data", a)
	w.contains(w.move("node/"+a.name), "leaves 1 snapshot behind")
	w.awaitEvent("data", "MoveStarted", "down for the whole copy")
	w.awaitWriting("data", b)
}
