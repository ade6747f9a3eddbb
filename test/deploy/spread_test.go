package deploy

import (
	"errors"
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

func TestCoordinatorsStayApartThroughUpgrades(t *testing.T) {
	t.Parallel()
	s := newSite(t, "apart")
	s.addNode("apart-a")
	s.addNode("apart-b")
	for revision := range 4 {
		s.install(fmt.Sprintf(`coordinator: {nodeSelector: {%s: $site}, podAnnotations: {revision: "%d"}}`, siteLabel, revision))
		if nodes := s.rollOutCoordinators(fmt.Sprint(revision)); nodes.Len() != 2 {
			t.Fatalf("revision %d runs on %v", revision, sets.List(nodes))
		}
	}
	kubectl(t, "", "wait", "--namespace", s.name, "poddisruptionbudget/apart-coordinator", "--for=jsonpath={.status.disruptionsAllowed}=1")
}

// rollOutCoordinators stands in for kubelet until only a revision's two pods are left, and returns their nodes.
func (s *site) rollOutCoordinators(revision string) (nodes sets.Set[string]) {
	ctx, pods := s.t.Context(), s.Client.CoreV1().Pods(s.name)
	ready := []byte(`{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}`)
	eventually(s.t, func() error {
		list, errs := pods.List(ctx, metav1.ListOptions{LabelSelector: "app.kubernetes.io/component=coordinator"})
		nodes = sets.New[string]()
		for _, pod := range list.Items {
			var err error
			if pod.DeletionTimestamp != nil {
				err = pods.Delete(ctx, pod.Name, *metav1.NewDeleteOptions(0))
			} else if pod.Spec.NodeName != "" {
				_, err = pods.Patch(ctx, pod.Name, types.StrategicMergePatchType, ready, metav1.PatchOptions{}, "status")
			}
			current := pod.Annotations["revision"] == revision && pod.Spec.NodeName != ""
			errs = errors.Join(errs, expect(err, current, "pod %s is old, or has no node", pod.Name))
			nodes.Insert(pod.Spec.NodeName)
		}
		return expect(errs, len(list.Items) == 2, "there are %d pods", len(list.Items))
	})
	return nodes
}
