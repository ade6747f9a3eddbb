package model

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	resourcehelpers "k8s.io/component-helpers/resource"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/utils/ptr"
)

// A Pod is a pod, with what decides where it can run.
type Pod struct {
	Namespace, Name string
	UID             types.UID
	Labels          labels.Set
	// Claims are the names of the claims that it mounts.
	Claims []string
	// Node is spec.nodeName, whether the scheduler set it or the pod's author.
	Node string

	Affinity    nodeaffinity.RequiredNodeAffinity
	Tolerations []corev1.Toleration
	// Requests include the pod itself, as one of the node's "pods".
	Requests corev1.ResourceList
	// AntiAffinity selects the pods that it must not run beside, Spread those
	// that it should not, and PodAffinity those that it must.
	AntiAffinity, Spread, PodAffinity []PodTerm
	Priority                          int32
	Preempts                          bool

	// Rules is nil unless the pod has some.
	Rules *Rules

	// Created is in Unix seconds. SchedulerSays why it has found no node, and Gate names the first scheduling gate.
	Created             int64
	SchedulerSays, Gate string
	// Pending pods have not started. Mounted ones have a sandbox, which kubelet makes only after it has mounted their volumes.
	Pending, Mounted bool
	// Terminating pods still take up room, but do not count for spreading.
	Terminating bool
	// Gated pods are not offered to the scheduler yet. Unschedulable ones it has tried, and set aside.
	Gated, Unschedulable bool
	// Replaceable pods belong to a StatefulSet, which recreates them and their claims.
	Replaceable bool
}

// PodOf reads a pod. It returns nil for one that mounts no claim or will never run again.
func PodOf(pod *corev1.Pod) *Pod {
	if len(claimsOf(pod)) == 0 || pod.DeletionTimestamp != nil || pod.Status.Phase == corev1.PodFailed {
		return nil
	}
	return AnyPodOf(pod)
}

// RunningPodOf reads a pod that takes up room on a node. It returns nil for any other.
func RunningPodOf(pod *corev1.Pod) *Pod {
	if pod.Spec.NodeName == "" || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return nil
	}
	return AnyPodOf(pod)
}

// AnyPodOf reads a pod, whatever its state.
func AnyPodOf(pod *corev1.Pod) *Pod {
	owner := metav1.GetControllerOfNoCopy(pod)
	p := &Pod{
		Namespace:   pod.Namespace,
		Name:        pod.Name,
		UID:         pod.UID,
		Labels:      pod.Labels,
		Claims:      claimsOf(pod),
		Node:        pod.Spec.NodeName,
		Affinity:    nodeaffinity.GetRequiredNodeAffinity(pod),
		Tolerations: pod.Spec.Tolerations,
		Requests:    resourcehelpers.PodRequests(pod, resourcehelpers.PodResourcesOptions{}),
		Priority:    ptr.Deref(pod.Spec.Priority, 0),
		Preempts:    ptr.Deref(pod.Spec.PreemptionPolicy, "") != corev1.PreemptNever && pod.Spec.NodeName == "",
		Terminating: pod.DeletionTimestamp != nil,
		Gated:       len(pod.Spec.SchedulingGates) > 0,
		Replaceable: owner != nil && owner.Kind == "StatefulSet",
		Created:     pod.CreationTimestamp.Unix(),
		Pending:     pod.Status.Phase == corev1.PodPending,
	}
	if p.Gated {
		p.Gate = pod.Spec.SchedulingGates[0].Name
	}
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodReadyToStartContainers {
			p.Mounted = c.Status == corev1.ConditionTrue
		}
		if c.Type == corev1.PodScheduled {
			p.Unschedulable = c.Reason == corev1.PodReasonUnschedulable
			p.SchedulerSays = intern(fmt.Sprintf("%.1000s", c.Message))
		}
	}
	p.Requests[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	p.readTerms(&pod.Spec)
	p.readRules(&pod.Spec)
	p.dropExcess(&pod.Spec)
	return p
}

func claimsOf(pod *corev1.Pod) (claims []string) {
	for i, volume := range pod.Spec.Volumes {
		switch {
		case volume.PersistentVolumeClaim != nil:
			claims = append(claims, volume.PersistentVolumeClaim.ClaimName)
		case volume.Ephemeral != nil:
			claims = append(claims, ephemeral.VolumeClaimName(pod, &pod.Spec.Volumes[i]))
		}
	}
	slices.Sort(claims)
	return slices.Compact(claims)
}

// ClaimKeysOf returns the keys of the claims that a pod mounts.
func ClaimKeysOf(pod *corev1.Pod) []string {
	return (&Pod{Namespace: pod.Namespace, Claims: claimsOf(pod)}).ClaimKeys()
}

// ClaimKeys returns the keys of the claims that the pod mounts.
func (p *Pod) ClaimKeys() []string {
	keys := make([]string, len(p.Claims))
	for i, name := range p.Claims {
		keys[i] = key(p.Namespace, name)
	}
	return keys
}

// Schedulable reports whether the pod is the scheduler's to place now.
func (p *Pod) Schedulable() bool { return p.Node == "" && !p.Gated }

