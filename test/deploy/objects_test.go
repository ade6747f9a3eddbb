package deploy

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// The public names are spelled out, since a change to one must fail these tests.
const (
	selectedNode = "volume.kubernetes.io/selected-node"
	routeLabel   = "csi-node-provisioner.io/node"
	publisher    = "csi-node-provisioner.io/publisher"
	readyPrefix  = "ready.csi-node-provisioner.io/"
	classPrefix  = "class.csi-node-provisioner.io/"
	statusPrefix = "status.csi-node-provisioner.io/"
	taintPrefix  = "not-ready.csi-node-provisioner.io/"
)

var dryRun = []string{metav1.DryRunAll}

func route(node string) string {
	if len(node) <= 63 {
		return node
	}
	sum := sha256.Sum256([]byte(node))
	return fmt.Sprintf("%s_%x", strings.TrimRight(node[:46], ".-"), sum[:8])
}

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	must(t, yaml.Unmarshal([]byte(text), object))
	return object
}

// volume is a PV as the sidecar on creator makes it.
func volume(name, driver, creator, route string) string {
	return fmt.Sprintf(`
apiVersion: v1
kind: PersistentVolume
metadata:
  name: %[1]s
  labels: {%[5]s: %[4]q}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  claimRef: {namespace: default, name: %[1]s, uid: "1"}
  csi:
    driver: %[2]s
    volumeHandle: %[1]s
    volumeAttributes: {storage.kubernetes.io/csiProvisionerIdentity: 1700000000000-42-%[2]s-%[3]s}
`, name, driver, creator, route, routeLabel)
}

// claim creates a 1Gi claim of the main class. fields, in YAML, override its own.
func (s *site) claim(name, fields string) {
	s.t.Helper()
	pvc := decode[corev1.PersistentVolumeClaim](s.t, s.expand(
		"{metadata: {name: "+name+"}, spec: {storageClassName: $site, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}"))
	must(s.t, yaml.UnmarshalStrict([]byte(s.expand(fields)), pvc))
	_, err := s.Client.CoreV1().PersistentVolumeClaims(s.name).Create(s.t.Context(), pvc, metav1.CreateOptions{})
	must(s.t, err)
}

// on is the field of a claim that the scheduler has sent to a node.
func on(node string) string {
	return "metadata: {annotations: {" + selectedNode + ": " + node + "}}\n"
}

// consume creates a pod that uses a claim, and so has the scheduler choose a node.
func (s *site) consume(claim string) {
	s.t.Helper()
	s.apply(fmt.Sprintf(`
apiVersion: v1
kind: Pod
metadata: {name: %[1]s, namespace: $site}
spec:
  terminationGracePeriodSeconds: 0
  containers: [{name: app, image: app}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: %[1]s}}]
`, claim))
}

func (s *site) awaitClaim(name, state string, reached func(*corev1.PersistentVolumeClaim) bool) (pvc *corev1.PersistentVolumeClaim) {
	s.t.Helper()
	eventually(s.t, func() (err error) {
		pvc, err = s.Client.CoreV1().PersistentVolumeClaims(s.name).Get(s.t.Context(), name, metav1.GetOptions{})
		return expect(err, reached(pvc), "claim %s is not %s: %v %v", name, state, pvc.Annotations, pvc.Status)
	})
	return pvc
}

// bound waits for a claim to bind and for each node to hold its volume, and returns its PV's name.
func (s *site) bound(claim string, nodes ...*node) string {
	s.t.Helper()
	pv := s.awaitClaim(claim, "bound", func(c *corev1.PersistentVolumeClaim) bool { return c.Status.Phase == corev1.ClaimBound }).Spec.VolumeName
	for _, n := range nodes {
		eventually(s.t, func() error { return expect(nil, n.volume(pv) != nil, "node %s lacks the volume of %s", n.name, claim) })
	}
	return pv
}

func (s *site) released(claim string) {
	s.t.Helper()
	s.awaitClaim(claim, "released", func(c *corev1.PersistentVolumeClaim) bool {
		return c.Annotations[selectedNode] == "" && c.Labels[routeLabel] == ""
	})
}

// remove deletes a bound claim, and waits for its PV and its volumes to go.
func (s *site) remove(claim string, nodes ...*node) {
	s.t.Helper()
	pv := s.bound(claim, nodes...)
	must(s.t, s.Client.CoreV1().PersistentVolumeClaims(s.name).Delete(s.t.Context(), claim, metav1.DeleteOptions{}))
	s.awaitVolumeGone(pv)
	for _, n := range nodes {
		eventually(s.t, func() error { return expect(nil, n.volume(pv) == nil, "node %s still holds %s", n.name, pv) })
	}
}

func (s *site) awaitVolumeGone(pv string) {
	s.t.Helper()
	eventually(s.t, func() error {
		_, err := s.Client.CoreV1().PersistentVolumes().Get(s.t.Context(), pv, metav1.GetOptions{})
		return expect(nil, apierrors.IsNotFound(err), "PV %s is not gone: %v", pv, err)
	})
}

func (s *site) patchClaim(name, patch string) {
	s.t.Helper()
	_, err := s.Client.CoreV1().PersistentVolumeClaims(s.name).Patch(s.t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	must(s.t, err)
}

func (n *node) volume(name string) *driver.Volume {
	volumes := n.driver.Volumes()
	if i := slices.IndexFunc(volumes, func(v driver.Volume) bool { return v.Name == name }); i >= 0 {
		return &volumes[i]
	}
	return nil
}

func (s *site) awaitNode(name, state string, reached func(*corev1.Node) bool) {
	s.t.Helper()
	eventually(s.t, func() error {
		n, err := s.Client.CoreV1().Nodes().Get(s.t.Context(), name, metav1.GetOptions{})
		return expect(err, reached(n), "node %s is not %s: %v %v", name, state, n.Labels, n.Spec.Taints)
	})
}

func (s *site) awaitLabel(node, key, value string) {
	s.t.Helper()
	s.awaitNode(node, fmt.Sprintf("labelled %s=%q", key, value), func(n *corev1.Node) bool { return n.Labels[key] == value })
}

// awaitCapacity waits until so many of the site's capacity objects match, and returns them.
func (s *site) awaitCapacity(count int, match func(storagev1.CSIStorageCapacity) bool) (found []storagev1.CSIStorageCapacity) {
	s.t.Helper()
	eventually(s.t, func() error {
		list, err := s.Client.StorageV1().CSIStorageCapacities(s.name).List(s.t.Context(), metav1.ListOptions{})
		found = slices.DeleteFunc(list.Items, func(c storagev1.CSIStorageCapacity) bool { return !match(c) })
		return expect(err, len(found) == count, "%d capacity objects match, not %d", len(found), count)
	})
	return found
}

func publishedBy(node string) func(storagev1.CSIStorageCapacity) bool {
	return func(c storagev1.CSIStorageCapacity) bool { return c.Annotations[publisher] == node }
}

// awaitRetained waits until autoscalers are kept from a node.
func (s *site) awaitRetained(node string) {
	s.t.Helper()
	s.awaitNode(node, "retained", func(n *corev1.Node) bool { return n.Annotations["karpenter.sh/do-not-disrupt"] == "true" })
}
