package standalone

import (
	"context"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// annotations warns of the annotations of this node's bound claims that make no sense.
func (s *Sidecar) annotations() *loop.Loop[string] {
	claims := loop.New(s.announceAnnotations, loop.Options{})
	queue := func(c *state.Claim) {
		if boundWithProblems(c) {
			claims.Add(c.Key())
		}
	}
	s.Local.Claims.OnEach(queue)
	s.Local.OnWorkable(queue) // Its PV tells whose the claim is, and may arrive after it.
	return claims
}

func boundWithProblems(c *state.Claim) bool { return c != nil && c.Volume != "" && len(c.Problems) > 0 }

func (s *Sidecar) announceAnnotations(ctx context.Context, key string) (time.Duration, error) {
	c := s.Local.Claims.Get(key)
	if !boundWithProblems(c) {
		return 0, nil
	}
	pv := s.Local.Volumes.Get(c.Volume)
	if pv == nil {
		return 0, nil
	}
	if !pv.EveryNode {
		if holds, err := s.Local.Holds(ctx, pv.Volume); err != nil || !holds {
			return reminder, err
		}
	}
	findings.AnnounceAnnotations(s.Events, c.Claim)
	return reminder, nil
}
