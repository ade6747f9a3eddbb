package e2e

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestReplicasThatRepelEachOtherGetANodeEach(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		sizes []string
		owned bool
	}{
		"an operator owns them, and each node has room for one": {[]string{"10Gi", "10Gi", "10Gi"}, true},
		"an operator owns them, and one node has room for all":  {[]string{"900Gi", "10Gi", "10Gi"}, true},
		"one node is by far the roomiest":                       {[]string{"900Gi", "10Gi", "10Gi"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.class(immediate)
			a, b, d := w.node("a", c.sizes[0]), w.node("b", c.sizes[1]), w.node("c", c.sizes[2])
			w.awaitMeasured(a, b, d)
			replica := func(name string) {
				w.pod(name, name, aloof)
				w.awaitUnschedulable(name)
				w.claim(name, "8Gi", map[bool]func(*pvc){true: w.ownedBy("Cluster"), false: func(*pvc) {}}[c.owned])
			}
			// One runs already, and two come together.
			replica("first")
			w.awaitScheduled("first")
			w.run("first")
			replica("second")
			replica("third")
			equal(w, "nodes", w.awaitScheduled("first", "second", "third"), []string{a.name, b.name, d.name})
		})
	}
}

func TestWorkspacesOfOneRunShareANode(t *testing.T) {
	w := newWorld(t)
	w.class(immediate)
	w.awaitMeasured(w.node("a", "10Gi"), w.node("b", "10Gi"))
	for _, name := range []string{"source", "cache"} {
		w.pod(name, name)
		w.claim(name, "3Gi", w.ownedBy("PipelineRun"))
	}
	equal(w, "distinct nodes", len(slices.Compact(w.awaitScheduled("source", "cache"))), 1)
}

func TestImmediateClaimFollowsItsPodsRequestsAndNodeName(t *testing.T) {
	w := newWorld(t)
	w.class(immediate)
	busy, idle := w.node("busy", "900Gi"), w.node("idle", "10Gi")
	w.awaitMeasured(busy, idle)
	w.pod("hog", "", cpus("10"), bypassing(busy))
	w.run("hog")
	w.pod("named", "named", bypassing(idle))
	w.pod("hungry", "hungry", cpus("10"))
	w.awaitUnschedulable("hungry")
	w.claim("hungry", "1Gi")
	w.claim("named", "1Gi")
	w.awaitPodOn("hungry", idle)
	w.awaitBoundOn("named", idle)
}

func TestDriverJudgesClaimsThatFitOnlyOneByOne(t *testing.T) {
	t.Parallel()
	for profile, thin := range map[string]bool{"kubevirt": true, "compliant": false} {
		t.Run(profile, func(t *testing.T) {
			w := newWorld(t)
			w.class(immediate)
			a := w.bareNode("a", "100Gi", like(profile))
			w.pod("db", "data logs")
			for _, name := range []string{"data", "logs", "disk", "scratch"} {
				w.claim(name, "60Gi", note(ours+"group", map[bool]string{true: "vm", false: "db"}[name == "disk" || name == "scratch"]))
				w.awaitHandedOver(name)
			}
			a.start()
			if thin {
				w.awaitPodOn("db", a)
				w.awaitBoundOn("scratch", a)
				return
			}
			for _, name := range []string{"data", "disk"} {
				w.awaitEvent(name, "NoNodeFits")
			}
			a.awaitVolumes(0)
			equal(w, "PVs written", len(a.writes("persistentvolumes")), 0)
		})
	}
}

func TestClaimThatCannotBeMadeHoldsNoSpace(t *testing.T) {
	w := newWorld(t)
	w.class(immediate)
	locked := w.namedClass(w.name+"-locked", immediate, parameters(map[string]string{
		"csi.storage.k8s.io/secret-name": "${pvc.name}", "csi.storage.k8s.io/secret-namespace": w.name,
	}))
	a := w.node("a", "20Gi")
	w.awaitMeasured(a)
	w.claim("picky", "11Gi", func(c *pvc) { c.Spec.Selector = &metav1.LabelSelector{} })
	w.awaitEvent("picky", "ProvisioningFailed", "selector")
	w.claim("plain", "10Gi")
	w.awaitBoundOn("plain", a)

	w.claim("keyless", "6Gi", inClass(locked))
	w.awaitEvent("keyless", "ProvisioningFailed", "secret")
	w.secret("keyed", "open sesame")
	w.claim("keyed", "6Gi", inClass(locked))
	w.awaitBoundOn("keyed", a)
}

func TestPinWrittenByHandHolds(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.node("a", "10Gi")
	b := w.node("b", "10Gi")
	for pod, option := range map[string]func(*corev1.PodSpec){"gated": gated, "hungry": cpus("99")} {
		w.pod(pod, pod+"-data "+pod+"-logs", option)
		w.claim(pod+"-logs", "1Gi")
		w.claim(pod+"-data", "1Gi", on(b))
	}
	w.awaitBoundOn("gated-data", b)
	w.awaitBoundOn("hungry-data", b)
}

func TestHelperIsCopiedOnlyWhereItsTargetsPodCanRun(t *testing.T) {
	w := newWorld(t, "--rescue-grace=10s")
	w.class()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("origin", a)
	for name, option := range map[string]func(*corev1.PodSpec){"bound": requires(b), "free": prefers(b)} {
		w.claim(name, "1Gi", populated)
		w.pod(name, name, option)
		w.awaitHandedOver(name)
		w.claim(name+"-helper", "1Gi", on(b), cloneOf("origin"), w.helperOf(name))
	}
	w.awaitEvent("bound-helper", "SourceUnreachable", "pod bound")
	w.awaitBoundOn("free-helper", a)
	awaitEqual(w, "the target's node, and volumes", func() []any { return []any{w.selected("free"), len(a.driver.Volumes())} }, []any{a.name, 2})
}

func TestTwoDriversPlaceAPodsClaimsOnOneNode(t *testing.T) {
	w := newWorld(t)
	other := *w
	other.driver = "other-" + w.driver
	w.class(immediate)
	theirs := other.namedClass(w.name+"-other", immediate)
	// Each driver's roomiest node is the other's smallest, and the third node has only one of them.
	for name, sizes := range map[string][2]string{"a": {"900Gi", "20Gi"}, "b": {"20Gi", "900Gi"}} {
		n := w.node(name, sizes[0])
		second := other.driverOn(name, sizes[1])
		second.start()
		second.awaitLabel(other.readyLabel(), true)
		w.awaitMeasured(n)
	}
	other.node("c", "9000Gi")
	var pods []string
	for i := range 4 {
		pods = append(pods, fmt.Sprint("db", i))
		w.pod(pods[i], fmt.Sprint("fast", i, " slow", i))
		w.awaitUnschedulable(pods[i])
		w.claim(fmt.Sprint("fast", i), "1Gi")
		w.claim(fmt.Sprint("slow", i), "1Gi", inClass(theirs))
	}
	w.awaitScheduled(pods...)
}
