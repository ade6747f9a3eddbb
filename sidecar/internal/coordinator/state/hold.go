package state

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	utilcache "k8s.io/apimachinery/pkg/util/cache"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// A Hold keeps a pending claim from getting a new volume, as an old one may be meant for its name.
type Hold struct {
	// Claim is the one that the old volume is for: the held claim, its populator's target, or another of its pod's.
	Claim *model.Claim
	// Reserved is the PV that waits for Claim, if there is one.
	Reserved *model.Volume
	// For says what is waited for, and Advice is a sentence.
	For, Advice string
}

// oldVolumes finds the volumes that no claim has, by the claims that they may be meant for.
type oldVolumes struct {
	// unboundFor finds the driver's PVs by their claim's key, and standIns the PVs of moves by the PV that they stand for.
	unboundFor, standIns *cache.Index[model.Volume]
	// hinting finds heartbeats by the digest of a claim's key, and superseding by the name of a PV.
	hinting, superseding, rebuilt *cache.Index[model.Heartbeat]
	// starting remembers the last answer of StartingNodes.
	starting *utilcache.Expiring
}

func (v *View) indexOldVolumes() {
	v.starting = utilcache.NewExpiring()
	v.unboundFor = v.Volumes.IndexBy(func(pv *model.Volume) string {
		return When(v.Origin(pv) != "" && !pv.Bound && !pv.Terminating, pv.Claim)
	})
	v.standIns = v.Volumes.IndexBy(func(pv *model.Volume) string { return When(pv.StandsIn(), pv.StandsFor()) })
	v.rebuilt = v.Heartbeats.IndexBy(func(h *model.Heartbeat) string { return When(h.Rebuilt != nil, Nowhere) })
	v.superseding = v.Heartbeats.Index(func(h *model.Heartbeat) []string { return slices.Collect(maps.Values(h.Superseded)) })
	v.hinting = v.Heartbeats.Index(func(h *model.Heartbeat) (claims []string) {
		for _, hint := range h.Hints() {
			claims = append(claims, hint.Claim())
		}
		return claims
	})
}

// HoldOn returns what keeps a pending claim from a new volume, or nil. A pod's
// other claims wait too, or they might be made on another node than the old volume's.
func (v *View) HoldOn(ctx context.Context, c *model.Claim) (*Hold, error) {
	if hold := v.OldVolumeHold(c); hold != nil {
		return hold, nil
	}
	if !mayHaveOldVolume(cmp.Or(v.Target(c), c)) {
		return nil, nil
	}
	nodes, err := v.StartingNodes(ctx)
	if len(nodes) == 0 {
		return nil, err
	}
	return &Hold{
		Claim:  c,
		For:    fmt.Sprintf("the sidecar on node %s to start and say which volumes it has, as the cluster has been rebuilt", nodes[0]),
		Advice: fmt.Sprintf("That lasts for at most %s. %s", rebuildTime, afreshAdvice(c)),
	}, nil
}

func mayHaveOldVolume(c *model.Claim) bool {
	return c.Pending() && !c.Afresh && !c.Ephemeral && !c.EveryNode
}

// OldVolumeHold is HoldOn for the volumes that are known. It reads only the view.
func (v *View) OldVolumeHold(c *model.Claim) *Hold {
	if v.unboundFor.Empty() && v.hinting.Empty() {
		return nil
	}
	together := []*model.Claim{cmp.Or(v.Target(c), c)}
	for _, pod := range v.Users(c) {
		together = append(together, v.Mounted(pod)...)
	}
	for _, other := range together {
		if !mayHaveOldVolume(other) || v.Class(other.Class) == nil {
			continue
		}
		if hold := v.oldVolumeOf(other); hold != nil {
			return hold
		}
	}
	return nil
}

