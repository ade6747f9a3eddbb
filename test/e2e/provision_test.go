package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// bothModes runs a test with a coordinator, and without one.
func bothModes(t *testing.T, test func(w *world)) {
	t.Parallel()
	t.Run("routed", func(t *testing.T) { test(newWorld(t)) })
	t.Run("unrouted", func(t *testing.T) { test(newWorld(t, "--routing=false", "--node-deployment-base-delay=1s")) })
}

func TestPodGetsItsVolumeAndGivesItBack(t *testing.T) {
	bothModes(t, func(w *world) {
		w.class()
		a, b := w.node("a", "10Gi"), w.node("b", "10Gi", flags("--coordinator=false", "-v=5"))
		name := w.claim("data", "2Gi")
		w.pod("db", "data", requires(a))
		w.awaitPodOn("db", a)

		volume := w.awaitBoundOn("data", a)
		equal(w, "PV name", volume.Name, name)
		equal(w, "affinity", volume.Spec.NodeAffinity, affinityTo(a))
		equal(w, "size", volume.Spec.Capacity.Storage().String(), "2Gi")
		equal(w, "our finalizer is set", slices.Contains(volume.Finalizers, volumeFinalizer), true)
		w.awaitEvent("data", "Provisioning")
		w.awaitEvent("data", "ProvisioningSucceeded", name)

		w.deletePod("db")
		w.deleteClaim("data")
		w.awaitNoPV(name)
		a.awaitVolumes(0)
		w.awaitMetric(a.sidecar, "controller_persistentvolumeclaim_provision_total", 1)
		w.awaitMetric(a.sidecar, "controller_persistentvolume_delete_total", 1)
		w.contains(must(a.sidecar.Get(w.ctx, "/metrics"))(w),
			"controller_persistentvolumeclaim_provision_duration_seconds", "controller_persistentvolume_delete_duration_seconds",
			`csi_sidecar_operations_seconds_count{driver_name="`+w.driver+`",grpc_status_code="OK",method_name="/csi.v1.Controller/CreateVolume"} 1`,
			"csistoragecapacities_desired_goal 1", "csistoragecapacities_desired_current 1", "csistoragecapacities_obsolete 0",
			`workqueue_depth{name="claims"} 0`, `workqueue_depth{name="volumes"} 0`, `workqueue_depth{name="unsavedpvs"}`, `workqueue_depth{name="csistoragecapacity"}`)

		// The other node has no part in any of it, even at the highest verbosity.
		equal(w, "driver calls on the other node", len(b.creates())+len(b.deletes()), 0)
		equal(w, "its requests", b.requestsAbout("/data")+b.requestsAbout(name)+b.requestsAbout(a.name), 0)
		equal(w, "its log names the claim", strings.Contains(b.sidecar.Log(), strings.TrimPrefix(name, "pvc-")) || strings.Contains(b.sidecar.Log(), w.name+"/data"), false)
		_, err := b.sidecar.Metric(w.ctx, "controller_persistentvolumeclaim_provision_failed_total", nil)
		equal(w, "it counts failures", err == nil, false)
	})
}

func TestOnlyTheOwnerTouchesAVolumeWithoutTopology(t *testing.T) {
	bothModes(t, func(w *world) {
		w.class()
		a, b := w.node("a", "10Gi", noTopology, stableIDs), w.node("b", "10Gi", noTopology, stableIDs, follower)
		name, old := w.bind("data", a), w.legacy("old", a)
		equal(w, "affinity", w.getPV(name).Spec.NodeAffinity, affinityToHostname(a))
		equal(w, "requirement", a.creates()[0].GetAccessibilityRequirements(), nil)

		// A wrong label must do no harm.
		w.editPV(name, func(v *pv) { v.Labels[routeLabel] = b.name })
		w.deleteClaim("data")
		w.deleteClaim("old")
		w.awaitNoPV(name)
		w.awaitNoPV(old)
		a.awaitVolumes(0)
		equal(w, "deletes on the other node", len(b.deletes())+len(b.writes("persistentvolumes")), 0)
	})
}

