package kept

import (
	"fmt"
	"slices"
	"strings"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// OnDrain says what a volume does to the drain of a node.
func (v Volume) OnDrain(node *model.Node) model.OnDrain {
	ephemeral := v.claimed() && v.Claim.Ephemeral && v.disposable()
	switch {
	case v.moving():
		return model.DrainHolds
	case v.EveryNode || ephemeral:
		return model.DrainStays
	case v.Class != nil && v.Class.OnDrain != "":
		return v.Class.OnDrain
	case v.expendable() || !node.Drain.Managed:
		return model.DrainStays
	}
	return model.DrainHolds
}

// moving reports whether the PV is either end of a move that is under way.
func (v Volume) moving() bool {
	staged := v.StandsFor() != "" && v.claimed() && strings.HasPrefix(v.Claim.Name, names.MovePrefix)
	return staged || v.MovedBy() != ""
}

// A Hold is all that keeps a node from being drained. Claims are given by their keys.
type Hold struct {
	// Moving claims are in a move from or to the node, ToMove ones move once it is drained, and Staying ones need a person.
	Moving, ToMove, Staying []string
	// Retained are the PVs without a claim, and Retired those of old volumes that a move has yet to delete.
	Retained, Retired []string
	// Deleting volumes hold a node that is held already, so that its sidecar is still there to delete them.
	Deleting, WithoutPV, Snapshots int
}

// HoldOf works the hold on a node out from its PVs, and from what Count has found besides.
func HoldOf(node *model.Node, volumes []Volume, data Data) (h Hold) {
	if node.Drain.Allowed {
		return h
	}
	for _, v := range volumes {
		h.add(v, v.OnDrain(node))
	}
	if node.Drain.Managed {
		h.WithoutPV, h.Snapshots = data.WithoutPV, data.Snapshots
	}
	for _, list := range []*[]string{&h.Moving, &h.ToMove, &h.Staying, &h.Retained, &h.Retired} {
		slices.Sort(*list)
		*list = slices.Compact(*list)
	}
	return h
}

func (h *Hold) add(v Volume, onDrain model.OnDrain) {
	switch {
	case onDrain == model.DrainStays:
	case v.moving():
		h.Moving = append(h.Moving, v.MovedClaim)
	case v.claimed() && onDrain == model.DrainMoves:
		h.ToMove = append(h.ToMove, v.Claim.Key())
	case v.claimed():
		h.Staying = append(h.Staying, v.Claim.Key())
	case v.RetiredFrom() != "":
		h.Retired = append(h.Retired, v.Name)
	case v.Deletable && v.Provisioned:
		h.Deleting++
	case !v.Superseded:
		h.Retained = append(h.Retained, v.Name)
	}
}

// Lasting reports whether there is a reason to begin holding the node.
func (h Hold) Lasting() bool { return h.Count() > h.Deleting }

// Count counts the reasons.
func (h Hold) Count() int {
	return len(h.Moving) + len(h.ToMove) + len(h.Staying) + len(h.Retained) + len(h.Retired) + h.Deleting + h.WithoutPV + h.Snapshots
}

// NeedsAPerson reports whether a drain would wait for good.
func (h Hold) NeedsAPerson() bool { return len(h.Staying)+len(h.Retained)+h.WithoutPV+h.Snapshots > 0 }

// String names what holds the node.
func (h Hold) String() string {
	var parts []string
	list := func(format string, items []string) {
		if len(items) > 0 {
			parts = append(parts, fmt.Sprintf(format, model.FirstFew(items)))
		}
	}
	count := func(number int, noun, rest string) {
		if number > 0 {
			parts = append(parts, model.Count(number, noun)+rest)
		}
	}
	list("the volume of %s", h.Staying)
	list("the retained PV %s", h.Retained)
	count(h.WithoutPV, "volume", " without a PV")
	count(h.Snapshots, "snapshot", "")
	list("the move of %s", h.Moving)
	list("the volume of %s, which a drain moves", h.ToMove)
	list("the old volume %s, which goes once its pods are Ready and no snapshot needs it", h.Retired)
	count(h.Deleting, "volume", " being deleted")
	return strings.Join(parts, "; ")
}

// WaysOut says what lets a node's drain pass.
func (h Hold) WaysOut(node string) string {
	allow := fmt.Sprintf("To let it pass as it is, and lose the data if the machine goes, run: kubectl annotate node %s %s=allowed", node, names.Drain)
	if !h.NeedsAPerson() {
		return "It passes once the data has left. " + allow
	}
	return fmt.Sprintf("Delete what is not needed, and move the claims with: csi-node-provisioner move node/%s. %s", node, allow)
}
