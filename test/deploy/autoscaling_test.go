package deploy

import (
	"maps"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
				Spec     struct{ StartupTaints []corev1.Taint }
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
