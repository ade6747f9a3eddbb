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
func (v *View) Owner(ctx context.Context, pv *model.Volume) (_ owner.Owner, err error) {
	others := func(options metav1.ListOptions) (nodes []owner.Node) {
		list, failed := v.API.CoreV1().Nodes().List(ctx, options)
		if failed != nil {
			err = fmt.Errorf("list the nodes that could hold volume %s: %w", pv.Name, failed)
			return nil
		}
		for _, node := range list.Items {
			if node.Name != v.NodeName {
				nodes = append(nodes, owner.Node{Name: node.Name, Labels: node.Labels})
			}
		}
		return nodes
	}
	var creator *owner.Node
	switch pv.Creator {
	case "":
	case v.NodeName:
		creator = new(v.Here())
	default:
		if found := others(metav1.ListOptions{FieldSelector: cache.Named(pv.Creator).Fields}); len(found) > 0 {
			creator = &found[0]
		}
	}
	held := owner.Of(pv, creator, func() []owner.Node {
		affinity := pv.Affinity.Parse()
		options := metav1.ListOptions{LabelSelector: affinity.Pins.String()}
		if affinity.PinnedName != "" {
			options.FieldSelector = cache.Named(affinity.PinnedName).Fields
		}
		if !affinity.Narrow() {
			options.Limit = 500 // Nobody inherits such a volume. These only go into the message.
		}
		return append(others(options), v.Here())
	})
	if err != nil {
		return owner.Owner{}, err
	}
	return held, nil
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
