package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

func TestReleaseEndsWithThePodPlaced(t *testing.T) {
	w := newWorld(t)
	w.class()
	a, b := w.node("a", "10Gi"), w.bareNode("b", "10Gi", tainted("draining"))
	var pods []string
	for i := range 5 {
		pods = append(pods, fmt.Sprint("db", i))
		w.claim(pods[i], "1Gi", on(b))
		w.pod(pods[i], pods[i])
		w.awaitUnschedulable(pods[i])
	}
	b.remove()
	for _, pod := range pods {
		w.awaitPodOn(pod, a)
	}
}

func TestPodThatFitsNowhereIsNudgedThreeTimesThroughOneClaim(t *testing.T) {
	w := newWorld(t)
	w.class()
	_, proxy := w.startCoordinator()
	b := w.bareNode("b", "10Gi", tainted("draining"))
	w.claim("data", "1Gi", on(b))
	w.claim("logs", "1Gi", on(b))
	w.pod("db", "data logs")
	w.awaitUnschedulable("db")
	b.remove()
	writes := func(claim string) int {
		return len(slices.DeleteFunc(proxy.Requests(), func(r cluster.Request) bool {
			return r.Method != http.MethodPatch || r.Status != http.StatusOK || !strings.HasSuffix(r.Path, "/"+claim)
		}))
	}
	w.eventually("a release and three nudges", func() bool { return writes("data") == 4 })
	w.throughout(aWhile, "that is all", func() bool { return writes("data") == 4 && writes("logs") == 1 })
}

func TestGroupIsPlacedOnceTheClaimThatFitsNowhereGoes(t *testing.T) {
	w := newWorld(t, "--heartbeat-interval=1h")
	w.class(immediate)
	a := w.node("a", "5Gi")
	w.awaitMeasured(a)
	w.claim("huge", "50Gi", note(ours+"group", "vm"))
	w.claim("small", "1Gi", note(ours+"group", "vm"))
	w.awaitEvent("small", "NoNodeFits")
	w.deleteClaim("huge")
	w.awaitBoundOn("small", a)
}

func TestPopulatorsTargetLeavesANodeWithItsHelper(t *testing.T) {
	w := newWorld(t)
	w.class()
	full, gone := w.node("full", "1Gi"), w.bareNode("gone", "10Gi")
	for name, n := range map[string]*node{"full": full, "gone": gone} {
		w.claim(name, "5Gi", on(n), populated)
		w.awaitHandedOver(name)
		w.claim(name+"-helper", "5Gi", on(n), w.helperOf(name))
	}
	gone.remove()
	for _, name := range []string{"full", "full-helper", "gone", "gone-helper"} {
		w.awaitReleased(name)
	}
}

func TestRestoreMovesWhenItsSnapshotIsLabelledLate(t *testing.T) {
	w := newWorld(t)
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	origin := w.bind("origin", a)
	w.snapshot("snap", "origin", a)
	w.deleteClaim("origin") // Otherwise the volume tells the snapshot's node.
	w.awaitNoPV(origin)
	w.labelContent("snap", nil)
	w.claim("restore", "1Gi", on(b), restoreOf("snap"))
	w.awaitEvent("restore", "ProvisioningFailed")
	w.labelContent("snap", a.name)
	w.awaitBoundOn("restore", a)
}

func TestExplainSaysWhyANamedPVDoesNotBind(t *testing.T) {
	w := newWorld(t)
	w.class(retained)
	a := w.node("a", "10Gi")
	released, taken := w.bind("old", a), w.bind("owner", a)
	w.deleteClaim("old")
	for claim, volume := range map[string]string{"heir": released, "rival": taken, "hopeful": w.name + "-absent"} {
		w.claim(claim, "1Gi", func(c *pvc) { c.Spec.VolumeName = volume })
	}
	w.awaitExplained("pvc/hopeful", "PVMissing", `"stuck": true`)
	w.awaitExplained("pvc/rival", "PVUnavailable", w.name+"/owner")
	w.awaitExplained("pvc/heir", "PVUnavailable", "Released")

	w.shell(w.advised("pvc/heir", "kubectl patch pv"))
	w.awaitBoundOn("heir", a)
}

func TestNoClaimWaitsInSilence(t *testing.T) {
	w := newWorld(t, "--rescue-grace=2s", "--timeout=10m", "--node-deployment-immediate-binding=false")
	w.class()
	a := w.node("a", "10Gi")
	a.hold("CreateVolume", false)
	w.claim("slow", "1Gi", on(a))
	w.claim("unchosen", "1Gi", inClass(w.namedClass(w.name+"-now", immediate)))
	w.claim("unpopulated", "1Gi", on(a), populated)
	w.claim("named", "1Gi", func(c *pvc) { c.Spec.VolumeName = w.name + "-absent" })
	for name, option := range map[string]func(*corev1.PodSpec){"unscheduled": cpus("99"), "bypassed": bypassing(a), "gated": gated} {
		w.claim(name, "1Gi")
		w.pod(name, name, option)
	}
	w.claim("podless", "1Gi")

	for claim, want := range map[string][2]string{
		"slow":        {"node " + a.name, "StillPending"},
		"unchosen":    {"a node to be chosen", "StillPending"},
		"unpopulated": {"populator", "StillPending"},
		"named":       {w.name + "-absent", "PVMissing"},
		"unscheduled": {"the scheduler", "NoNodeFits"},
		"bypassed":    {"nodeName", "PodHasNodeName"},
	} {
		w.awaitEvent(claim, "StillPending", want[0])
		w.awaitExplained("pvc/"+claim, want[1], `"stuck": true`)
	}
	for _, claim := range []string{"gated", "podless"} {
		w.awaitExplained("pvc/"+claim, "WaitingForPod", `"stuck": false`)
		equal(w, "warnings on "+claim, w.timesSaid(claim, "StillPending"), 0)
	}
}

func TestWithoutACoordinatorOnlyOurOwnClaimsAreWarnedOf(t *testing.T) {
	w := newWorld(t, "--routing=false", "--rescue-grace=1s", "--timeout=10m")
	w.class()
	a := w.node("a", "10Gi")
	a.hold("CreateVolume", false)
	theirs := w.namedClass(w.name+"-theirs", func(c *class) { c.Provisioner = "other.example.com" })
	w.claim("theirs", "1Gi", on(a), inClass(theirs), cloneOf("origin"))
	w.claim("slow", "1Gi", on(a))
	w.awaitEvent("slow", "StillPending", a.name)
	equal(w, "warnings on their claim", w.timesSaid("theirs", "ProvisioningFailed")+w.timesSaid("theirs", "StillPending"), 0)
}