func (v *View) oldVolumeOf(c *model.Claim) *Hold {
	pvs := v.unboundFor.Get(c.Key())
	slices.SortFunc(pvs, func(a, b *model.Volume) int { return cmp.Compare(a.Name, b.Name) })
	if i := slices.IndexFunc(pvs, func(pv *model.Volume) bool { return pv.ClaimUID == "" }); i >= 0 {
		return &Hold{
			Claim: c, Reserved: pvs[i],
			For:    fmt.Sprintf("PV %s, which is reserved for claim %s, to be bound", pvs[i].Name, c.Name),
			Advice: "The claim must have the PV's volume mode, and only access modes that the PV has. " + afreshAdvice(c),
		}
	}
	if node := v.NodeHinting(c.Key(), func(*model.Heartbeat, model.Hint) bool { return true }); node != "" {
		return &Hold{
			Claim:  c,
			For:    fmt.Sprintf("the volume that node %s has for claim %s from an earlier cluster", node, c.Name),
			Advice: fmt.Sprintf("To give the claim that data, run: %s --yes. %s", owner.AdoptCommand(node), afreshAdvice(c)),
		}
	}
	if i := slices.IndexFunc(pvs, func(pv *model.Volume) bool { return pv.Restored }); i >= 0 {
		const reserve = `{"spec":{"persistentVolumeReclaimPolicy":"Retain","claimRef":{"uid":null}}}`
		return &Hold{
			Claim:  c,
			For:    fmt.Sprintf("a decision about PV %s, which seems to have been restored from a backup for claim %s", pvs[i].Name, c.Name),
			Advice: fmt.Sprintf("To give the claim that data, run: kubectl patch pv %s --type=merge -p '%s'. %s", pvs[i].Name, reserve, afreshAdvice(c)),
		}
	}
	return nil
}

func afreshAdvice(c *model.Claim) string {
	return fmt.Sprintf("To start afresh with an empty volume, run: kubectl annotate pvc %s -n %s %s=true", c.Name, c.Namespace, names.StartAfresh)
}

// NodeHinting returns the first by name of the nodes that have a volume without a PV for a claim's key,
// and whose hint matches. It returns "" if there is none.
func (v *View) NodeHinting(claim string, match func(*model.Heartbeat, model.Hint) bool) (first string) {
	digest := model.Digest(claim)
	// After a rename the PV is still there, and the cluster is the same.
	lacksPV := func(hint model.Hint) bool {
		return !slices.ContainsFunc(v.unboundFor.Get(claim), func(pv *model.Volume) bool { return hint.IsOf(pv.UID) })
	}
	for _, h := range v.hinting.Get(digest) {
		matches := func(hint model.Hint) bool { return hint.Claim() == digest && lacksPV(hint) && match(h, hint) }
		if v.Nodes.Get(h.Node) == nil || !slices.ContainsFunc(h.Hints(), matches) {
			continue
		}
		if first == "" || h.Node < first {
			first = h.Node
		}
	}
	return first
}

// StandIns returns the PVs of moves that stand for a PV.
func (v *View) StandIns(pv string) []*model.Volume { return v.standIns.Get(pv) }

// OlderCopy says where moves have left an older copy of a PV's data, or returns "".
func (v *View) OlderCopy(pv *model.Volume) string {
	for _, standIn := range v.standIns.Get(pv.Name) {
		if node := v.Owner(standIn).Node; node != "" {
			return fmt.Sprintf("An older copy is on node %s, as PV %s.", node, standIn.Name)
		}
	}
	for _, h := range v.superseding.Get(pv.Name) {
		for id, lineage := range h.Superseded {
			if lineage == pv.Name && v.Nodes.Get(h.Node) != nil {
				return fmt.Sprintf("An older copy, left by a move, is on node %s as volume %s.", h.Node, id)
			}
		}
	}
	return ""
}

// InService reports whether a node says that the volume of a move's own PV has since been the claim's.
func (v *View) InService(node, pv string) bool {
	h := v.Heartbeat(node)
	return h != nil && slices.Contains(h.InService, pv)
}
