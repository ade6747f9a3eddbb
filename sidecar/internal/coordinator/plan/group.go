package plan

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// A group is the claims that must share a node, with their pods.
type group struct {
	*Planner
	all    *Pods
	claims []*model.Claim
	pods   []*Pod
	// templates is nil until a claim turns out to have no pod.
	templates *templates
}

// gather returns the group of some claims, with those first. It follows any chain of pods, pod templates, groups and owners.
func (p *Planner) gather(ctx context.Context, claims []*model.Claim) (*group, error) {
	all, err := p.Pods(ctx)
	if err != nil {
		return nil, err
	}
	g := &group{Planner: p, all: all, claims: slices.Clone(claims)}
	for i := 0; i < len(g.claims); i++ { // It grows as claims join.
		if len(g.claims) > maxClaims {
			return nil, Refuse("it must share its node with more than %d claims", maxClaims)
		}
		if err := g.follow(ctx, g.claims[i]); err != nil {
			return nil, err
		}
	}
	return g, nil
}

func (g *group) follow(ctx context.Context, c *model.Claim) (err error) {
	g.join(g.View.Group(c)...)
	pods := g.all.Mounting(c.Key())
	if len(pods) == 0 {
		if pods, err = g.absentPods(ctx, c); err != nil {
			return err
		}
	}
	for _, pod := range pods {
		g.take(pod)
	}
	return nil
}

// absentPods returns the pods that a template would make for a claim that has none. An operator's
// templates cannot be read, so the claims that it owns on that node, and that have no pod either, go along.
func (g *group) absentPods(ctx context.Context, c *model.Claim) (_ []*Pod, err error) {
	for _, other := range g.View.Owned(c) {
		if g.View.NodeOf(other) == g.View.NodeOf(c) && len(g.all.Mounting(other.Key())) == 0 {
			g.join(other)
		}
	}
	if g.templates == nil {
		if g.templates, err = readTemplates(ctx, g.API.AppsV1(), c.Namespace); err != nil {
			return nil, err
		}
	}
	return g.templates.podsFor(c.Name), nil
}

// take adds a pod, its claims, and the pods with volumes that affinity ties to its node.
func (g *group) take(pod *Pod) {
	if slices.ContainsFunc(g.pods, func(other *Pod) bool { return other.UID == pod.UID }) {
		return
	}
	g.pods = append(g.pods, pod)
	g.join(g.View.Mounted(pod.Pod)...)
	for _, other := range g.all.withClaimsOn(pod.Node) {
		if other.Namespace == pod.Namespace && (needsNodeOf(pod, other) || needsNodeOf(other, pod)) {
			g.join(g.View.Mounted(other.Pod)...)
		}
	}
}

func needsNodeOf(pod, other *Pod) bool {
	return slices.ContainsFunc(pod.PodAffinity, func(term model.PodTerm) bool {
		return term.TopologyKey == corev1.LabelHostname && term.Matches(other.Pod)
	})
}

// join adds those of some claims that have a lasting volume of the driver's.
func (g *group) join(claims ...*model.Claim) {
	for _, c := range claims {
		pv := g.View.Volumes.Get(c.Volume)
		lasting := pv != nil && g.View.Origin(pv) != "" && !c.Ephemeral
		if lasting && !slices.ContainsFunc(g.claims, func(member *model.Claim) bool { return member.UID == c.UID }) {
			g.claims = append(g.claims, c)
		}
	}
}

// successors returns the pods as they will be made again. One that is stopping counts only until its controller has replaced it.
func (g *group) successors() (successors []*model.Pod) {
	for _, pod := range g.pods {
		replaced := pod.Terminating && slices.ContainsFunc(g.pods, func(other *Pod) bool {
			return !other.Terminating && other.Controller.UID == pod.Controller.UID
		})
		if !replaced {
			successors = append(successors, pod.Successor)
		}
	}
	return successors
}
