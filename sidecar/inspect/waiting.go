package inspect

import (
	"cmp"
	"context"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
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

// claim explains a claim in full if it is among the first few, and otherwise by the state alone. It returns false for one that has gone.
func (q *inquiry) claim(ctx context.Context, s *clusterState, c *model.Claim, position int) (diagnosis.Finding, bool, error) {
	if position >= maxExplained {
		return s.known.Briefly(c, time.Now()), true, nil
	}
	f, err := q.claimByKey(ctx, c.Key())
	if apierrors.IsNotFound(err) {
		return f, false, nil
	}
	return f, err == nil, err
}

// pendingClaims explains the claims that wait, the oldest first.
func (q *inquiry) pendingClaims(ctx context.Context, s *clusterState) (pending []PendingClaim, stuck []Explanation, err error) {
	claims := slices.DeleteFunc(s.Unbound(), func(c *model.Claim) bool { return s.Awaited(c) == "" && diagnosis.WaitsFor(s.View, c) == "" })
	slices.SortFunc(claims, func(a, b *model.Claim) int {
		return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Key(), b.Key()))
	})
	for n, c := range claims {
		f, found, err := q.claim(ctx, s, c, n)
		if err != nil {
			return nil, nil, err
		}
		if !found {
			continue
		}
		pending = append(pending, PendingClaim{Claim: c.Key(), Node: c.Selected, Created: time.Unix(c.Created, 0).UTC(), Reason: string(f.Reason), Stuck: f.Stuck(), Cause: f.Cause})
		if f.Stuck() {
			stuck = append(stuck, explanationOf("pvc", c.Namespace, c.Name, f))
		}
	}
	return pending, stuck, nil
}

// stuckChanges explains the bound claims whose resize or move needs a person.
func (q *inquiry) stuckChanges(ctx context.Context, s *clusterState) (stuck []Explanation, err error) {
	position := 0
	for _, c := range s.known.Busy() {
		f := s.known.Briefly(c, time.Now())
		// Only events tell that a call keeps timing out.
		if c.Needs != 0 && !f.Stuck() {
			if f, _, err = q.claim(ctx, s, c, position); err != nil {
				return nil, err
			}
			position++
		}
		if f.Reason != "" && f.Stuck() {
			stuck = append(stuck, explanationOf("pvc", c.Namespace, c.Name, f))
		}
	}
	return stuck, nil
}

// A podDown is a pod that storage keeps from starting.
type podDown struct {
	Explanation
	finding diagnosis.Finding
}

func (q *inquiry) podsDown(ctx context.Context, s *clusterState, pods []*model.Pod) (down []podDown, err error) {
	for n, pod := range pods {
		f := s.known.PodCaseOf(pod, time.Now()).Finding()
		if n < maxExplained {
			if f, err = q.podByName(ctx, pod.Namespace, pod.Name); apierrors.IsNotFound(err) {
				continue
			} else if err != nil {
				return nil, err
			}
		}
		if f.Down {
			down = append(down, podDown{explanationOf("pod", pod.Namespace, pod.Name, f), f})
		}
	}
	return down, nil
}
