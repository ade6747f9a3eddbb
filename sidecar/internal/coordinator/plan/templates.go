package plan

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedappsv1 "k8s.io/client-go/kubernetes/typed/apps/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// templates are the workloads of one namespace, which say what their pods will be.
type templates struct {
	statefulSets []appsv1.StatefulSet
	deployments  []appsv1.Deployment
}

func readTemplates(ctx context.Context, api typedappsv1.AppsV1Interface, namespace string) (*templates, error) {
	sets, err := api.StatefulSets(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list StatefulSets: %w", err)
	}
	deployments, err := api.Deployments(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list Deployments: %w", err)
	}
	return &templates{statefulSets: sets.Items, deployments: deployments.Items}, nil
}

// podsFor returns the pods that would mount a claim.
func (t *templates) podsFor(claim string) (pods []*Pod) {
	var objects []*corev1.Pod
	for _, set := range t.statefulSets {
		objects = append(objects, replicaFor(&set, claim))
	}
	for _, deployment := range t.deployments {
		objects = append(objects, imagine(deployment.Namespace, deployment.Name, deployment.Spec.Template))
	}
	for _, object := range objects {
		if model.Mounts(object, claim) {
			pod := podOf(object)
			pod.Absent = true
			pods = append(pods, pod)
		}
	}
	return pods
}

// replicaFor returns the replica that a claim's name suggests, or else the first.
func replicaFor(set *appsv1.StatefulSet, claim string) *corev1.Pod {
	ordinal, err := strconv.Atoi(claim[strings.LastIndex(claim, "-")+1:])
	if err != nil {
		ordinal = 0
	}
	pod := imagine(set.Namespace, fmt.Sprint(set.Name, "-", ordinal), set.Spec.Template)
	for _, template := range set.Spec.VolumeClaimTemplates {
		source := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: template.Name + "-" + pod.Name}
		pod.Spec.Volumes = append(slices.Clip(pod.Spec.Volumes), corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: source}})
	}
	return pod
}

func imagine(namespace, name string, template corev1.PodTemplateSpec) *corev1.Pod {
	meta := metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID("template of " + name), Labels: template.Labels}
	return &corev1.Pod{ObjectMeta: meta, Spec: template.Spec}
}
