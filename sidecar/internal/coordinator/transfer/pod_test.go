package transfer

import (
	"strings"
	"testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestPodSettingsCannotTakeAMoverFromItsMove(t *testing.T) {
	settings, err := model.ParsePodSettings(`{"labels": {"team": "storage", "` + names.MovedBy + `": "other"}, "priorityClassName": "high"}`)
	if err != nil {
		t.Fatal(err)
	}
	movers := &Movers{Settings: Settings{Pod: settings}}
	pod := movers.pairFor(Job{Name: "move-x"}, Volume{}, Live).receiverPod()
	if pod.Labels["team"] != "storage" || pod.Labels[names.MovedBy] != "move-x" || pod.Spec.PriorityClassName != "high" {
		t.Errorf("the pod is %v", pod)
	}
	if pod.Spec.Containers[0].Resources.Requests.Cpu().IsZero() {
		t.Error("it requests no CPU, so a quota would refuse it")
	}
}

func TestMistakesInPodSettingsAreNamed(t *testing.T) {
	for text, want := range map[string]string{`{"label": {}}`: `"label"`, `{"labels": {"a b": "c"}}`: "a b"} {
		if _, err := model.ParsePodSettings(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", text, err)
		}
	}
}
