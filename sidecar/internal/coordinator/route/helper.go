package route

import (
	"context"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// reportWait is how long a node has to report why it gave a helper up.
const reportWait = 30 * time.Second

// A doubt is whether a node can make the volume of a populator's target.
type doubt struct{ target, node string }

// helperRescheduled has a populator's target follow its helper, which is given as it was on its node.
//
// lib-volume-populator keeps its helpers in its own namespace, but any tenant can give a claim
// such a name. So one of another namespace decides nothing: it only has us look at the node.
func (r *Router) helperRescheduled(target, helper *model.Claim) {
	if helper.Namespace != target.Namespace {
		r.doubts.Add(doubt{target.Key(), helper.Selected})
		return
	}
	r.helperLeft.Set(target.UID, helper.Selected)
	r.claims.Add(target.Key())
}

func (r *Router) syncDoubt(_ context.Context, d doubt) (time.Duration, error) {
	c := r.View.Claims.Get(d.target)
	waits := c != nil && r.View.Awaited(c) == d.node && !r.View.HasHelperOn(c, d.node)
	if waits && r.cannotMake(d.node, c) {
		r.helperLeft.Set(c.UID, d.node)
		r.claims.Add(c.Key())
	} else if waits {
		if left := r.doubted.Left(d, reportWait); left > 0 {
			return recheck, nil
		}
	}
	r.doubted.Delete(d)
	return 0, nil
}

// cannotMake reports whether a node itself says that it lacks the room for a claim, or fails at its class.
func (r *Router) cannotMake(name string, c *model.Claim) bool {
	node := r.View.Nodes.Get(name)
	if node == nil {
		return false // Package rescue sees to that.
	}
	request := r.View.Request([]*model.Claim{c}, nil, nil)
	request.Among = []string{name}
	status := placement.Filter(request, r.View.Candidate(node))
	failing := status.Reason == placement.Unserved && status.Subject == string(placement.Failing)
	return status.Reason == placement.NoRoom || failing
}
