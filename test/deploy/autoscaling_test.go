package deploy

import (
	"maps"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// awaitUnschedulable waits for the scheduler to turn a pod down for a reason.
func (s *site) awaitUnschedulable(name, reason string) {
	s.t.Helper()
	s.pod(func(pod *corev1.Pod) bool {
		return pod.Name == name && len(pod.Status.Conditions) > 0 && strings.Contains(pod.Status.Conditions[0].Message, reason)
	})
}

// TestTemplateCapacity stands the real scheduler in for Cluster Autoscaler's
// simulation, which runs the same filters on a node with the template label.
func TestTemplateCapacity(t *testing.T) {
	t.Parallel()
	s := newSite(t, "template")
	s.install("templateCapacity: {$site: 100Gi}")
	full := s.addNode("template-full")
	s.startCoordinator()
	sidecar := s.startSidecar(full)
	s.awaitLabel(full.name, readyPrefix+s.driver, "true")
	s.awaitCapacity(1, publishedBy(full.name))

	s.claim("big", "spec: {resources: {requests: {storage: 50Gi}}}")
	s.consume("big")
	s.awaitUnschedulable("big", "did not have enough free storage")

	sidecar.Kill()
	must(t, s.DeleteNode(t.Context(), full.name))
	s.awaitCapacity(0, publishedBy(full.name))
	s.awaitCapacity(1, func(storagev1.CSIStorageCapacity) bool { return true })

	must(t, s.AddNode(t.Context(), "template-new", map[string]string{
		"cluster-autoscaler.kubernetes.io/template-node": "true", readyPrefix + s.driver: "true",
	}))
	s.awaitClaim("big", "sent to the template", func(c *corev1.PersistentVolumeClaim) bool { return c.Annotations[selectedNode] == "template-new" })
}

// TestKarpenterNode boots a node with the label and the taint of the manual's NodePool.
func TestKarpenterNode(t *testing.T) {
	t.Parallel()
	s := newSite(t, "karpenter")
	s.install("daemonSet: {tolerations: []}")
	s.startCoordinator()
	s.claim("data", "")
	s.consume("data")

	template := decode[struct {
		Spec struct {
			Template struct {
				Metadata metav1.ObjectMeta
				Spec     struct {
					StartupTaints []corev1.Taint
				}
			}
		}
	}](t, strings.ReplaceAll(block(t, "autoscaling.md", "# nodepool.yaml"), "local.example.com", s.driver)).Spec.Template
	labels := map[string]string{siteLabel: s.name}
	maps.Copy(labels, template.Metadata.Labels)
	must(t, s.AddNode(t.Context(), "karpenter-new", labels, template.Spec.StartupTaints...))
	s.awaitLabel("karpenter-new", readyPrefix+s.driver, "true")
	s.claim("early", "")
	s.consume("early")
	s.awaitUnschedulable("early", "untolerated taint")

	n := s.startDriver("karpenter-new")
	s.startSidecar(n)
	s.bound("data", n)
	s.bound("early", n)
}

// TestEveryNodeVolumeOnANewNode boots a node that has only what its pool declares, and the taint for a managed Cluster Autoscaler.
func TestEveryNodeVolumeOnANewNode(t *testing.T) {
	t.Parallel()
	s := newSite(t, "newnode")
	s.install(strings.Replace(block(t, "autoscaling.md", "every-node-affinity"), "name: local-cache", "name: $site", 1) + "daemonSet: {tolerations: []}")
	s.startCoordinator()
	pool := map[string]string{siteLabel: s.name, "example.com/pool": "local-storage", readyPrefix + s.driver: "true"}
	must(t, s.AddNode(t.Context(), "newnode-old", pool))
	old := s.startDriver("newnode-old")
	s.startSidecar(old)
	s.claim("cache", `metadata: {annotations: {csi-node-provisioner.io/every-node: "true"}}`)
	pv, err := s.Client.CoreV1().PersistentVolumes().Get(t.Context(), s.bound("cache", old), metav1.GetOptions{})
	must(t, err)
	if !topology.Matcher(pv.Spec.NodeAffinity)("simulated", pool) || topology.Matcher(pv.Spec.NodeAffinity)("of another pool", nil) {
		t.Errorf("the affinity does not describe the pool: %v", pv.Spec.NodeAffinity)
	}

	must(t, s.AddNode(t.Context(), "newnode-new", pool, corev1.Taint{Key: "startup-taint.cluster-autoscaler.kubernetes.io/" + s.driver, Effect: corev1.TaintEffectNoSchedule}))
	n := s.startDriver("newnode-new")
	s.startSidecar(n)
	s.bound("cache", n)
	s.awaitNode(n.name, "untainted", func(n *corev1.Node) bool { return len(n.Spec.Taints) == 0 })
}
