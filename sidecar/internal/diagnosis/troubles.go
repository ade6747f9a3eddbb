package diagnosis

import (
	"cmp"
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// maxLooked bounds the pods of one survey, as each is judged against every node.
const maxLooked = 100

// PendingPods returns the oldest of the pods that have not started, and that mount one of the driver's claims which matches.
func (c *Cluster) PendingPods(match func(*model.Claim) bool) []*model.Pod {
	pods := slices.DeleteFunc(c.Pods.List(), func(pod *model.Pod) bool {
		return pod.Gated || !slices.ContainsFunc(c.Mounted(pod), func(claim *model.Claim) bool { return c.DriverOf(claim) == c.Driver && match(claim) })
	})
	slices.SortFunc(pods, model.OldestFirst)
	return pods[:min(len(pods), maxLooked)]
}

// LongPending is PendingPods for any claim, and for the pods that are older than the grace.
func (c *Cluster) LongPending(now time.Time) []*model.Pod {
	pods := c.PendingPods(func(*model.Claim) bool { return true })
	return slices.DeleteFunc(pods, func(pod *model.Pod) bool { return since(now, pod.Created) <= c.Grace })
}

// Busy returns those of the driver's bound claims that are to be changed or moved.
func (c *Cluster) Busy() []*model.Claim {
	claims := slices.DeleteFunc(c.Restless(), func(claim *model.Claim) bool { return c.DriverOf(claim) != c.Driver })
	slices.SortFunc(claims, func(a, b *model.Claim) int { return cmp.Compare(a.Key(), b.Key()) })
	return claims
}

// Briefly diagnoses a claim by the view alone. Of one that is pending it says only what it waits for, which takes no look at the nodes.
func (c *Cluster) Briefly(claim *model.Claim, now time.Time) Finding {
	if claim.Bound {
		return c.CaseOf(claim, nil, now).Finding()
	}
	f := fineAs(Provisioning, "Claim %s waits for %s.", claim.Name, cmp.Or(WaitsFor(c.View, claim), "its volume"))
	if since(now, claim.Created) > c.Grace {
		f.Reason = StillPending
	}
	return f
}
