package e2e

import (
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

func TestOnlyTheNodesThatNeedItAreHeld(t *testing.T) {
	w := newMoveWorld(t, blockerArgs...)
	w.class()
	w.namedClass(w.name+"-hold", classNote("on-drain", "HOLD"))
	w.namedClass(w.name+"-stay", classNote("on-drain", "stay"))
	_, err := w.kubectl("label", "namespace", w.name, "pod-security.kubernetes.io/enforce=restricted")
	w.check(err)
	cloud, own := w.node("cloud", "10Gi", managed), w.node("own", "10Gi")

	w.bind("ordinary-own", own)
	w.bind("staying-cloud", cloud, inClass(w.name+"-stay"))
	w.bind("holding-own", own, inClass(w.name+"-hold"))
	w.awaitHeld(own)
	w.bind("ordinary-cloud", cloud)
	w.deleteClaim("holding-own")
	w.awaitHeld(cloud)
	w.startDrain(own, func() {}).await()

	w.deletePod(w.idlePods("blocker")[0].Name)
	w.awaitHeld(cloud)
	w.check(w.leader.Stop(w.ctx))
	for _, n := range []*node{cloud, own} {
		w.check(n.sidecar.Stop(w.ctx))
	}
	w.awaitOutput([]string{"cleanup", "--driver", w.driver}, "poddisruptionbudget/")
	w.awaitHeld()
}

func TestHeldDrainSaysWhyAndPassesOnceItIsAllowed(t *testing.T) {
	w := newMoveWorld(t)
	w.withWebhook()
	w.class()
	a := w.node("a", "10Gi", managed)
	w.application("db", a, "data")
	w.statefulSet("web", 1, w.podSpec(""))
	w.awaitPodOn("web-0", a)
	w.awaitHeld(a)
	w.awaitWebhook(a, "db-0")
	pod := w.podUID("db-0")
	equal(w.world, "the refusal of an eviction that is no drain", w.evict("db-0", true), "")

	d := w.startDrain(a, func() {})
	w.awaitUnschedulable("web-0")
	w.awaitEvent(a.name, "DrainHeld", w.name+"/data", "move node/"+a.name, "drain=allowed")
	w.awaitOutput([]string{"explain", "node/" + a.name, "-o", "json"}, `"DrainHeld"`, `"stuck": true`, w.name+"/data")
	w.awaitOutput([]string{"status", "--driver", w.driver}, "cordoned, held", "Held drains")
	w.awaitMetric(w.leader, metric+"held_drains", 1)
	w.awaitWriting("data", a)
	equal(w.world, "the database's pod", w.podUID("db-0"), pod)

	// Without the coordinator, other pods can be evicted, and the blocker still cannot.
	w.leader.Kill()
	w.eventually("the drain to evict the database", func() bool { return w.nodeOfPod("db-0") == "" })
	w.contains(w.evict(w.idlePods("blocker")[0].Name, false), "disruption budget")
	equal(w.world, "the drain has ended", d.hasEnded(), false)

	w.check(w.leader.Restart())
	allow := w.advised("node/"+a.name, "kubectl annotate")
	w.shell(strings.Replace(allow, "=allowed", "=' Allowed'", 1))
	d.await()
}

func TestDrainReturnsWhenTheDataHasLeft(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ webhook, retained bool }{
		"with the webhook": {webhook: true}, "without it": {}, "under Retain": {webhook: true, retained: true},
	} {
		t.Run(name, func(t *testing.T) {
			w := newMoveWorld(t, blockerArgs...)
			options := []func(*class){movable, followsDrain}
			if c.retained {
				options = append(options, retained)
			}
			w.class(options...)
			a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
			w.application("db", a, "data logs")
			w.awaitHeld(a)
			if c.webhook {
				w.withWebhook()
				w.bind("unused", a)
				w.awaitWebhook(a, "db-0")
			}

			output := w.startDrain(a, a.switchOff).await()
			w.awaitWriting("data", b)
			w.awaitWriting("logs", b)
			w.awaitHeld(b)
			if c.webhook {
				w.awaitBoundOn("unused", b)
				w.contains(output, "is held for the volume of claim")
				awaitEqual(w.world, "the database's starts", func() int { return len(w.events("db-0", "Scheduled")) }, 2)
			}
			if !c.retained {
				equal(w.world, "the volumes left behind", len(a.driver.Volumes()), 0)
			}
		})
	}
}

