package e2e

import (
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// driversFlags are the flags that real drivers give external-provisioner.
// SOCKET, NAMESPACE and ADDRESS stand for values that differ by installation.
var driversFlags = map[string]string{
	"csi-driver-host-path": "-v=5 --csi-address=SOCKET --feature-gates=Topology=true --enable-capacity --capacity-ownerref-level=0 --node-deployment=true --strict-topology=true --immediate-topology=false --worker-threads=5",
	"azure":                "--csi-address=SOCKET --node-deployment --http-endpoint=ADDRESS --retry-interval-start=1s --retry-interval-max=30s --worker-threads=100 --kube-api-qps=100 --kube-api-burst=200 --extra-create-metadata --feature-gates=Topology=true --strict-topology=true --enable-capacity --capacity-ownerref-level=0 --capacity-poll-interval=15s --v=2",
	"scylladb":             "--csi-address=SOCKET --v=2 --node-deployment --feature-gates=Topology=true --immediate-topology=false --enable-capacity --capacity-ownerref-level=0 --capacity-poll-interval=30s --default-fstype=xfs",
	"kubevirt":             "--v=5 --csi-address=SOCKET --feature-gates=Topology=true --enable-capacity=true --capacity-for-immediate-binding=true --extra-create-metadata=true --immediate-topology=false --strict-topology=true --node-deployment=true",
	"rawfile-localpv":      "--csi-address=SOCKET --feature-gates=Topology=true --strict-topology --immediate-topology=false --timeout=120s --enable-capacity=true --capacity-for-immediate-binding=true --capacity-ownerref-level=1 --node-deployment=true --extra-create-metadata=true",
	"csi-driver-lvm":       "-v=5 --csi-address=SOCKET --feature-gates=Topology=true --node-deployment --enable-capacity --strict-topology",
	"democratic-csi":       "--v=5 --leader-election --leader-election-namespace=NAMESPACE --timeout=90s --worker-threads=10 --extra-create-metadata --csi-address=SOCKET --leader-election=false --node-deployment=true --node-deployment-immediate-binding=true --feature-gates=Topology=true --strict-topology=true --enable-capacity=true --capacity-ownerref-level=1",
	"pmem-csi":             "-v=3 --csi-address=SOCKET --feature-gates=Topology=true --node-deployment=true --strict-topology=true --immediate-topology=false --timeout=5m --default-fstype=ext4 --worker-threads=5 --enable-capacity --metrics-address=ADDRESS",
	"old manifest":         "--csi-address=unix://SOCKET --logtostderr --feature-gates=Topology=True,HonorPVReclaimPolicy=true --enable-capacity --logging-format=json --kubeconfig=/overridden/by/the/environment",
}

// daemonPod makes the DaemonSet's pod that a sidecar on the node is to take for its own.
func (w *world) daemonPod(n *node) *corev1.Pod {
	w.apply(`{apiVersion: apps/v1, kind: DaemonSet, metadata: {namespace: WORLD, name: csi},
spec: {selector: {matchLabels: {app: csi}}, template: {metadata: {labels: {app: csi}}, spec: {containers: [{name: c, image: none}]}}}}`)
	set := must(w.api.AppsV1().DaemonSets(w.name).Get(w.ctx, "csi", metav1.GetOptions{}))(w)
	w.apply(`{apiVersion: v1, kind: Pod, spec: {nodeName: %s, containers: [{name: c, image: none}]},
metadata: {namespace: WORLD, name: %[1]s, ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: csi, uid: %s, controller: true}]}}`, n.name, set.UID)
	return must(w.api.CoreV1().Pods(w.name).Get(w.ctx, n.name, metav1.GetOptions{}))(w)
}

func TestRealDriversFlagsRunUnchanged(t *testing.T) {
	t.Parallel()
	for name, line := range driversFlags {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.class()
			a := w.bareNode("a", "10Gi")
			a.serve()
			a.register()
			pod := w.daemonPod(a)
			args := strings.Fields(strings.NewReplacer("SOCKET", a.socket, "NAMESPACE", w.name, "ADDRESS", must(w.control.FreeAddress())(w)).Replace(line))
			process := must(w.control.StartProcess(a.name, cluster.Command{Path: binary, Args: args, Env: []string{
				"NODE_NAME=" + a.name, "NAMESPACE=" + w.name, "POD_NAME=" + pod.Name, "KUBECONFIG=" + w.control.Kubeconfig,
			}}))(w)
			w.logs[a.name] = process

			w.bind("data", a)
			owner := pod.OwnerReferences[0].UID
			if strings.Contains(line, "level=0") {
				owner = pod.UID
			}
			equal(w, "owner of the capacity", a.awaitCapacity("9Gi").OwnerReferences[0].UID, owner)
			for _, obsolete := range []string{"--immediate-topology", "--logtostderr"} {
				equal(w, "notices of "+obsolete, strings.Count(process.Log(), `"`+obsolete+`"`), strings.Count(line, obsolete))
			}
		})
	}
}

