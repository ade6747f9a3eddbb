package inspect

import (
	"cmp"
	"context"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
)

// maxExplained bounds the claims that one report explains in full, as each takes a few requests.
const maxExplained = 25

// A PendingClaim waits for a volume.
type PendingClaim struct {
	// Claim is "namespace/name". Node is empty if none is selected.
	Claim   string    `json:"claim"`
	Node    string    `json:"node,omitempty"`
	Created time.Time `json:"created"`
	// Reason, Stuck and Cause are those of its Explanation.
	Reason string `json:"reason"`
	Stuck  bool   `json:"stuck"`
	Cause  string `json:"cause"`
}

// pendingClaims explains the oldest claims that wait, and says of the others only what they wait for.
func (i *Inspector) pendingClaims(ctx context.Context, s *clusterState) (pending []PendingClaim, err error) {
	claims := slices.DeleteFunc(s.Unbound(), func(c *model.Claim) bool { return s.Awaited(c) == "" && s.WaitsFor(c) == "" })
	slices.SortFunc(claims, func(a, b *model.Claim) int {
		return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Key(), b.Key()))
	})
	for n, c := range claims {
		created := time.Unix(c.Created, 0).UTC()
		e := fine("Provisioning", "Claim %s waits for %s.", c.Name, cmp.Or(s.WaitsFor(c), "its volume"))
		if n < maxExplained {
			if e, err = i.explainNamedClaim(ctx, c.Namespace, c.Name, map[string]*clusterState{s.Driver: s}); apierrors.IsNotFound(err) {
				continue
			} else if err != nil {
				return nil, err
			}
		} else if time.Since(created) > s.Grace {
			e.Reason, e.Stuck = "StillPending", true
		}
		pending = append(pending, PendingClaim{Claim: c.Key(), Node: c.Selected, Created: created, Reason: e.Reason, Stuck: e.Stuck, Cause: e.Cause})
	}
	return pending, nil
}