func TestDrainerEvictsAPodThatAMoveWouldNot(t *testing.T) {
	w := newMoveWorld(t)
	w.withWebhook()
	w.class(movable, followsDrain)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", a)
	w.pod("bare", "data")
	w.awaitHeld(a)
	w.awaitWebhook(a, "bare")

	a.cordon(true)
	w.contains(w.evict("bare", false), "is held for")
	w.eventually("the eviction to pass", func() bool { return w.evict("bare", false) == "" })
	equal(w.world, "the copies by then", len(b.driver.Volumes()), 1)
	w.awaitEvent("data", "MoveSucceeded")
}

// This follows the manual's own command.
func TestManualsDrainStopsIfAClaimCannotMove(t *testing.T) {
	w := newMoveWorld(t)
	w.class()
	a, _ := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", a)
	manual := string(must(os.ReadFile("../../docs/drain.md"))(w.world))
	line := regexp.MustCompile(`(?m)^csi-node-provisioner move .*$`).FindString(manual)
	script := `csi-node-provisioner() { "$CLI" "$@"; }; kubectl() { echo drained; }; ` + line
	shell := exec.CommandContext(w.ctx, "bash", "-c", script)
	shell.Env = []string{"CLI=" + cli, "NODE=" + a.name, "KUBECONFIG=" + w.control.Kubeconfig}
	out, err := shell.CombinedOutput()
	w.contains(line+string(out), "kubectl drain", "Refused")
	equal(w.world, "it went on", err == nil || strings.Contains(string(out), "drained"), false)
}

func TestDrainWaitsForAMoveThatIsUnderWay(t *testing.T) {
	w := newMoveWorld(t, blockerArgs...)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	awaitStop, goOn := w.stopBefore("Evicting")
	w.ask("data", b.name)
	awaitStop()
	w.awaitHeld(a, b)

	d := w.startDrain(a, a.switchOff)
	w.awaitEvent(a.name, "DrainHeld", "the move of "+w.name+"/data")
	w.awaitUnschedulable("db-0")
	goOn()
	d.await()
	w.awaitWriting("data", b)
	w.awaitHeld()
}

func TestDrainThatIsGivenUpCallsItsMoveOff(t *testing.T) {
	w := newMoveWorld(t)
	w.withWebhook("--mover-bandwidth=64Ki")
	w.class(movable, followsDrain)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	a.write(w.application("db", a, "data")[0], strings.Repeat("x", 32<<20))
	w.awaitHeld(a)
	w.awaitWebhook(a, "db-0")
	pod := w.podUID("db-0")

	a.cordon(true)
	w.awaitEvent(a.name, "DrainHeld", "which a drain moves")
	equal(w.world, "the moves that a cordon starts", len(w.volumeMoves()), 0)

	d := w.startDrain(a, func() {})
	w.awaitPhase("data", "Copying")
	d.giveUp()
	a.cordon(false)
	w.awaitEvent("data", "MoveCanceled")
	w.awaitTidy(map[*node]int{a: 1, b: 0})
	w.awaitHeld(a)
	equal(w.world, "the database's pod", w.podUID("db-0"), pod)
	w.eventually("the mark of the drain to go", func() bool {
		return must(w.api.CoreV1().Nodes().Get(w.ctx, a.name, metav1.GetOptions{}))(w.world).Annotations[draining] == ""
	})
}

