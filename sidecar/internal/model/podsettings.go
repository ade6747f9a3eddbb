package model

import (
	corev1 "k8s.io/api/core/v1"
	metav1validation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"sigs.k8s.io/yaml"
)

// PodSettings are the parts of our own pods that an admin may choose.
type PodSettings struct {
	Labels            map[string]string           `json:"labels"`
	Annotations       map[string]string           `json:"annotations"`
	PriorityClassName string                      `json:"priorityClassName"`
	Resources         corev1.ResourceRequirements `json:"resources"`
}

// ParsePodSettings reads JSON or YAML, which may be empty.
func ParsePodSettings(text string) (settings PodSettings, err error) {
	if err := yaml.UnmarshalStrict([]byte(text), &settings); err != nil {
		return settings, err
	}
	return settings, metav1validation.ValidateLabels(settings.Labels, field.NewPath("labels")).ToAggregate()
}

// ResourcesOr returns the admin's resources or else some requests, without which a quota would refuse the pod.
func (s PodSettings) ResourcesOr(requests corev1.ResourceList) corev1.ResourceRequirements {
	if s.Resources.Requests == nil && s.Resources.Limits == nil {
		return corev1.ResourceRequirements{Requests: requests}
	}
	return s.Resources
}
