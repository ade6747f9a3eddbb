//go:build nodes

package nodes

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

func (l *lab) pods() typedcorev1.PodInterface {
	return l.Client.CoreV1().Pods(metav1.NamespaceDefault)
}

func (l *lab) claims() typedcorev1.PersistentVolumeClaimInterface {
	return l.Client.CoreV1().PersistentVolumeClaims(metav1.NamespaceDefault)
}

// newClaim asks for 1Gi of the ordinary class.
func newClaim(name string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: new("local"),
			AccessModes:      []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{
				Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
			},
		},
	}
}

func (l *lab) createClaim(t testing.TB, claim *corev1.PersistentVolumeClaim) {
	t.Helper()
	_, err := l.claims().Create(t.Context(), claim, metav1.CreateOptions{})
	check(t, err)
}

func named(node string) corev1.NodeSelectorTerm {
	return corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
		{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node}},
	}}
}

func requiring(node string) *corev1.NodeAffinity {
	return &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
		NodeSelectorTerms: []corev1.NodeSelectorTerm{named(node)},
	}}
}

// preferring outweighs the scheduler's other scores, so the pod goes elsewhere only if it must.
func preferring(node string) *corev1.NodeAffinity {
	return &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{
		{Weight: 100, Preference: named(node)},
	}}
}

// createPod creates an idle pod that has claim at /data.
func (l *lab) createPod(t testing.TB, name, claim string, where *corev1.NodeAffinity) {
	t.Helper()
	_, err := l.pods().Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PodSpec{
			Affinity:                      &corev1.Affinity{NodeAffinity: where},
			TerminationGracePeriodSeconds: new(int64(1)),
			Containers: []corev1.Container{{
				Name:            "main",
				Image:           "localhost/busybox:test",
				ImagePullPolicy: corev1.PullNever,
				VolumeMounts:    []corev1.VolumeMount{{Name: "data", MountPath: "/data"}},
			}},
			Volumes: []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
			}}},
		},
	}, metav1.CreateOptions{})
	check(t, err)
}

// awaitRunning passes over a pod of that name that is being deleted.
func (l *lab) awaitRunning(t testing.TB, name string) (pod *corev1.Pod) {
	t.Helper()
	eventually(t, "pod "+name+" runs", func() (err error) {
		pod, err = l.pods().Get(t.Context(), name, metav1.GetOptions{})
		if err == nil && (pod.Status.Phase != corev1.PodRunning || pod.DeletionTimestamp != nil) {
			return fmt.Errorf("it is %s on node %q, with deletion time %v", pod.Status.Phase, pod.Spec.NodeName, pod.DeletionTimestamp)
		}
		return err
	})
	return pod
}

func (l *lab) awaitRunningOn(t testing.TB, name, node string) {
	t.Helper()
	if got := l.awaitRunning(t, name).Spec.NodeName; got != node {
		t.Fatalf("Pod %s runs on %s, want %s", name, got, node)
	}
}

func (l *lab) awaitEvent(t testing.TB, claim, reason string) {
	t.Helper()
	eventually(t, "claim "+claim+" has the event "+reason, func() error {
		events, err := l.Client.CoreV1().Events(metav1.NamespaceDefault).List(t.Context(), metav1.ListOptions{
			FieldSelector: "involvedObject.kind=PersistentVolumeClaim,involvedObject.name=" + claim,
		})
		if err != nil {
			return err
		}
		var reasons []string
		for _, event := range events.Items {
			reasons = append(reasons, event.Reason)
		}
		if !slices.Contains(reasons, reason) {
			return fmt.Errorf("it has %v", reasons)
		}
		return nil
	})
}

// snapshot returns once a snapshot of the claim is ready.
func (l *lab) snapshot(t testing.TB, name, claim string) {
	t.Helper()
	check(t, l.Apply(t.Context(), fmt.Sprintf(`
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: %s}
spec: {volumeSnapshotClassName: local, source: {persistentVolumeClaimName: %s}}
`, name, claim)))
	_, err := l.kubectl("wait", "volumesnapshot/"+name, "--for=jsonpath={.status.readyToUse}=true", "--timeout", patience.String())
	check(t, err)
}
