package findings_test

import (
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

func TestOnlyAVolumesOwnNodeMatchesIt(t *testing.T) {
	for name, test := range map[string]struct {
		held               owner.Owner
		orphans, displaced int
	}{
		"held here":             {held: owner.Owner{Status: owner.Held, Node: "a"}},
		"the same ID elsewhere": {held: owner.Owner{Status: owner.Held, Node: "b"}, orphans: 1},
		"displaced here":        {held: owner.Owner{Status: owner.Displaced, Candidates: []string{"a"}}, displaced: 1},
		"displaced elsewhere":   {held: owner.Owner{Status: owner.Displaced, Candidates: []string{"b"}}, orphans: 1},
		"ambiguous":             {held: owner.Owner{Status: owner.Ambiguous, Candidates: []string{"a", "b"}}, orphans: 1},
	} {
		var found findings.Findings
		unmatched := sets.New("id")
		found.Match("a", &model.Volume{Handle: "id"}, test.held, unmatched)
		if unmatched.Len() != test.orphans || len(found.Displaced) != test.displaced {
			t.Errorf("%s: %d orphans and %d displaced", name, unmatched.Len(), len(found.Displaced))
		}
	}
}

func TestPendingClaimIsToldWhatWillNotBeDone(t *testing.T) {
	const driver = fakecluster.Driver
	class := model.ClassOf(fakecluster.Class(nil))
	reasons := []names.Reason{names.InvalidAnnotation, names.ProvisioningFailed, names.EveryNodeRefused, names.Provisioning}
	for name, test := range map[string]struct {
		claim model.Claim
		class *model.Class
		want  names.Reason
	}{
		"in order":          {model.Claim{Provisioner: driver}, class, ""},
		"another driver's":  {model.Claim{Provisioner: "other", Problems: []string{"typo"}}, nil, ""},
		"mistyped":          {model.Claim{Provisioner: driver, Problems: []string{"typo"}}, class, names.InvalidAnnotation},
		"no class":          {model.Claim{Provisioner: driver}, nil, names.ProvisioningFailed},
		"every node":        {model.Claim{Provisioner: driver, EveryNode: true}, class, names.EveryNodeRefused},
		"unsupported":       {model.Claim{Provisioner: driver, Unsupported: "no"}, class, names.ProvisioningFailed},
		"its node will say": {model.Claim{Provisioner: driver, Unsupported: "no", Selected: "a"}, class, ""},
		"populated":         {model.Claim{Provisioner: driver, Populated: true}, class, names.Provisioning},
	} {
		t.Run(name, func(t *testing.T) {
			fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
				test.claim.Name = "data"
				findings.AnnounceClaim(c.Events, &test.claim, driver, test.class)
				c.Pass(0)
				for _, reason := range reasons {
					if said := c.Said("data", reason); said != (reason == test.want) {
						t.Errorf("%s was said: %t", reason, said)
					}
				}
			})
		})
	}
}

func TestOnlyAClaimThatWaitsBeyondTheGraceIsStalled(t *testing.T) {
	fakecluster.Test(t, func(t *testing.T, c *fakecluster.Cluster) {
		var stalled atomic.Int64
		stalls := &findings.Stalls{
			Claims:   func() []*model.Claim { return []*model.Claim{{Name: "stuck", UID: "1"}, {Name: "podless", UID: "2"}} },
			WaitsFor: func(claim *model.Claim) string { return map[string]string{"stuck": "a node"}[claim.Name] },
			Grace:    time.Minute,
			Events:   c.Events,
			Count:    func(n float64) { stalled.Store(int64(n)) },
		}
		c.Go(stalls.Run)
		c.Pass(time.Minute - time.Second)
		if stalled.Load() != 0 || c.Said("stuck", names.StillPending) {
			t.Error("a claim is stalled within the grace")
		}
		c.Pass(3 * time.Second)
		if stalled.Load() != 1 || !c.Said("stuck", names.StillPending) || c.Said("podless", names.StillPending) {
			t.Errorf("%d are stalled, or the wrong one is told", stalled.Load())
		}
	})
}
