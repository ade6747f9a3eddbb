package plan

import (
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
)

func TestWhichJobsSurviveAnEviction(t *testing.T) {
	ignore := batchv1.PodFailurePolicyRule{
		Action: batchv1.PodFailurePolicyActionIgnore, OnPodConditions: []batchv1.PodFailurePolicyOnPodConditionsPattern{{Type: corev1.DisruptionTarget}},
	}
	fail := batchv1.PodFailurePolicyRule{Action: batchv1.PodFailurePolicyActionFailJob}
	for name, c := range map[string]struct {
		limit, failed int32
		rules         []batchv1.PodFailurePolicyRule
		want          bool
	}{
		"no retries":                   {},
		"retries left":                 {limit: 2, failed: 1, want: true},
		"none left":                    {limit: 2, failed: 2},
		"disruptions are ignored":      {rules: []batchv1.PodFailurePolicyRule{ignore, fail}, want: true},
		"an exit code may fail it all": {limit: 6, rules: []batchv1.PodFailurePolicyRule{fail, ignore}},
	} {
		job := &batchv1.Job{
			Spec: batchv1.JobSpec{BackoffLimit: &c.limit, PodFailurePolicy: &batchv1.PodFailurePolicy{Rules: c.rules}}, Status: batchv1.JobStatus{Failed: c.failed},
		}
		if got := survivesEviction(job); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
