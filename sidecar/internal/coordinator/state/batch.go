package state

import (
	"cmp"
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// A Batch is a claim without a node, together with all that is to share its node.
type Batch struct {
	// Colocated counts the claims, with or without a node.
	Colocated int
	// Unplaced are the colocated claims that have no node yet, whatever their binding mode.
	Unplaced []*model.Claim
	Pods     []*model.Pod
	// Among are the nodes of the other colocated claims, sorted.
	Among []string
}

// Batch gathers an Immediate claim's batch, with or without the claims that only
// have its owner. placed gives the node of a claim whose placement the view does not show yet.
func (v *View) Batch(c *model.Claim, byOwner bool, placed func(*model.Claim) string) (b Batch) {
	var colocated []*model.Claim
	colocated, b.Pods = v.colocatedWith(c, byOwner)
	among := sets.New[string]()
	for _, other := range colocated {
		if node := cmp.Or(placed(other), v.NodeOf(other)); node != "" {
			among.Insert(node)
		} else if v.placeable(other) {
			b.Unplaced = append(b.Unplaced, other)
		}
	}
	if first := firstRound(b.Unplaced); slices.Contains(first, c) {
		b.Unplaced = first
	} else {
		b.Unplaced = []*model.Claim{c}
	}
	b.Colocated = len(colocated)
	b.Among = sets.List(among)
	return b
}

func (v *View) placeable(c *model.Claim) bool {
	needsNode := v.wants(c) && c.Selected == "" && c.Unsupported == ""
	return needsNode && v.OldVolumeHold(c) == nil
}

// A Choice is a node for a batch, or the reasons why there is none.
type Choice struct {
	Batch
	Request  placement.Request
	Node     string
	Statuses []placement.Status
}

// A Chooser has what choosing a node takes besides the view.
type Chooser struct {
	// Sources are those of the batch that is colocated by owner too.
	Sources []placement.Source
	Running *RunningPods
	// Placed and Assumed count the choices that the view does not show yet.
	Placed  func(*model.Claim) string
	Assumed func(node string) placement.Assumed
	// Patient waits for an owner's node that is only out of service.
	Patient bool
}

// Choose picks a node for an Immediate claim.
//
// A shared owner is only a preference. It may be a VM with its disks, but also an
// operator with its replicas' claims, which need not fit on one node or be allowed to.
func (v *View) Choose(c *model.Claim, with Chooser) Choice {
	candidates := v.candidates(with.Assumed)
	wide := v.Batch(c, true, with.Placed)
	narrow := v.Batch(c, false, with.Placed)
	var neighbours []placement.Neighbour
	if len(wide.Pods) > 0 {
		neighbours = v.Neighbours(with.Running, with.Placed)
	}
	try := func(b Batch) Choice {
		request := v.Request(b.Unplaced, b.Pods, sourcesOf(b.Unplaced, with.Sources))
		request.Among = b.Among
		request.Neighbours = neighbours
		return Choice{Batch: b, Request: request}.madeFrom(candidates)
	}
	if wide.Colocated > narrow.Colocated && !placement.Repel(wide.Pods) {
		choice := try(wide)
		if choice.Node != "" || (with.Patient && choice.outOfService()) {
			return choice
		}
	}
	choice := try(narrow)
	if choice.Node != "" {
		return choice
	}
	return v.relax(choice, candidates)
}

// SortedNodes returns every node, by name.
func (v *View) SortedNodes() []*model.Node {
	nodes := v.Nodes.List()
	slices.SortFunc(nodes, func(a, b *model.Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}

// candidates returns every node, sorted by name.
func (v *View) candidates(assumed func(node string) placement.Assumed) []placement.Candidate {
	nodes := v.SortedNodes()
	candidates := make([]placement.Candidate, len(nodes))
	for i, node := range nodes {
		candidates[i] = v.Candidate(node)
		candidates[i].Assumed = assumed(node.Name)
	}
	return candidates
}

// relax asks for less, for a batch that fits nowhere: first for room for each claim alone, and then for a node
// away from its sources. If neither helps, it returns the failed choice with its reasons.
func (v *View) relax(failed Choice, candidates []placement.Candidate) Choice {
	if len(failed.Request.Needs) > 1 {
		thin := failed
		thin.Request.Thin = true
		if choice := thin.madeFrom(candidates); choice.Node != "" {
			return choice
		}
	}
	confined := len(failed.Request.Sources) > 0 && len(failed.Pods) > 0
	if confined && v.MayLeaveSources(failed.Unplaced) && !failed.sourceOutOfService() {
		away := failed
		away.Request.Sources = nil
		if choice := away.madeFrom(candidates); choice.Node != "" {
			return choice
		}
	}
	return failed
}

// madeFrom returns the choice with the answer to its request.
func (c Choice) madeFrom(candidates []placement.Candidate) Choice {
	c.Node, c.Statuses = placement.Choose(c.Request, candidates)
	return c
}

// outOfService reports whether a node that the batch is colocated with may take it in a moment.
func (c Choice) outOfService() bool {
	return slices.ContainsFunc(c.Statuses, func(v placement.Status) bool {
		return slices.Contains(c.Among, v.Node) && (v.Reason == placement.Unserved || v.Reason == placement.Unmeasured)
	})
}

// sourceOutOfService reports whether a source's node cannot make a volume at all.
func (c Choice) sourceOutOfService() bool {
	return slices.ContainsFunc(c.Statuses, func(v placement.Status) bool { return v.Reason.AboutStorage() })
}

func sourcesOf(claims []*model.Claim, all []placement.Source) []placement.Source {
	return slices.DeleteFunc(slices.Clone(all), func(s placement.Source) bool {
		return !slices.ContainsFunc(claims, func(c *model.Claim) bool { return c.Source != nil && *c.Source == s.Source })
	})
}

// maxRounds bounds the nodes whose pods are read for one choice. After that, a node
// that is not known to be crowded is as good a guess as any.
const maxRounds = 32

// ChooseChecked repeats choose until it has read the running pods that bear on its choice.
// choose must not act on a choice unless check, which it is given, returns true.
func ChooseChecked(ctx context.Context, running *RunningPods, choose func(check func(Choice) bool) Choice) (Choice, error) {
	start := time.Now()
	for round := 0; ; round++ {
		var stale []PodQuery
		choice := choose(func(c Choice) bool {
			if c.Node != "" && round < maxRounds {
				stale = running.Stale(c.Pods, c.Node, start)
			}
			return len(stale) == 0
		})
		if len(stale) == 0 {
			return choice, nil
		}
		if err := running.Read(ctx, stale); err != nil {
			return Choice{}, err
		}
	}
}
