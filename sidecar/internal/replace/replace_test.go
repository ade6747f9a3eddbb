package replace

import (
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// The sample is as the release wrote it.
func TestRecordOfAnInterruptedAdoptionOpens(t *testing.T) {
	sample, err := os.ReadFile("testdata/pv.json")
	if err != nil {
		t.Fatal(err)
	}
	record := &corev1.ConfigMap{Data: map[string]string{"pv.json": string(sample)}, ObjectMeta: metav1.ObjectMeta{
		Namespace: "storage", Name: "any", Labels: map[string]string{"csi-node-provisioner.io/driver": "disk", "csi-node-provisioner.io/replacement": "new"},
	}}
	r := Replacer{Live: client.Live{API: fake.NewSimpleClientset(record).CoreV1()}, Namespace: "storage", Driver: "disk", Node: "new"}
	pvs, err := r.Unfinished(t.Context())
	if err != nil || len(pvs) != 1 {
		t.Fatalf("got %v, %v", pvs, err)
	}
	if pv := pvs[0]; pv.Spec.ClaimRef.Name != "data" || pv.Spec.CSI.VolumeHandle == "" || replaced(pv) == "" {
		t.Errorf("got %v", pv)
	}
}

func TestRepairLetsEveryResizeEnd(t *testing.T) {
	sized := func(size string) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
	}
	for name, c := range map[string]struct {
		resize       corev1.ClaimResourceStatus
		shown, after string
	}{
		"a larger volume shows":         {"", "1Gi", "2Gi"},
		"kubelet is still to grow it":   {corev1.PersistentVolumeClaimNodeResizePending, "1Gi", "1Gi"},
		"the same, after being Lost":    {corev1.PersistentVolumeClaimNodeResizePending, "2Gi", "1Gi"},
		"the node's sidecar is at work": {corev1.PersistentVolumeClaimControllerResizeInProgress, "1Gi", "1Gi"},
	} {
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{names.Replacing: "1Gi"}}}
		claim.Status.Capacity = sized(c.shown)
		claim.Status.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{corev1.ResourceStorage: c.resize}
		repair(claim, &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{Capacity: sized("2Gi")}})
		if got := claim.Status.Capacity.Storage().String(); got != c.after {
			t.Errorf("%s: the claim shows %s, want %s", name, got, c.after)
		}
	}
}