func TestVolumeWithNowhereToGoAsksForANode(t *testing.T) {
	w := newMoveWorld(t, append(blockerArgs, "--rescue-grace=6s")...)
	w.class(movable, followsDrain)
	a := w.node("a", "10Gi")
	w.node("leaving", "10Gi", tainted("karpenter.sh/disrupted"))
	w.bind("data", a)
	w.statefulSet("db", 1, w.podSpec("data", cpus("10")))
	w.awaitWriting("data", a)

	a.edit(func(n *corev1.Node) {
		n.Spec.Taints = []corev1.Taint{{Key: "ToBeDeletedByClusterAutoscaler", Effect: corev1.TaintEffectNoSchedule}}
	})
	w.eventually("a placeholder", func() bool { return len(w.idlePods("placeholder")) == 1 })
	placeholder := w.idlePods("placeholder")[0]
	w.awaitUnschedulable(placeholder.Name)
	equal(w.world, "the placeholder's CPUs", placeholder.Spec.Containers[0].Resources.Requests.Cpu().String(), "10")

	b := w.node("b", "10Gi")
	w.awaitHeld(b)
	w.awaitWriting("data", b)
	equal(w.world, "the placeholders", len(w.idlePods("placeholder")), 0)
}

func TestNodeWithoutItsBlockerIsNamed(t *testing.T) {
	w := newMoveWorld(t)
	w.class(followsDrain, classNote("on-full", "grow"))
	a := w.node("a", "10Gi")
	w.bind("data", a)
	w.awaitEvent(w.name, "InvalidAnnotation", "nothing is moved without")
	w.awaitOutput([]string{"status", "--driver", w.driver}, "At risk", "No blocker runs on node "+a.name, `"grow"`)
	w.awaitMetric(w.leader, metric+"unheld_nodes", 1)

	w.check(w.leader.Stop(w.ctx))
	w.leader, w.proxy = w.startCoordinator(blockerArgs...)
	w.awaitHeld(a)
	allow := w.proxy.Intercept(cluster.Writes("pods", http.MethodPost), cluster.Forbid)
	w.deletePod(w.idlePods("blocker")[0].Name)
	w.awaitEvent(a.name, "DrainNotHeld", "refused")
	allow()
	w.awaitHeld(a)
}

func TestVolumeThatCannotGrowMovesToWhereItCan(t *testing.T) {
	w := newMoveWorld(t, "--rescue-grace=6s")
	w.class(movable, classNote("on-full", "move"))
	resizing := flags("--enable-resize")
	a, _, large := w.node("a", "3Gi", resizing), w.node("small", "4Gi", resizing), w.node("large", "10Gi", resizing)
	w.application("db", a, "data")

	w.resize("data", "2Gi")
	w.awaitSize("data", "2Gi")
	equal(w.world, "the moves for a resize that fits", len(w.volumeMoves()), 0)

	w.resize("data", "60Gi")
	w.awaitEvent("data", "MoveRefused", "no room for it to grow", "no other node suits")
	large.driver.SetPool("default", bytesOf("100Gi"))
	large.restartSidecar()
	w.awaitSize("data", "60Gi")
	w.awaitWriting("data", large)
}

func TestVolumeFollowsAPodThatNoLongerFitsItsNode(t *testing.T) {
	w := newMoveWorld(t, "--rescue-grace=3s")
	w.class(movable, classNote("on-unschedulable", "move"))
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.application("db", a, "data")
	restartOn := func(n *node) {
		w.statefulSet("db", 1, w.podSpec("data", requires(n)))
		w.eventually("the new pod", func() bool {
			pod, err := w.api.CoreV1().Pods(w.name).Get(w.ctx, "db-0", metav1.GetOptions{})
			return err == nil && pod.Spec.NodeName == ""
		})
	}

	// A cordon is no reason, however long it lasts: the volume on the other node has had its minute and gone by then.
	cordoned := w.node("cordoned", "10Gi")
	w.application("waiting", cordoned, "waiting")
	cordoned.cordon(true)
	w.deletePod("waiting-0")
	w.awaitUnschedulable("waiting-0")

	restartOn(b)
	w.awaitEvent("data", "MoveSucceeded")
	w.awaitWriting("data", b)
	restartOn(a)
	w.awaitEvent("data", "MoveWaiting", "does not again before")
	equal(w.world, "a volume moved for a cordon", slices.ContainsFunc(w.volumeMoves(), func(m v1alpha1.VolumeMove) bool { return m.Spec.Claims[0] == "waiting" }), false)
}
