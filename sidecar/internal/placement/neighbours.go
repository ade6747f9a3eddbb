package placement

import (
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A Neighbour is a pod that runs on a node, or will because its volumes are there.
type Neighbour struct {
	Pod  *model.Pod
	Node *model.Node
	// Leaving is where the pod runs now, if a move is to take it to Node. The move may yet be undone.
	Leaving *model.Node
}

// places returns the nodes that the pod may be on when it matters.
func (n Neighbour) places() []*model.Node {
	if n.Leaving == nil {
		return []*model.Node{n.Node}
	}
	return []*model.Node{n.Node, n.Leaving}
}

// A domain is the nodes that share one value of a topology key.
type domain struct{ key, value string }

// A neighbourhood is what the neighbours mean for a request's pods, summed up once for all nodes.
type neighbourhood struct {
	pods []*model.Pod
	on   map[string][]*model.Pod
	// forbidden says why anti-affinity rules a domain out, and scores how much the pods want it.
	forbidden map[domain]string
	scores    map[domain]int
	keys      []string
}

// Required pod affinity outweighs any wish to spread.
const (
	spreadScore   = -1
	affinityScore = 1 << 20
)

func summarizeNeighbours(pods []*model.Pod, neighbours []Neighbour) neighbourhood {
	c := neighbourhood{on: map[string][]*model.Pod{}, forbidden: map[domain]string{}, scores: map[domain]int{}}
	own := map[types.UID]bool{}
	for _, pod := range pods {
		own[pod.UID] = true
		if pod.Node == "" {
			c.pods = append(c.pods, pod)
		}
	}
	for _, n := range neighbours {
		if own[n.Pod.UID] {
			continue
		}
		for _, node := range n.places() {
			c.on[node.Name] = append(c.on[node.Name], n.Pod)
			for _, pod := range c.pods {
				c.add(pod, Neighbour{Pod: n.Pod, Node: node})
			}
		}
	}
	slices.Sort(c.keys)
	return c
}

func (c *neighbourhood) add(pod *model.Pod, n Neighbour) {
	each := func(terms []model.PodTerm, other *model.Pod, do func(domain)) {
		for _, term := range terms {
			if value, labelled := n.Node.Labels[term.TopologyKey]; labelled && term.Matches(other) {
				if !slices.Contains(c.keys, term.TopologyKey) {
					c.keys = append(c.keys, term.TopologyKey)
				}
				do(domain{term.TopologyKey, value})
			}
		}
	}
	bar := func(d domain) {
		c.forbidden[d] = fmt.Sprintf("pod %s does not fit, as anti-affinity keeps it from pod %s/%s", pod.Name, n.Pod.Namespace, n.Pod.Name)
	}
	if !preempts(pod, n.Pod) {
		each(pod.AntiAffinity, n.Pod, bar)
		each(n.Pod.AntiAffinity, pod, bar)
	}
	each(pod.Spread, n.Pod, func(d domain) { c.scores[d] += spreadScore })
	each(pod.PodAffinity, n.Pod, func(d domain) { c.scores[d] += affinityScore })
}

// preempts reports whether the scheduler could evict other to make way for pod.
func preempts(pod, other *model.Pod) bool { return pod.Preempts && other.Priority < pod.Priority }

// excludes says why one of the pods cannot run on node, or returns "". Each is
// judged by itself, as pods that share a claim may well take turns.
func (c neighbourhood) excludes(node *model.Node) string {
	for _, key := range c.keys {
		if value, labelled := node.Labels[key]; labelled && c.forbidden[domain{key, value}] != "" {
			return c.forbidden[domain{key, value}]
		}
	}
	if node.Allocatable == nil {
		return "" // Its kubelet has not reported yet.
	}
	for _, pod := range c.pods {
		if why := shortage(pod, node.Allocatable, c.on[node.Name]); why != "" {
			return why
		}
	}
	return ""
}

func shortage(pod *model.Pod, allocatable corev1.ResourceList, neighbours []*model.Pod) string {
	for _, name := range slices.Sorted(maps.Keys(pod.Requests)) {
		want, left := pod.Requests[name], allocatable[name].DeepCopy()
		for _, other := range neighbours {
			if !preempts(pod, other) {
				left.Sub(other.Requests[name])
			}
		}
		if !want.IsZero() && want.Cmp(left) > 0 {
			return fmt.Sprintf("pod %s does not fit, as it requests %s of %s, and %s is left", pod.Name, &want, name, &left)
		}
	}
	return ""
}

// score is higher for a node that suits the pods' affinity and their wish to spread.
func (c neighbourhood) score(node *model.Node) (score int) {
	for _, key := range c.keys {
		if value, labelled := node.Labels[key]; labelled {
			score += c.scores[domain{key, value}]
		}
	}
	return score
}

// Repel reports whether any two of the pods must not share a node.
func Repel(pods []*model.Pod) bool {
	for _, pod := range pods {
		for _, term := range pod.AntiAffinity {
			if slices.ContainsFunc(pods, func(other *model.Pod) bool { return other != pod && term.Matches(other) }) {
				return true
			}
		}
	}
	return false
}
