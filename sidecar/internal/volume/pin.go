package volume

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// sharingLasts is how long it is taken to hold that other nodes do or do not have this node's topology.
const sharingLasts = time.Minute

// A Pinner finds the labels that single out a node. The scheduler matches a PV's
// affinity against a node's labels alone, so the node's name would not do.
type Pinner struct {
	Node    string
	Segment topology.Segment
	// Labels returns the Node's labels.
	Labels func() map[string]string
	Nodes  typedcorev1.NodeInterface

	mu      sync.Mutex
	shared  bool
	checked time.Time
}

// Pin returns the part of the driver's topology that is this node's alone or, lacking one, the
// hostname label. The driver's is better, as it may follow the disk when the node is renamed.
func (p *Pinner) Pin(ctx context.Context) (topology.Segment, error) {
	if own := p.Segment.OfNode(p.Node); len(own) > 0 {
		shared, err := p.isShared(ctx, own)
		if err != nil {
			return nil, err
		}
		if !shared {
			return own, nil
		}
	}
	hostname := p.Labels()[corev1.LabelHostname]
	if hostname == "" {
		return nil, fmt.Errorf("the driver's topology does not single out node %s, and the Node has no %s label to pin the volume by; "+
			"add that label, or annotate the class with %s=driver", p.Node, corev1.LabelHostname, names.NodeAffinity)
	}
	return topology.Segment{corev1.LabelHostname: hostname}, nil
}

func (p *Pinner) isShared(ctx context.Context, own topology.Segment) (bool, error) {
	if slices.Contains(slices.Collect(maps.Values(own)), p.Node) {
		return false, nil // Most drivers go by the node's name, which spares the list.
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.shared || time.Since(p.checked) < sharingLasts {
		return p.shared, nil
	}
	list, err := p.Nodes.List(ctx, metav1.ListOptions{LabelSelector: own.String(), ResourceVersion: "0"})
	if err != nil {
		return false, fmt.Errorf("look for other nodes with topology %s: %w", own, err)
	}
	p.shared = slices.ContainsFunc(list.Items, func(node corev1.Node) bool { return node.Name != p.Node })
	p.checked = time.Now()
	return p.shared, nil
}

// pinOf returns the labels that a PV's affinity demands of every node.
func pinOf(pv *corev1.PersistentVolume) topology.Segment {
	return topology.Segment(maps.Clone(model.AffinityOf(pv.Spec.NodeAffinity).Parse().Pins))
}

// pinned narrows the topologies that a driver reports for a volume to the node with this pin and this segment.
func pinned(accessible []*csi.Topology, pin, here topology.Segment) *corev1.VolumeNodeAffinity {
	if len(pin) == 0 {
		return topology.Affinity(accessible)
	}
	for key := range pin {
		if value, reported := here[key]; reported {
			pin[key] = value // It may have changed since the plan was recorded.
		}
	}
	if len(accessible) == 1 {
		maps.Copy(pin, accessible[0].GetSegments())
	}
	return pin.Affinity()
}