func TestFullNodeReleasesAClaimAndSaysNoMoreOfIt(t *testing.T) {
	w := newWorld(t)
	w.class()
	b, a := w.node("b", "10Gi"), w.node("a", "1Gi", follower)
	name := w.claim("data", "5Gi", on(a))
	w.awaitReleased("data")
	w.awaitEvent("data", "ProvisioningFailed", a.name, "ResourceExhausted", "released")
	activity := func() []int {
		return []int{len(a.creates()), a.requestsAbout("/data"), strings.Count(a.sidecar.Log(), "data"), strings.Count(a.sidecar.Log(), name[4:])}
	}
	before := activity()

	awaitCall, release := b.hold("CreateVolume", false)
	w.editClaim("data", on(b))
	awaitCall()
	for i := range 5 {
		w.editClaim("data", note("touched", fmt.Sprint(i)))
	}
	release()
	w.awaitBoundOn("data", b)
	w.throughout(aMoment, "the old node is silent", func() bool { return slices.Equal(activity(), before) })
	equal(w, "failures reported", w.timesSaid("data", "ProvisioningFailed"), 1)
}

func TestNodeLabelsChooseNodesButNeverReachTheDriver(t *testing.T) {
	w := newWorld(t)
	w.class(allowing(w.readyLabel(), "ssd"))
	a, slow := w.node("a", "10Gi", labelled("ssd", "true")), w.node("slow", "10Gi")
	driverless := w.bareNode("driverless", "10Gi", labelled("ssd", "true"))
	w.claim("first", "1Gi")
	w.pod("db", "first", prefers(driverless))
	w.awaitPodOn("db", a)

	first := w.awaitBoundOn("first", a)
	here := []*csi.Topology{{Segments: a.config.Topology}}
	equal(w, "requirement", a.creates()[0].GetAccessibilityRequirements(), &csi.TopologyRequirement{Requisite: here, Preferred: here})
	equal(w, "affinity", first.Spec.NodeAffinity, affinityTo(a))

	// A node that the class does not allow hands the claim back.
	w.claim("misplaced", "1Gi", on(slow))
	w.awaitReleased("misplaced")
	w.awaitEvent("misplaced", "ProvisioningFailed", "allowedTopologies")
	equal(w, "creates on that node", len(slow.creates()), 0)

	// Losing the label changes nothing for volumes, old or new.
	a.edit(func(n *corev1.Node) { delete(n.Labels, w.readyLabel()) })
	a.awaitLabel(w.readyLabel(), true)
	w.bind("second", a)
	w.deletePod("db")
	w.deleteClaim("first")
	w.awaitNoPV(first.Name)
	a.awaitVolumes(1)
}

func TestLongestNodeName(t *testing.T) {
	w := newWorld(t)
	w.class(allowing(w.readyLabel()))
	w.trackCapacity()
	part := strings.Repeat("n", 50)
	a := w.node(strings.Repeat(part+".", 5)[:252-len(w.name)], "10Gi")
	equal(w, "length", len(a.name), 253)
	name := w.claim("data", "1Gi")
	w.pod("db", "data")
	w.awaitPodOn("db", a)
	w.deletePod("db")
	w.deleteClaim("data")
	w.awaitNoPV(name)
	a.awaitVolumes(0)
}

