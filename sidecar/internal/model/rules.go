package model

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

// Rules are the rest of what the scheduler requires for a pod. A move must meet them all, as it stops a pod that runs.
type Rules struct {
	Ports  []Port
	Spread []SpreadRule
	// MayRepel are the terms of anti-affinity that select namespaces by label, each widened to all namespaces.
	MayRepel []PodTerm
	// Unjudged names a rule that we cannot check, or is empty.
	Unjudged string
}

// A Port is one that a pod takes on its node. An empty IP stands for all.
type Port struct {
	IP       string
	Protocol corev1.Protocol
	Number   int32
}

// Collides reports whether the two cannot be on one node.
func (p Port) Collides(other Port) bool {
	sharedIP := p.IP == "" || other.IP == "" || p.IP == other.IP
	return sharedIP && p.Protocol == other.Protocol && p.Number == other.Number
}

// A SpreadRule is a topology spread constraint that must not be broken.
type SpreadRule struct {
	PodTerm
	MaxSkew, MinDomains int
	// HonorAffinity and HonorTaints leave out the nodes that the pod could not run on.
	HonorAffinity, HonorTaints bool
}

// Required returns the pod's Rules, which may be empty.
func (p *Pod) Required() Rules { return ptr.Deref(p.Rules, Rules{}) }

func (p *Pod) rules() *Rules {
	if p.Rules == nil {
		p.Rules = &Rules{}
	}
	return p.Rules
}

func (p *Pod) cannotJudge(what string) { p.rules().Unjudged = what }

func (p *Pod) readRules(spec *corev1.PodSpec) {
	p.readPorts(spec)
	for _, constraint := range spec.TopologySpreadConstraints {
		if constraint.WhenUnsatisfiable == corev1.DoNotSchedule {
			p.readSpread(constraint)
		}
	}
	affinity := ptr.Deref(spec.Affinity, corev1.Affinity{})
	p.readRepelling(ptr.Deref(affinity.PodAntiAffinity, corev1.PodAntiAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution)
	wanted := ptr.Deref(affinity.PodAffinity, corev1.PodAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution
	if len(wanted) != len(p.PodAffinity) || slices.ContainsFunc(wanted, selectsNamespaces) {
		p.cannotJudge("a pod affinity over several namespaces, or of that size")
	}
	if len(spec.ResourceClaims) > 0 {
		p.cannotJudge("resource claims")
	}
}

func (p *Pod) readPorts(spec *corev1.PodSpec) {
	sidecars := slices.DeleteFunc(slices.Clone(spec.InitContainers), func(c corev1.Container) bool { return c.RestartPolicy == nil })
	for _, container := range append(sidecars, spec.Containers...) {
		for _, port := range container.Ports {
			if port.HostPort == 0 {
				continue
			}
			taken := Port{IP: port.HostIP, Protocol: cmp.Or(port.Protocol, corev1.ProtocolTCP), Number: port.HostPort}
			if taken.IP == "0.0.0.0" {
				taken.IP = ""
			}
			p.rules().Ports = append(p.rules().Ports, taken)
		}
	}
	if len(p.Required().Ports) > maxRules {
		p.rules().Ports = slices.Clone(p.rules().Ports[:maxRules])
		p.cannotJudge("that many host ports")
	}
}

func (p *Pod) readSpread(constraint corev1.TopologySpreadConstraint) {
	selector, err := metav1.LabelSelectorAsSelector(constraint.LabelSelector)
	if err != nil || constraint.LabelSelector.Size() > maxSelector || len(p.Required().Spread) == maxTerms {
		p.cannotJudge("spread constraints of that size")
		return
	}
	for _, key := range constraint.MatchLabelKeys {
		if value, labelled := p.Labels[key]; labelled {
			same, _ := labels.SelectorFromValidatedSet(labels.Set{key: value}).Requirements()
			selector = selector.Add(same...)
		}
	}
	p.rules().Spread = append(p.rules().Spread, SpreadRule{
		PodTerm:       PodTerm{TopologyKey: constraint.TopologyKey, Namespace: p.Namespace, Selector: selector},
		MaxSkew:       int(constraint.MaxSkew),
		MinDomains:    int(ptr.Deref(constraint.MinDomains, 1)),
		HonorAffinity: ptr.Deref(constraint.NodeAffinityPolicy, corev1.NodeInclusionPolicyHonor) == corev1.NodeInclusionPolicyHonor,
		HonorTaints:   ptr.Deref(constraint.NodeTaintsPolicy, corev1.NodeInclusionPolicyIgnore) == corev1.NodeInclusionPolicyHonor,
	})
}

func (p *Pod) readRepelling(terms []corev1.PodAffinityTerm) {
	for _, term := range terms {
		if term.LabelSelector.Size() > maxSelector || len(p.AntiAffinity) == maxTerms || len(p.Required().MayRepel) == maxTerms {
			p.cannotJudge("an anti-affinity of that size")
			return
		}
		if selectsNamespaces(term) {
			term.NamespaceSelector = &metav1.LabelSelector{}
			p.rules().MayRepel = p.appendTerm(p.rules().MayRepel, term)
		}
	}
}

// selectsNamespaces reports whether a term picks namespaces by their labels, which we do not read.
func selectsNamespaces(term corev1.PodAffinityTerm) bool { return term.NamespaceSelector.Size() > 0 }
