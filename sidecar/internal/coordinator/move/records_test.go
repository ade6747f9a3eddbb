package move

import (
	"os"
	"strings"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
)

// The samples are as the release wrote them, one for each phase.
func TestRecordsOfVersion1AreFinishedOrUndone(t *testing.T) {
	for phase := range steps {
		sample, err := os.ReadFile("testdata/v1/" + string(phase) + ".json")
		if err != nil {
			t.Fatal(err)
		}
		status, err := decodeRecord("move-x", sample)
		if err != nil || damage(status) != nil {
			t.Fatalf("%s: %v, %v", phase, err, damage(status))
		}
		want := v1alpha1.Reverting
		if phase.Committed() {
			want = phase
		}
		volume := status.Try.Volumes[0]
		if status.Phase != want || volume.Claim.Name != "data" || volume.Original.Spec.CSI.VolumeHandle == "" {
			t.Errorf("%s is read as %s, with %+v", phase, status.Phase, volume)
		}
	}
}

func TestDamagedRecordsAreNotActedOn(t *testing.T) {
	for text, want := range map[string]string{
		`{"version": 3}`: "format 3",
		`{"version": 1, "phase": "Flying", "to": "b"}`:                                "unknown",
		`{"version": 1, "phase": "Switching", "to": "b", "volumes": [{"claim": {}}]}`: "incomplete",
		`{`: "JSON",
	} {
		status, err := decodeRecord("move-x", []byte(text))
		if err == nil {
			err = damage(status)
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", text, err)
		}
	}
}
