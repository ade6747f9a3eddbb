package journal

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

var states = []State{Creating, Publishing, Discarding, Copy}

// sample returns what testdata/v1 holds for a state. Those files stand for
// records on users' disks: never rewrite them.
func sample(state State) Record {
	name := "pvc-" + string(state)
	r := Record{
		Plan:  volume.Plan{Request: sampleRequest(name), PV: samplePV(name), Secret: &corev1.SecretReference{Namespace: "storage", Name: "login"}},
		State: state, Node: "a", Opened: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
		Source: &model.Source{Kind: model.FromClaim, Namespace: "shop", Name: "origin"},
	}
	if state != Creating {
		r.VolumeID, r.PV.Spec.CSI.VolumeHandle = "vol-1", "vol-1"
		r.PV.Spec.Capacity = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	}
	if state == Copy {
		r.Source, r.Request.VolumeContentSource = nil, nil
		r.PV.Annotations["csi-node-provisioner.io/every-node"] = "true"
	}
	return r
}

func sampleRequest(name string) *csi.CreateVolumeRequest {
	here := []*csi.Topology{{Segments: segmentOf("a")}}
	return &csi.CreateVolumeRequest{
		Name:          name,
		CapacityRange: &csi.CapacityRange{RequiredBytes: 1 << 30},
		VolumeCapabilities: []*csi.VolumeCapability{{
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: "xfs", MountFlags: []string{"noatime"}}},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		}},
		Parameters:                map[string]string{"pool": "<fast> & large"},
		MutableParameters:         map[string]string{"iops": "500"},
		VolumeContentSource:       &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: "vol-0"}}},
		AccessibilityRequirements: &csi.TopologyRequirement{Requisite: here, Preferred: here},
	}
}

func samplePV(name string) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:        name,
			Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": "example.com"},
			Finalizers:  []string{"external-provisioner.volume.kubernetes.io/finalizer"},
		},
		Spec: corev1.PersistentVolumeSpec{
			ClaimRef:                      &corev1.ObjectReference{Namespace: "shop", Name: "data", UID: "1234"},
			StorageClassName:              "fast",
			AccessModes:                   []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver:           "example.com",
				VolumeAttributes: map[string]string{"storage.kubernetes.io/csiProvisionerIdentity": "1-2-example.com-a"},
			}},
		},
	}
}

func readSample(t testing.TB, state State) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", "v1", "pvc-"+string(state)+recordSuffix))
	must(t, err)
	return data
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func diff(want, got any) string { return cmp.Diff(want, got, protocmp.Transform()) }

func TestVersion1SamplesOpen(t *testing.T) {
	for _, state := range states {
		got, _, err := decode(readSample(t, state))
		must(t, err)
		if d := diff(sample(state), got); d != "" {
			t.Errorf("%s (-want +got):\n%s", state, d)
		}
	}
}

func TestNoFlippedBitChangesARecord(t *testing.T) {
	want := sample(Publishing)
	data, err := encode(want, 0)
	must(t, err)
	for bit := range 8 * len(data) {
		data[bit/8] ^= 1 << (bit % 8)
		// A flip can be harmless, as in the case of a key outside the checksum.
		if got, _, err := decode(data); err == nil && diff(want, got) != "" {
			t.Errorf("flipping bit %d went unnoticed:\n%s", bit, diff(want, got))
		}
		data[bit/8] ^= 1 << (bit % 8)
	}
}

func TestRequestWithSecretsIsNotStored(t *testing.T) {
	r := sample(Creating)
	r.Request.Secrets = secret
	if data, err := encode(r, 0); err == nil {
		t.Errorf("it was encoded as %s", data)
	}
}

// FuzzDecode checks that whatever opens can be used, and stored again.
func FuzzDecode(f *testing.F) {
	for _, state := range states {
		data := readSample(f, state)
		var whole envelope
		must(f, json.Unmarshal(data, &whole))
		f.Add(data)
		f.Add([]byte(whole.Record))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		r, _, err := decode(data)
		if err != nil && !errors.Is(err, errNewer) {
			r, err = decodeV1(data) // No mutation would get past the checksum.
		}
		if err != nil {
			return
		}
		if _, err := r.Complete(&csi.Volume{VolumeId: "v", VolumeContext: map[string]string{"k": "v"}}, segmentOf("a")); err != nil {
			t.Log(err) // It may refuse the volume, but must not panic.
		}
		stored, err := encode(r, 0)
		must(t, err)
		again, _, err := decode(stored)
		must(t, err)
		if again.State != r.State || again.VolumeID != r.VolumeID || again.ClaimKey() != r.ClaimKey() || diff(r.Request, again.Request) != "" {
			t.Errorf("%s changed when it was stored again, to %s", data, stored)
		}
	})
}

// borrowing returns what testdata/v2 holds: the record of a move's target, which is asked for by its source's name.
func borrowing() Record {
	r := sample(Creating)
	r.Request.Name, r.PV.Annotations["status.csi-node-provisioner.io/stands-for"] = "pvc-original", "pvc-original"
	return r
}

func TestVersion2SampleOpens(t *testing.T) {
	stored, err := os.ReadFile(filepath.Join("testdata", "v2", "pvc-creating.json"))
	must(t, err)
	got, _, err := decode(stored)
	must(t, err)
	if d := diff(borrowing(), got); d != "" {
		t.Errorf("the sample (-want +got):\n%s", d)
	}
}
