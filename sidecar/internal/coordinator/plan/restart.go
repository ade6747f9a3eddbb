package plan

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
)

// WhyNotEvict says why an eviction would end a pod's work for good, or returns "". controller is empty for a pod that has none.
func (p *Planner) WhyNotEvict(ctx context.Context, namespace string, controller metav1.OwnerReference) (string, error) {
	switch group, _, _ := strings.Cut(controller.APIVersion, "/"); {
	case controller.Kind == "":
		return "it has no controller", nil
	case group == batchv1.GroupName && controller.Kind == "Job":
		return p.whyNotEvictFromJob(ctx, namespace, controller.Name)
	case group == "kubevirt.io" && controller.Kind == "VirtualMachineInstance":
		return p.whyNotEvictVM(ctx, namespace, controller.Name)
	}
	return "", nil
}

func (p *Planner) whyNotEvictFromJob(ctx context.Context, namespace, name string) (string, error) {
	job, err := p.API.BatchV1().Jobs(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return "its Job is gone", client.Failure(err, "read Job "+name)
	}
	return state.When(!survivesEviction(job), "its Job would fail"), nil
}

func survivesEviction(job *batchv1.Job) bool {
	if policy := job.Spec.PodFailurePolicy; policy != nil && len(policy.Rules) > 0 {
		// The first rule that matches decides, and one on exit codes may match an evicted pod.
		first := policy.Rules[0]
		return first.Action == batchv1.PodFailurePolicyActionIgnore &&
			slices.ContainsFunc(first.OnPodConditions, func(c batchv1.PodFailurePolicyOnPodConditionsPattern) bool { return c.Type == corev1.DisruptionTarget })
	}
	limit := cmp.Or(job.Spec.BackoffLimitPerIndex, job.Spec.BackoffLimit)
	return limit == nil || job.Status.Failed < *limit
}

// whyNotEvictVM reads the VirtualMachine of an instance, which has the same name.
func (p *Planner) whyNotEvictVM(ctx context.Context, namespace, name string) (string, error) {
	const staysOff = "nothing would start its VM again"
	request := p.API.CoreV1().RESTClient().Get().AbsPath("/apis/kubevirt.io/v1/namespaces", namespace, "virtualmachines", name)
	body, err := request.SetHeader("Accept", "application/json").DoRaw(ctx)
	if apierrors.IsForbidden(err) {
		return "we may not read its VirtualMachine, to see whether that would start again", nil
	}
	if err != nil {
		return staysOff, client.Failure(err, "read VirtualMachine "+name)
	}
	var vm struct {
		Spec struct {
			Running     bool   `json:"running"`
			RunStrategy string `json:"runStrategy"`
		} `json:"spec"`
	}
	if err := json.Unmarshal(body, &vm); err != nil {
		return "", fmt.Errorf("read VirtualMachine %s: %w", name, err)
	}
	// A VM that shuts down cleanly has not failed, so RerunOnFailure does not do.
	return state.When(!vm.Spec.Running && vm.Spec.RunStrategy != "Always", staysOff), nil
}
