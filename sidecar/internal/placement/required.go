package placement

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// requirements are the scheduler's filters that take all of a cluster's pods to judge, summed up once for all nodes.
// The request's pods go to one node together, in any order, so each is judged as if it came last.
type requirements struct {
	pods []*model.Pod
	// others are the neighbours that are none of pods.
	others  []Neighbour
	spreads []spread
	// wanted holds, for each pod with an affinity, the others that match all of its terms.
	wanted map[*model.Pod][]Neighbour
	// repelled says why a term that may apply rules a domain out.
	repelled map[domain]string
	// dependents are the domains that another pod needs one of ours in.
	dependents []dependent
}

// A spread is one rule of one pod, with the pods that it counts in each domain.
type spread struct {
	model.SpreadRule
	pod *model.Pod
	// fewest and most differ while other moves may or may not go through.
	fewest, most map[string]int
}

type dependent struct {
	domain
	pod *model.Pod
}

func summarizeRequirements(r Request) requirements {
	s := requirements{pods: r.Pods, wanted: map[*model.Pod][]Neighbour{}, repelled: map[domain]string{}}
	s.others = slices.DeleteFunc(slices.Clone(r.Neighbours), func(n Neighbour) bool {
		return slices.ContainsFunc(r.Pods, func(pod *model.Pod) bool { return pod.UID == n.Pod.UID })
	})
	for _, pod := range r.Pods {
		for _, rule := range pod.Required().Spread {
			s.spreads = append(s.spreads, s.count(pod, rule, r.Cluster))
		}
		for _, n := range s.others {
			if len(pod.PodAffinity) > 0 && matchesAll(pod.PodAffinity, n.Pod) {
				s.wanted[pod] = append(s.wanted[pod], n)
			}
			s.noteRepelled(pod, n)
		}
	}
	for _, n := range s.others {
		s.noteDependent(n)
	}
	return s
}

func matchesAll(terms []model.PodTerm, pod *model.Pod) bool {
	return !slices.ContainsFunc(terms, func(term model.PodTerm) bool { return !term.Matches(pod) })
}

// together reports whether two nodes are in one domain of a key.
func together(key string, a, b *model.Node) bool {
	value, labelled := a.Labels[key]
	other, alsoLabelled := b.Labels[key]
	return labelled && alsoLabelled && value == other
}

// surelyWith reports whether the pod will be in a node's domain, whatever becomes of its move.
func (n Neighbour) surelyWith(key string, node *model.Node) bool {
	return !slices.ContainsFunc(n.places(), func(place *model.Node) bool { return !together(key, place, node) })
}

func (s requirements) count(pod *model.Pod, rule model.SpreadRule, cluster []*model.Node) spread {
	counted := spread{SpreadRule: rule, pod: pod, fewest: map[string]int{}, most: map[string]int{}}
	domainOf := map[string]string{}
	for _, node := range cluster {
		if counted.includes(node) {
			domainOf[node.Name] = node.Labels[rule.TopologyKey]
			counted.fewest[domainOf[node.Name]] = 0
		}
	}
	for _, n := range s.others {
		if !counted.counts(n.Pod) {
			continue
		}
		possible, outside := sets.New[string](), false
		for _, node := range n.places() {
			if value, included := domainOf[node.Name]; included {
				possible.Insert(value)
			} else {
				outside = true
			}
		}
		for value := range possible {
			counted.most[value]++
			if possible.Len() == 1 && !outside {
				counted.fewest[value]++
			}
		}
	}
	return counted
}

// includes reports whether the scheduler takes a node into account for the rule.
func (s spread) includes(node *model.Node) bool {
	for _, rule := range s.pod.Required().Spread {
		if _, labelled := node.Labels[rule.TopologyKey]; !labelled {
			return false
		}
	}
	_, tainted := untolerated(node, s.pod.Tolerations)
	return (!s.HonorAffinity || Selects(s.pod, node)) && (!s.HonorTaints || !tainted)
}

// counts is as in the scheduler, where an empty selector counts no pod.
func (s spread) counts(pod *model.Pod) bool {
	return !pod.Terminating && !s.Selector.Empty() && s.Matches(pod)
}

func (s spread) brokenOn(node *model.Node, arriving []*model.Pod) bool {
	value, labelled := node.Labels[s.TopologyKey]
	if !labelled {
		return true
	}
	here := s.most[value]
	for _, other := range arriving {
		if other != s.pod && s.counts(other) {
			here++
		}
	}
	least := here
	for other, count := range s.fewest {
		if other != value {
			least = min(least, count)
		}
	}
	if len(s.fewest) < s.MinDomains {
		least = 0
	}
	if s.Matches(s.pod) {
		here++
	}
	return here-least > s.MaxSkew
}

func (s requirements) noteRepelled(pod *model.Pod, n Neighbour) {
	for _, key := range repellingKeys(pod.Required().MayRepel, n.Pod, n.Pod.Required().MayRepel, pod) {
		for _, node := range n.places() {
			if value, labelled := node.Labels[key]; labelled {
				s.repelled[domain{key, value}] = fmt.Sprintf("pod %s does not fit, as anti-affinity may keep it from pod %s/%s", pod.Name, n.Pod.Namespace, n.Pod.Name)
			}
		}
	}
}

// repellingKeys returns the topology keys of the terms of a that match b, and of those of b that match a.
func repellingKeys(ofA []model.PodTerm, b *model.Pod, ofB []model.PodTerm, a *model.Pod) (keys []string) {
	for _, term := range ofA {
		if term.Matches(b) {
			keys = append(keys, term.TopologyKey)
		}
	}
	for _, term := range ofB {
		if term.Matches(a) {
			keys = append(keys, term.TopologyKey)
		}
	}
	return keys
}