func TestRequestAndPVCarryWhatTheClassAndClaimAsk(t *testing.T) {
	w := newWorld(t, "--extra-create-metadata", "--volume-name-prefix=disk", "--volume-name-uuid-length=12", "--default-fstype=ext4", "--controller-publish-readonly", "-v=5")
	const password = "hunter2-hunter2"
	w.secret("key-blue", password)
	w.class(func(c *class) { c.MountOptions = []string{"noatime"} }, parameters(map[string]string{
		"speed":                     "high",
		"csi.storage.k8s.io/fstype": "xfs",
		"csi.storage.k8s.io/provisioner-secret-name":      "key-${pvc.annotations['team']}",
		"csi.storage.k8s.io/provisioner-secret-namespace": "${pvc.namespace}",
		"csi.storage.k8s.io/secret-name":                  "${pvc.name}",
		"csi.storage.k8s.io/secret-namespace":             "vault",
	}))
	w.since("1.34")
	w.apply("{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: WORLD}, driverName: DRIVER, parameters: {iops: '500'}}")
	a := w.node("a", "10Gi", needsPassword(password))

	uid := w.claim("data", "1Gi", on(a), note("team", "blue"), func(c *pvc) {
		c.Spec.AccessModes, c.Spec.VolumeAttributesClassName = []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany}, new(w.name)
	})[4:]
	volume := w.awaitBoundOn("data", a)
	name, here := "disk-"+strings.ReplaceAll(uid, "-", "")[:12], []*csi.Topology{{Segments: a.config.Topology}}
	equal(w, "request", a.creates(), []*csi.CreateVolumeRequest{{
		Name:          name,
		CapacityRange: &csi.CapacityRange{RequiredBytes: 1 << 30},
		VolumeCapabilities: []*csi.VolumeCapability{{
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: "xfs", MountFlags: []string{"noatime"}}},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY},
		}},
		Parameters: map[string]string{
			"speed": "high", "csi.storage.k8s.io/pvc/name": "data", "csi.storage.k8s.io/pvc/namespace": w.name, "csi.storage.k8s.io/pv/name": name,
		},
		MutableParameters:         map[string]string{"iops": "500"},
		Secrets:                   map[string]string{"password": password},
		AccessibilityRequirements: &csi.TopologyRequirement{Requisite: here, Preferred: here},
	}})
	fallback, source := &corev1.SecretReference{Name: "data", Namespace: "vault"}, volume.Spec.CSI
	equal(w, "source", source, &corev1.CSIPersistentVolumeSource{
		Driver: w.driver, VolumeHandle: source.VolumeHandle, VolumeAttributes: source.VolumeAttributes, FSType: "xfs", ReadOnly: true,
		ControllerPublishSecretRef: fallback, NodeStageSecretRef: fallback, NodePublishSecretRef: fallback, ControllerExpandSecretRef: fallback, NodeExpandSecretRef: fallback,
	})
	equal(w, "annotations", volume.Annotations, map[string]string{
		"pv.kubernetes.io/provisioned-by":                            w.driver,
		"volume.kubernetes.io/provisioner-deletion-secret-name":      "key-blue",
		"volume.kubernetes.io/provisioner-deletion-secret-namespace": w.name,
		"volume.kubernetes.io/controller-modify-secret-name":         "data",
		"volume.kubernetes.io/controller-modify-secret-namespace":    "vault",
	})
	equal(w, "options and class", []any{volume.Spec.MountOptions, *volume.Spec.VolumeAttributesClassName}, []any{[]string{"noatime"}, w.name})

	w.claim("raw", "1Gi", on(a), note("team", "blue"), func(c *pvc) { c.Spec.VolumeMode = new(corev1.PersistentVolumeBlock) })
	equal(w, "file system of a block volume", w.awaitBoundOn("raw", a).Spec.CSI.FSType, "")
	equal(w, "block capability", a.creates()[1].GetVolumeCapabilities()[0].GetBlock() != nil, true)

	// The PV remembers its secret when the class is gone.
	w.check(w.api.StorageV1().StorageClasses().Delete(w.ctx, w.name, metav1.DeleteOptions{}))
	w.deleteClaim("data")
	w.awaitNoPV(name)
	a.awaitVolumes(1)
	equal(w, "the log has the password", strings.Contains(a.sidecar.Log(), password), false)
}

