//go:build nodes

package nodes

import (
	"fmt"
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// These harm no node, and so share a lab.
func TestHealthyCluster(t *testing.T) {
	l := startLab(t)
	t.Run("side by side", func(t *testing.T) { tellStories(t, l) })
	// This one stops the coordinators.
	t.Run("fenced volume is not mounted", func(t *testing.T) { fencedVolumeIsNotMounted(t, l) })
}

func tellStories(t *testing.T, l *lab) {
	for name, story := range map[string]func(testing.TB, *lab){
		"machine is confined":           machineIsConfined,
		"image knows its version":       imageKnowsItsVersion,
		"StatefulSet keeps its data":    statefulSetKeepsItsData,
		"clone follows its source":      cloneFollowsItsSource,
		"restore reads the old data":    restoreReadsTheOldData,
		"writing pod is moved and back": writingPodIsMovedAndBack,
		"block volume is moved":         blockVolumeIsMoved,
		"clone is moved to its pod":     cloneIsMovedToItsPod,
		"volume grows while in use":     volumeGrowsWhileInUse,
		"every node has its own copy":   everyNodeHasItsOwnCopy,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			story(t, l)
		})
	}
}

func imageKnowsItsVersion(t testing.TB, l *lab) {
	got := l.exec(t, releaseNamespace, l.releasePod(t, "coordinator", "node1"), "coordinator", "/csi-node-provisioner", "--version")
	if want := "csi-node-provisioner " + imageVersion; got != want {
		t.Errorf("The image says %q, want %q", got, want)
	}
}

func statefulSetKeepsItsData(t testing.TB, l *lab) {
	manifest, err := os.ReadFile("testdata/statefulset.yaml")
	check(t, err)
	check(t, l.Apply(t.Context(), string(manifest)))
	homes := map[string]string{}
	for _, pod := range []string{"db-0", "db-1"} {
		homes[pod] = l.awaitRunning(t, pod).Spec.NodeName
		l.write(t, pod, "rows of "+pod)
	}

	for pod := range homes {
		check(t, l.pods().Delete(t.Context(), pod, metav1.DeleteOptions{}))
	}

	for pod, home := range homes {
		l.awaitRunningOn(t, pod, home)
		l.wantData(t, pod, "rows of "+pod)
	}
}

func cloneFollowsItsSource(t testing.TB, l *lab) {
	l.createClaim(t, newClaim("source"))
	l.createPod(t, "source", "source", requiring("node2"))
	l.awaitRunningOn(t, "source", "node2")
	l.write(t, "source", "original")

	clone := newClaim("clone")
	clone.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "source"}
	l.createClaim(t, clone)
	l.createPod(t, "clone", "clone", preferring("node1"))

	l.awaitRunningOn(t, "clone", "node2")
	l.wantData(t, "clone", "original")
	l.write(t, "clone", "changed")
	l.wantData(t, "source", "original")
}

func restoreReadsTheOldData(t testing.TB, l *lab) {
	l.createClaim(t, newClaim("ledger"))
	l.createPod(t, "ledger", "ledger", requiring("node1"))
	l.awaitRunningOn(t, "ledger", "node1")
	l.write(t, "ledger", "monday")
	l.snapshot(t, "monday", "ledger")
	l.write(t, "ledger", "tuesday")

	restored := newClaim("restored")
	restored.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new("snapshot.storage.k8s.io"), Kind: "VolumeSnapshot", Name: "monday"}
	l.createClaim(t, restored)
	l.createPod(t, "restored", "restored", preferring("node2"))
	l.awaitRunningOn(t, "restored", "node1")
	l.wantData(t, "restored", "monday")
	l.wantData(t, "ledger", "tuesday")
}

// The driver leaves the last step to kubelet, so the claim's size shows that both acted.
func volumeGrowsWhileInUse(t testing.TB, l *lab) {
	l.createClaim(t, newClaim("growing"))
	l.createPod(t, "growing", "growing", requiring("node1"))
	l.awaitRunningOn(t, "growing", "node1")
	l.write(t, "growing", "written while small")

	patch := []byte(`{"spec":{"resources":{"requests":{"storage":"2Gi"}}}}`)
	_, err := l.claims().Patch(t.Context(), "growing", types.MergePatchType, patch, metav1.PatchOptions{})
	check(t, err)

	eventually(t, "the claim has 2Gi", func() error {
		claim, err := l.claims().Get(t.Context(), "growing", metav1.GetOptions{})
		if err == nil && (claim.Status.Capacity.Storage().String() != "2Gi" || len(claim.Status.AllocatedResourceStatuses) > 0) {
			return fmt.Errorf("its status is %v", &claim.Status)
		}
		return err
	})
	l.wantData(t, "growing", "written while small")
}

func everyNodeHasItsOwnCopy(t testing.TB, l *lab) {
	claim := newClaim("cache")
	claim.Annotations = map[string]string{"csi-node-provisioner.io/every-node": "true"}
	claim.Spec.StorageClassName = new("everywhere")
	claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
	l.createClaim(t, claim)
	for _, node := range nodeNames {
		l.createPod(t, "cache-"+node, "cache", requiring(node))
		l.awaitRunningOn(t, "cache-"+node, node)
		l.write(t, "cache-"+node, "cached on "+node)
	}
	for _, node := range nodeNames {
		l.wantData(t, "cache-"+node, "cached on "+node)
		if files := l.filesHolding(t, node, "cached on "+node); len(files) != 1 {
			t.Errorf("The driver on %s has the data in %v, want one file", node, files)
		}
		check(t, l.pods().Delete(t.Context(), "cache-"+node, metav1.DeleteOptions{}))
	}

	check(t, l.claims().Delete(t.Context(), "cache", metav1.DeleteOptions{}))
	for _, node := range nodeNames {
		l.awaitErased(t, node, "cached on "+node)
	}
}
