package state

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// Here returns this node, for package owner.
func (v *View) Here() owner.Node { return owner.Node{Name: v.NodeName, Labels: v.Labels()} }

// Owner says which node holds a PV's volume, whatever its route says. For
// one that this node did not make, it reads the other nodes that could, live.
func (v *View) Owner(ctx context.Context, pv *model.Volume) (owner.Owner, error) {
	creator, err := v.creatorOf(ctx, pv)
	if err != nil {
		return owner.Owner{}, err
	}
	held := owner.Of(pv, creator, func() []owner.Node {
		var others []owner.Node
		others, err = v.otherNodes(ctx, pv, mayBeAdmitted(pv))
		return append(others, v.Here())
	})
	if err != nil {
		return owner.Owner{}, err
	}
	return held, nil
}

// creatorOf returns the node that made a PV, or nil if there is none of that name.
func (v *View) creatorOf(ctx context.Context, pv *model.Volume) (*owner.Node, error) {
	switch pv.Creator {
	case "":
		return nil, nil
	case v.NodeName:
		return new(v.Here()), nil
	}
	found, err := v.otherNodes(ctx, pv, metav1.ListOptions{FieldSelector: cache.Named(pv.Creator).Fields})
	if len(found) == 0 {
		return nil, err
	}
	return &found[0], nil
}

// mayBeAdmitted selects the nodes that a PV's affinity may admit.
func mayBeAdmitted(pv *model.Volume) metav1.ListOptions {
	affinity := pv.Affinity.Parse()
	options := metav1.ListOptions{LabelSelector: affinity.Pins.String()}
	if affinity.PinnedName != "" {
		options.FieldSelector = cache.Named(affinity.PinnedName).Fields
	}
	if !affinity.Narrow() {
		options.Limit = 500 // Nobody inherits such a volume. These only go into the message.
	}
	return options
}

func (v *View) otherNodes(ctx context.Context, pv *model.Volume, options metav1.ListOptions) ([]owner.Node, error) {
	list, err := v.API.CoreV1().Nodes().List(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("list the nodes that could hold volume %s: %w", pv.Name, err)
	}
	var nodes []owner.Node
	for _, node := range list.Items {
		if node.Name != v.NodeName {
			nodes = append(nodes, owner.Node{Name: node.Name, Labels: node.Labels})
		}
	}
	return nodes, nil
}

// Locate returns the node that a source can be copied on, or "" for any.
func (v *View) Locate(ctx context.Context, data datasource.Data) (string, error) {
	return data.Where(func(pv *model.Volume) (owner.Owner, error) { return v.Owner(ctx, pv) })
}

// Holds reports whether an ordinary PV's volume is on this node.
func (v *View) Holds(ctx context.Context, pv *model.Volume) (bool, error) {
	if !owner.MayHold(pv, v.Here()) {
		return false, nil
	}
	held, err := v.Owner(ctx, pv)
	return held.Node == v.NodeName, err
}

// HeldVolume returns the PV that a claim is bound to, if its volume is on this node, and otherwise nil.
func (v *View) HeldVolume(ctx context.Context, c *Claim) (*Volume, error) {
	pv := v.Volumes.Get(c.Volume)
	if pv == nil || pv.ClaimUID != c.UID {
		return nil, nil
	}
	if holds, err := v.Holds(ctx, pv.Volume); err != nil || !holds {
		return nil, err
	}
	return pv, nil
}

// OnWorkable has handle called for the claims that may have become possible to work on: when their PV arrives, or the driver returns.
func (v *View) OnWorkable(handle func(*Claim)) {
	v.Volumes.OnChange(func(old, current *Volume) {
		if current != nil && (old == nil || old.UID != current.UID) {
			handle(v.Claims.Get(current.Claim))
		}
	})
	v.Driver.OnChange(func() {
		for _, c := range v.Claims.List() {
			handle(c)
		}
	})
}