func TestBadInputIsNamedInAnEvent(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	badClass := func(name string, values map[string]string) func(*pvc) {
		return inClass(w.namedClass(w.name+name, parameters(values)))
	}
	cases := map[string]struct {
		option       func(*pvc)
		reason, says string
	}{
		"parameter": {badClass("p", map[string]string{"csi.storage.k8s.io/fs-type": "xfs"}), "ProvisioningFailed", "unknown parameter csi.storage.k8s.io/fs-type"},
		"template":  {badClass("t", map[string]string{"csi.storage.k8s.io/secret-name": "${pvc.uid}", "csi.storage.k8s.io/secret-namespace": "x"}), "ProvisioningFailed", "${pvc.uid}"},
		"secret":    {badClass("s", map[string]string{"csi.storage.k8s.io/secret-name": "absent", "csi.storage.k8s.io/secret-namespace": "x"}), "ProvisioningFailed", "x/absent"},
		"selector":  {func(c *pvc) { c.Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"a": "b"}} }, "ProvisioningFailed", "selector"},
		"value":     {note(ours+"every-node", "yes"), "InvalidAnnotation", `"yes"`},
		"source":    {cloneOf("absent"), "WaitingForSource", "not found"},
	}
	for name, c := range cases {
		w.claim(name, "1Gi", on(a), c.option)
	}
	for name, c := range cases {
		w.awaitEvent(name, c.reason, c.says)
	}
	equal(w, "creates", len(a.creates()), 0)

	// An unknown key is worth a warning, but no reason to hold a claim up.
	w.bind("typo", a, note(ours+"grup", "x"))
	w.awaitEvent("typo", "InvalidAnnotation", ours+"grup")
	w.awaitEvent(w.namedClass(w.name+"n", classNote("on-node-loss", "remove")), "InvalidAnnotation", `"remove"`)
}

func TestBadRepliesAreUndoneAndRetried(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	w.bind("origin", a)
	for i, c := range []struct {
		says string
		edit func(*csi.Volume)
	}{
		{"were asked for", func(v *csi.Volume) { v.CapacityBytes = 1 }},
		{"without the requested content source", func(v *csi.Volume) { v.ContentSource = nil }},
		{"no volume ID", func(v *csi.Volume) { v.VolumeId = "" }},
		{"but this node is in", func(v *csi.Volume) {
			v.AccessibleTopology = []*csi.Topology{{Segments: map[string]string{w.topologyKey(): "elsewhere"}}}
		}},
	} {
		a.driver.Inject("CreateVolume", driver.Fault{Times: 1, Edit: func(reply any) { c.edit(reply.(*csi.CreateVolumeResponse).GetVolume()) }})
		name := fmt.Sprint("claim", i)
		w.bind(name, a, cloneOf("origin"))
		w.awaitEvent(name, "ProvisioningFailed", c.says)
		equal(w, "volumes", len(a.driver.Volumes()), i+2)
	}
}

func TestSidecarOutlivesItsDriver(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.bareNode("a", "10Gi")
	a.startSidecar(binary)
	w.eventually("the sidecar to say what it waits for", func() bool {
		body, _ := a.sidecar.Get(w.ctx, "/readyz")
		return strings.Contains(body, "waiting for the driver")
	})
	must(a.sidecar.Get(w.ctx, "/healthz"))(w)
	a.serve()
	a.register()
	old := w.bind("old", a)

	a.driver.Stop()
	a.awaitLabel(w.readyLabel(), false)
	w.claim("new", "1Gi", on(a))
	w.deleteClaim("old")
	a.serve()
	w.awaitBoundOn("new", a)
	w.awaitNoPV(old)
	a.awaitLabel(w.readyLabel(), true)

	// An upgrade of the driver can change what it is capable of.
	a.driver.Stop()
	a.config.NoClone = true
	a.driver = must(driver.New(a.config))(w)
	a.serve()
	w.claim("copy", "1Gi", on(a), cloneOf("new"))
	w.awaitEvent("copy", "ProvisioningFailed", "CLONE_VOLUME")
	_, exited := a.sidecar.ExitCode()
	equal(w, "the sidecar exited", exited, false)
}

func TestAbsentDriverHasItsClaimsReleased(t *testing.T) {
	bothModes(t, func(w *world) {
		w.class()
		a := w.node("a", "10Gi", flags("--rescue-grace=2s"))
		a.awaitCapacity("10Gi")
		a.driver.Stop()
		w.claim("data", "1Gi", on(a))
		w.awaitReleased("data")
		equal(w, "capacity at the release", a.capacities()[0].Capacity.Value(), 0)
		w.awaitEvent("data", "DriverUnavailable", a.name)
		a.serve()
		a.awaitCapacity("10Gi")
	})
}