// A PodTerm selects pods. It bears on the nodes that share a value of TopologyKey with one of them.
type PodTerm struct {
	TopologyKey string
	// Namespace is empty for all.
	Namespace string
	Selector  labels.Selector
}

// Matches reports whether the term selects a pod.
func (t PodTerm) Matches(pod *Pod) bool {
	return (t.Namespace == "" || t.Namespace == pod.Namespace) && t.Selector.Matches(pod.Labels)
}

// maxTerms bounds the work that one pod can cause. Further terms of a kind are left to the scheduler.
const maxTerms = 8

// maxSelector bounds the size of a term's selector, in bytes, in the same way.
const maxSelector = 4 << 10

// maxRules bounds the lists of a pod that are checked against every node.
const maxRules = 256

// dropExcess leaves a list that is too long to the scheduler, by taking it to allow every node.
func (p *Pod) dropExcess(spec *corev1.PodSpec) {
	rules := len(spec.NodeSelector)
	if spec.Affinity != nil && spec.Affinity.NodeAffinity != nil {
		for _, term := range ptr.Deref(spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution, corev1.NodeSelector{}).NodeSelectorTerms {
			for _, rule := range slices.Concat(term.MatchExpressions, term.MatchFields) {
				rules += 1 + len(rule.Values)/64 // Comparing a value costs far less than a rule does.
			}
		}
	}
	if rules > maxRules {
		p.Affinity = nodeaffinity.RequiredNodeAffinity{}
		p.cannotJudge("a node affinity of that size")
	}
	if len(p.Tolerations) > maxRules {
		p.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
		p.cannotJudge("that many tolerations")
	}
	if len(p.Requests) > maxRules {
		p.Requests = nil
		p.cannotJudge("that many resources")
	}
}

func (p *Pod) readTerms(spec *corev1.PodSpec) {
	affinity := ptr.Deref(spec.Affinity, corev1.Affinity{})
	anti := ptr.Deref(affinity.PodAntiAffinity, corev1.PodAntiAffinity{})
	for _, term := range anti.RequiredDuringSchedulingIgnoredDuringExecution {
		p.AntiAffinity = p.appendTerm(p.AntiAffinity, term)
	}
	for _, constraint := range spec.TopologySpreadConstraints {
		p.Spread = p.appendTerm(p.Spread, corev1.PodAffinityTerm{TopologyKey: constraint.TopologyKey, LabelSelector: constraint.LabelSelector})
	}
	for _, preferred := range anti.PreferredDuringSchedulingIgnoredDuringExecution {
		p.Spread = p.appendTerm(p.Spread, preferred.PodAffinityTerm)
	}
	for _, term := range ptr.Deref(affinity.PodAffinity, corev1.PodAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution {
		p.PodAffinity = p.appendTerm(p.PodAffinity, term)
	}
}

// appendTerm adds a term for each namespace. Namespaces that are selected by label are left to the scheduler.
func (p *Pod) appendTerm(terms []PodTerm, term corev1.PodAffinityTerm) []PodTerm {
	selector, err := metav1.LabelSelectorAsSelector(term.LabelSelector)
	if err != nil || term.LabelSelector == nil || term.LabelSelector.Size() > maxSelector {
		return terms
	}
	namespaces := term.Namespaces
	switch by := term.NamespaceSelector; {
	case by == nil && len(namespaces) == 0:
		namespaces = []string{p.Namespace}
	case by != nil && len(by.MatchLabels)+len(by.MatchExpressions) == 0:
		namespaces = []string{metav1.NamespaceAll}
	}
	for _, namespace := range namespaces[:min(len(namespaces), maxTerms-len(terms))] {
		terms = append(terms, PodTerm{TopologyKey: term.TopologyKey, Namespace: namespace, Selector: selector})
	}
	return terms
}

// SuccessorOf reads a pod as its controller would make it again: without a node, unless its author named one.
func SuccessorOf(pod *corev1.Pod) *Pod {
	named := slices.ContainsFunc(pod.ManagedFields, func(f metav1.ManagedFieldsEntry) bool {
		return f.FieldsV1 != nil && bytes.Contains(f.FieldsV1.GetRawBytes(), []byte(`"f:nodeName"`))
	})
	if !named {
		pod = pod.DeepCopy()
		pod.Spec.NodeName = ""
	}
	successor := AnyPodOf(pod)
	successor.Terminating = false
	successor.Preempts = false // A move must not count on evicting others.
	return successor
}

// Mounts reports whether a pod that has not ended mounts the named claim.
func Mounts(pod *corev1.Pod, claim string) bool {
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed && slices.Contains(claimsOf(pod), claim)
}

// PodReady reports whether a pod's condition says so.
func PodReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// OldestFirst orders pods by their age, and then by their names.
func OldestFirst(a, b *Pod) int {
	return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Name, b.Name))
}

// AwaitsMounts reports whether the pod is on a node, whose kubelet may not have mounted its volumes yet.
func (p *Pod) AwaitsMounts() bool { return p.Node != "" && p.Pending && !p.Mounted }
