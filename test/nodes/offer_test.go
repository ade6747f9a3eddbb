//go:build nodes

package nodes

import (
	"context"
	"fmt"
	"slices"
	"testing"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// An offer is what the scheduler can see of a node's storage.
type offer struct {
	label, capacity bool
	// registered means that kubelet lists the driver in the CSINode.
	registered bool
}

func (l *lab) awaitOffer(t testing.TB, node string, want offer) {
	t.Helper()
	eventually(t, fmt.Sprintf("%s shows %+v", node, want), func() error {
		got, err := l.offerOf(t.Context(), node)
		if err == nil && got != want {
			return fmt.Errorf("it shows %+v", got)
		}
		return err
	})
}

func (l *lab) offerOf(ctx context.Context, name string) (offer, error) {
	node, err := l.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return offer{}, err
	}
	csiNode, err := l.Client.StorageV1().CSINodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return offer{}, err
	}
	capacities, err := l.Client.StorageV1().CSIStorageCapacities(releaseNamespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return offer{}, err
	}
	return offer{
		label: node.Labels["ready.csi-node-provisioner.io/"+driverName] == "true",
		capacity: slices.ContainsFunc(capacities.Items, func(c storagev1.CSIStorageCapacity) bool {
			return c.StorageClassName == "local" && c.NodeTopology.MatchLabels[driverName+"/node"] == name
		}),
		registered: slices.ContainsFunc(csiNode.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driverName }),
	}, nil
}