func TestSIGTERMWithdrawsTheLabelAndDrains(t *testing.T) {
	w := newWorld(t, "--timeout=1m")
	w.class()
	a := w.node("a", "10Gi")
	a.awaitLabel(w.readyLabel(), true)
	awaitCall, release := a.hold("CreateVolume", true)
	w.claim("data", "1Gi", on(a))
	awaitCall()

	w.check(a.sidecar.Signal(syscall.SIGTERM))
	a.awaitLabel(w.readyLabel(), false)
	release()
	w.awaitBoundOn("data", a)
	w.eventually("a clean exit", func() bool {
		code, exited := a.sidecar.ExitCode()
		return exited && code == 0
	})
	equal(w, "open records", a.records(), nil)
	equal(w, "PV writes", a.writes("persistentvolumes")[0].Status, http.StatusCreated)
}

func TestBurstIsWorkedOnAtOnceAndEveryOutcomeIsTold(t *testing.T) {
	w := newWorld(t, "--timeout=1m")
	w.class()
	a := w.node("a", "10Gi")
	_, release := a.hold("CreateVolume", true)
	for i := range 8 {
		w.claim(fmt.Sprint("claim", i), "1Gi", on(a))
	}
	a.awaitVolumes(8)
	for i := range 8 {
		w.awaitEvent(fmt.Sprint("claim", i), "Provisioning") // The burst has passed, and there is no outcome to tell yet.
	}
	release()
	for i := range 8 {
		w.awaitEvent(fmt.Sprint("claim", i), "ProvisioningSucceeded")
	}
}

func TestRetriesNeverEndButKeepTheirPace(t *testing.T) {
	w := newWorld(t)
	w.class()
	eager := w.node("eager", "10Gi", flags("--retry-interval-start=1ms", "--retry-interval-max=5ms"))
	for _, method := range []string{"CreateVolume", "DeleteVolume"} {
		eager.driver.Inject(method, driver.Fault{Code: codes.Internal, Times: 20})
	}
	name := w.bind("stubborn", eager)
	w.deleteClaim("stubborn")
	w.awaitNoPV(name)
	w.awaitEvent(name, "VolumeFailedDelete", "Internal")
	// The library also counts an attempt that finds the PV already made.
	equal(w, "failed creates are counted", must(eager.sidecar.Metric(w.ctx, "controller_persistentvolumeclaim_provision_failed_total", nil))(w) >= 20, true)
	w.awaitMetric(eager.sidecar, "controller_persistentvolume_delete_failed_total", 20)

	// An invalid request rests for the longest interval, and no update cuts a delay short.
	for code, start := range map[codes.Code]string{codes.InvalidArgument: "1ms", codes.Internal: "1h"} {
		claim := strings.ToLower(code.String())
		n := w.node(claim, "10Gi", flags("--retry-interval-start="+start, "--retry-interval-max=1h"))
		n.driver.Inject("CreateVolume", driver.Fault{Code: code})
		volume := w.claim(claim, "1Gi", on(n))
		w.awaitEvent(claim, "ProvisioningFailed", code.String())
		calls := len(n.creates())
		for i := range 5 {
			w.editClaim(claim, note("touched", fmt.Sprint(i)))
		}

		// A later claim comes by the same watch, and goes through the same queues.
		w.claim(claim+"-sentinel", "1Gi", on(n))
		w.awaitEvent(claim+"-sentinel", "ProvisioningFailed", code.String())
		w.awaitDrained(n.sidecar, "claims", 0)
		own := slices.DeleteFunc(n.creates(), func(r *csi.CreateVolumeRequest) bool { return r.GetName() != volume })
		if len(own) > max(calls, 2) {
			w.Errorf("claim %s was tried %d times", claim, len(own))
		}
	}
}