func TestOldSpellingsOfAnnotationsAreRead(t *testing.T) {
	w := newWorld(t)
	w.class()
	a := w.node("a", "10Gi")
	old := []func(*pvc){
		func(c *pvc) { c.Spec.StorageClassName = nil },
		note("volume.beta.kubernetes.io/storage-class", w.name),
		note("volume.beta.kubernetes.io/storage-provisioner", w.driver),
	}
	w.claim("data", "1Gi", append(old, on(a))...)
	w.awaitBoundOn("data", a)
}

func TestMetricsPathIsTakenLiterally(t *testing.T) {
	w := newWorld(t, "--metrics-path=/{stats}")
	a := w.node("a", "10Gi")
	w.contains(must(a.sidecar.Get(w.ctx, "/{stats}"))(w), metric+"driver_ready 1")
	_, err := a.sidecar.Get(w.ctx, "/metrics")
	equal(w, "the usual path fails", err != nil, true)
}

func TestBadFlagsAreRefusedByName(t *testing.T) {
	w := newWorld(t)
	for args, says := range map[string]string{
		"--node-deployment=false":                             "--node-deployment=false is not supported",
		"--feature-gates=CrossNamespaceVolumeDataSource=true": "CrossNamespaceVolumeDataSource is not supported",
		"--feature-gates=Typo=true":                           "Typo",
		"--http-endpoint=:1 --metrics-address=:2":             "give only one",
		"--http-endpoint=nonsense":                            "--http-endpoint",
		"--worker-threads=0 --timeout=-1s":                    "--timeout is -1s",
		"--volume-name-prefix=../x":                           "--volume-name-prefix",
		"--volume-name-uuid-length=33":                        "from 1 to 32",
		"--enable-capacity":                                   "NAMESPACE",
		"coordinator":                                         "--driver",
		"stats":                                               "status",
	} {
		cmd := exec.CommandContext(w.ctx, binary, strings.Fields(args)...)
		cmd.Env = []string{"NODE_NAME=a", "KUBECONFIG=" + w.control.Kubeconfig}
		out, err := cmd.CombinedOutput()
		equal(w, args+" fails", err != nil, true)
		w.contains(string(out), says)
	}
	w.contains(string(must(exec.CommandContext(w.ctx, binary, "--version").Output())(w)), "csi-node-provisioner ")
}

