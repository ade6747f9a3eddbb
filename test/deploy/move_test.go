package deploy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const moveValues = `
move: {enabled: true, image: ` + cluster.MoverImage + `}
storageClasses: [{name: $site, annotations: {csi-node-provisioner.io/move: allowed}}]
`

// TestMove moves a volume under the chart's accounts and policies, while sidecars may read every Secret.
func TestMove(t *testing.T) {
	t.Parallel()
	s := newSite(t, "move")
	s.install(moveValues + "secrets: {enabled: true, allNamespaces: true}")
	a, b := s.addNode("move-a"), s.addNode("move-b")
	s.startCoordinator()
	s.startSidecar(a)
	s.startSidecar(b)
	pv, receiver := s.beginMove(a, b)

	if receiver.Spec.PriorityClassName != "system-node-critical" || receiver.Spec.Containers[0].Resources.Requests.Cpu().IsZero() {
		t.Errorf("DiskPressure or a quota would keep this mover out: %v", receiver.Spec)
	}
	move := receiver.Labels[statusPrefix+"moved-by"]
	token := s.credentials(s.sidecarPod(b.name))
	s.requireKeyUnreadable(token, receiver, move)
	s.await(dynamic.NewForConfigOrDie(token), attempt{"create", volume(pv, "$driver", b.name, b.name), "", "making again"})

	s.finishMove(pv, a, b)
}

// TestMoveRightsOutlastMoves turns moves off with Helm, beside another release that has them on.
func TestMoveRightsOutlastMoves(t *testing.T) {
	t.Parallel()
	s := newSite(t, "turned-off")
	mayEndMoves := func(enabled string) bool {
		values := s.expand("driver.name=$driver,driver.container.image=driver,daemonSet.nodeSelector.site=nowhere,move.enabled=") + enabled
		s.helm("upgrade", "--install", s.name, chart, "--set", values)
		manifest := s.helm("get", "manifest", s.name)
		if strings.Contains(manifest, "kind: CustomResourceDefinition") {
			t.Error("the release has taken a CRD that is someone else's")
		}
		return strings.Contains(manifest, "volumemoves/status")
	}
	if got := []bool{mayEndMoves("true"), mayEndMoves("false"), mayEndMoves("false")}; !slices.Equal(got, []bool{true, true, false}) {
		t.Errorf("with moves on, just turned off, and off, the coordinator has its rights: %v", got)
	}
}

// beginMove binds the claim "data", and returns its PV and its move's receiver. With no kubelet yet, the move stays open.
func (s *site) beginMove(from, to *node) (pv string, receiver *corev1.Pod) {
	s.claim("data", on(from.name))
	pv = s.bound("data", from)
	s.patchClaim("data", `{"metadata": {"annotations": {"csi-node-provisioner.io/move-to": "`+to.name+`"}}}`)
	return pv, s.pod(func(pod *corev1.Pod) bool { return pod.Labels[statusPrefix+"moved-by"] != "" })
}

func (s *site) finishMove(pv string, from, to *node) {
	for _, n := range []*node{from, to} {
		kubelet, err := s.StartKubelet(s.t.Context(), cluster.KubeletOptions{Node: n.name, Volumes: func() ([]driver.Volume, error) { return n.driver.Volumes(), nil }})
		must(s.t, err)
		s.t.Cleanup(kubelet.Stop)
	}
	eventually(s.t, func() error { return expect(nil, from.volume(pv) == nil, "the source is still there") })
	s.remove("data", to)
}

// requireKeyUnreadable checks that the record's half of a move's key is in nothing of the move that the token can read.
func (s *site) requireKeyUnreadable(token *rest.Config, receiver *corev1.Pod, move string) {
	ctx, api := s.t.Context(), kubernetes.NewForConfigOrDie(token).CoreV1()
	record, err := s.Client.CoreV1().ConfigMaps(s.name).Get(ctx, move+"-salt", metav1.GetOptions{})
	must(s.t, err)
	if _, err := api.ConfigMaps(s.name).Get(ctx, record.Name, metav1.GetOptions{}); !apierrors.IsForbidden(err) {
		s.t.Errorf("a sidecar's read of the record ends with %v", err)
	}
	secret, err := api.Secrets(s.name).Get(ctx, move, metav1.GetOptions{})
	must(s.t, err)
	readable := fmt.Sprintf("%s %v", secret.Data, receiver)
	if half := string(record.BinaryData[mover.RecordHalf]); strings.Contains(readable, half) {
		s.t.Error("the record has no half of the key that is its alone")
	}
}