// noteDependent looks at a pod that its own volumes keep where it is. It would go on running without ours, but could not start again.
func (s *requirements) noteDependent(n Neighbour) {
	terms := n.Pod.PodAffinity
	if len(terms) == 0 || len(n.Pod.Claims) == 0 || !slices.ContainsFunc(s.pods, func(pod *model.Pod) bool { return matchesAll(terms, pod) }) {
		return
	}
	for _, term := range terms {
		stays := func(other Neighbour) bool {
			return other.Pod != n.Pod && matchesAll(terms, other.Pod) && other.surelyWith(term.TopologyKey, n.Node)
		}
		if value, labelled := n.Node.Labels[term.TopologyKey]; labelled && !slices.ContainsFunc(s.others, stays) {
			s.dependents = append(s.dependents, dependent{domain{term.TopologyKey, value}, n.Pod})
		}
	}
}

func checkRequirements(r filterState, c Candidate) Status {
	if r.Cluster == nil {
		return Status{}
	}
	s, node := r.requirements, c.Node
	there := r.neighbourhood.on[node.Name]
	why := cmp.Or(s.unjudged(), s.skew(node), s.repulsion(node), s.loneliness(node), s.abandonment(node), s.crowding(node, there), tooManyVolumes(r, c, there))
	if why != "" {
		return Status{Reason: Crowd, Subject: why}
	}
	return Status{}
}

// Each of the following says how a rule is broken on a node, or returns "".

func (s requirements) unjudged() string {
	for _, pod := range s.pods {
		if rule := pod.Required().Unjudged; rule != "" {
			return fmt.Sprintf("pod %s may not fit, as we cannot judge %s", pod.Name, rule)
		}
	}
	return ""
}

func (s requirements) skew(node *model.Node) string {
	for _, rule := range s.spreads {
		if rule.brokenOn(node, s.pods) {
			return fmt.Sprintf("pod %s does not fit, as it must be spread over %s", rule.pod.Name, rule.TopologyKey)
		}
	}
	return ""
}

func (s requirements) repulsion(node *model.Node) string {
	for _, key := range slices.Sorted(maps.Keys(node.Labels)) {
		if why := s.repelled[domain{key, node.Labels[key]}]; why != "" {
			return why
		}
	}
	repelling := func(pod *model.Pod) []model.PodTerm { return slices.Concat(pod.AntiAffinity, pod.Required().MayRepel) }
	for i, pod := range s.pods {
		for _, other := range s.pods[:i] {
			if slices.ContainsFunc(repellingKeys(repelling(pod), other, repelling(other), pod), func(key string) bool { return together(key, node, node) }) {
				return fmt.Sprintf("pod %s does not fit, as anti-affinity keeps it from pod %s", pod.Name, other.Name)
			}
		}
	}
	return ""
}

// loneliness finds an order in which the scheduler can place the pods, each beside those that it must have.
func (s requirements) loneliness(node *model.Node) string {
	var placed []*model.Pod
	for waiting := slices.Clone(s.pods); len(waiting) > 0; {
		next := slices.IndexFunc(waiting, func(pod *model.Pod) bool { return s.hasCompany(pod, node, placed) })
		if next < 0 {
			return fmt.Sprintf("pod %s does not fit, as the pods that its affinity requires are elsewhere", waiting[0].Name)
		}
		placed = append(placed, waiting[next])
		waiting = slices.Delete(waiting, next, next+1)
	}
	return ""
}

func (s requirements) hasCompany(pod *model.Pod, node *model.Node, placed []*model.Pod) bool {
	terms := pod.PodAffinity
	// The first of a group of pods that require each other may go anywhere.
	first := len(s.wanted[pod]) == 0 && matchesAll(terms, pod)
	arrived := slices.ContainsFunc(placed, func(other *model.Pod) bool { return matchesAll(terms, other) })
	for _, term := range terms {
		near := slices.ContainsFunc(s.wanted[pod], func(n Neighbour) bool { return !n.Pod.Terminating && n.surelyWith(term.TopologyKey, node) })
		met := first || arrived || near
		if _, labelled := node.Labels[term.TopologyKey]; !labelled || !met {
			return false
		}
	}
	return true
}

func (s requirements) abandonment(node *model.Node) string {
	for _, d := range s.dependents {
		if node.Labels[d.key] != d.value {
			return fmt.Sprintf("pod %s/%s could not start again, as its affinity requires a pod that would leave", d.pod.Namespace, d.pod.Name)
		}
	}
	return ""
}

// crowding adds the pods' requests and host ports up.
func (s requirements) crowding(node *model.Node, there []*model.Pod) string {
	there = slices.Clip(there)
	for _, pod := range s.pods {
		if why := shortage(pod, node.Allocatable, there); why != "" {
			return why
		}
		for _, other := range there {
			for _, port := range pod.Required().Ports {
				if slices.ContainsFunc(other.Required().Ports, port.Collides) {
					return fmt.Sprintf("pod %s does not fit, as pod %s/%s has host port %d", pod.Name, other.Namespace, other.Name, port.Number)
				}
			}
		}
		there = append(there, pod)
	}
	return ""
}

func tooManyVolumes(r filterState, c Candidate, there []*model.Pod) string {
	if c.MaxVolumes == nil {
		return ""
	}
	attached := sets.New[string]()
	for _, pod := range slices.Concat(there, r.Pods) {
		attached.Insert(r.Attached(pod)...)
	}
	if attached.Len() > int(*c.MaxVolumes) {
		return fmt.Sprintf("pod %s does not fit, as the driver allows %d volumes in use on the node", r.Pods[0].Name, *c.MaxVolumes)
	}
	return ""
}