// usePeerRBAC gives the world's sidecars only the permissions that external-provisioner asks for.
func (w *world) usePeerRBAC(leases string) {
	w.apply(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: WORLD}, rules: [
  {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]},
  {apiGroups: ["", snapshot.storage.k8s.io], resources: [persistentvolumeclaims, volumesnapshots], verbs: [get, list, watch, update]},
  {apiGroups: ["", storage.k8s.io], resources: [nodes, storageclasses, csinodes, volumeattachments], verbs: [get, list, watch]},
  {apiGroups: [""], resources: [events], verbs: [list, watch, create, update, patch]},
  {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: WORLD, namespace: WORLD}, rules: [
  {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [%s]},
  {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, create, update, patch, delete]},
  {apiGroups: ["", apps], resources: [pods, replicasets], verbs: [get]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: WORLD},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: WORLD}, subjects: [{kind: ServiceAccount, name: default, namespace: WORLD}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: WORLD, namespace: WORLD},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: WORLD}, subjects: [{kind: ServiceAccount, name: default, namespace: WORLD}]}`, leases)
	w.account = must(w.control.ServiceAccountConfig(w.ctx, w.name, "default", nil))(w)
	client := must(kubernetes.NewForConfig(w.account))(w)
	w.eventually("the roles to take effect", func() bool {
		_, err := client.StorageV1().CSIStorageCapacities(w.name).List(w.ctx, metav1.ListOptions{})
		return err == nil
	})
}

func TestExternalProvisionersRBACIsEnough(t *testing.T) {
	t.Parallel()
	for name, leases := range map[string]string{"with Leases": "get, watch, list, delete, update, create", "without": "list"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--node-deployment-base-delay=500ms")
			w.usePeerRBAC(leases)
			w.class()
			a := w.node("a", "10Gi")
			name := w.bind("data", a)
			w.claim("copy", "1Gi", cloneOf("data"), inClass(w.namedClass(w.name+"-now", immediate)))
			w.awaitBoundOn("copy", a)
			w.claim("huge", "50Gi", on(a))
			w.awaitReleased("huge")
			w.deleteClaim("data")
			w.awaitNoPV(name)
			a.awaitCapacity("9Gi")

			equal(w, "notices", strings.Count(a.sidecar.Log(), "off: node labels and the startup taint; to turn it on, allow patch on nodes"), 1)
			equal(w, "a request was forbidden", slices.ContainsFunc(a.proxy.Requests(), func(r cluster.Request) bool { return r.Status == http.StatusForbidden }), false)
			if leases == "list" {
				w.contains(a.sidecar.Log(), "routing; to turn it on, allow get, watch, create, update on leases")
			} else {
				w.awaitOutput([]string{"status", "--driver", w.driver}, "allow patch on nodes")
			}
		})
	}
}

// This needs external-provisioner, given by path in PEER_SIDECAR.
func TestEachSidecarDeletesTheOthersVolumes(t *testing.T) {
	peer := os.Getenv("PEER_SIDECAR")
	if peer == "" {
		t.Skip("PEER_SIDECAR is not set")
	}
	w := newWorld(t)
	w.usePeerRBAC("get, watch, list, delete, update, create")
	w.class()
	w.trackCapacity()
	upgraded, a := w.node("upgraded", "10Gi", flags("--rescue-grace=2s")), w.bareNode("a", "10Gi", flags("--capacity-poll-interval=1s"))
	a.serve()
	a.register()
	a.startSidecar(peer)

	// Half-way through a rolling upgrade, both kinds of node work.
	w.claim("theirs", "1Gi")
	w.pod("db", "theirs", requires(a))
	theirs := w.awaitBoundOn("theirs", a)
	w.bind("elsewhere", upgraded)
	capacity := a.awaitCapacity("9Gi")

	w.check(a.sidecar.Stop(w.ctx))
	a.startSidecar(binary)
	mine := w.getPV(w.bind("ours", a))
	equal(w, "capacity object", a.awaitCapacity("8Gi").UID, capacity.UID)
	w.deletePod("db")
	w.deleteClaim("theirs")
	w.awaitNoPV(theirs.Name)

	// The two made the same request, and the same PV.
	requests := a.creates()
	first, last := proto.CloneOf(requests[0]), requests[len(requests)-1]
	first.Name = last.GetName()
	equal(w, "request", last, first)
	theirs.Spec.ClaimRef, theirs.Spec.CSI.VolumeHandle, theirs.Spec.CSI.VolumeAttributes = mine.Spec.ClaimRef, mine.Spec.CSI.VolumeHandle, mine.Spec.CSI.VolumeAttributes
	equal(w, "PV", []any{mine.Spec, mine.Annotations, mine.Finalizers}, []any{theirs.Spec, theirs.Annotations, theirs.Finalizers})

	w.check(a.sidecar.Stop(w.ctx))
	a.startSidecar(peer)
	w.deleteClaim("ours")
	w.awaitNoPV(mine.Name)
	a.awaitVolumes(0)
}
