// Package survey reads a cluster once, for the commands that people run: which drivers
// it has, and the state of each. It also lays out their reports. It changes nothing.
package survey

import (
	"context"
	"fmt"

	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Cluster is reached with a user's own credentials, which must list the objects that the coordinator watches.
type Cluster struct {
	API     kubernetes.Interface
	Sources datasource.Client
	Moves   v1alpha1.Client
}

// Connect returns the cluster behind config. It sends no request.
func Connect(config *rest.Config) (*Cluster, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.Burst = 500, 1000
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	snapshots, err := snapshotclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	via, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	moves, err := v1alpha1.NewClient(config, via)
	if err != nil {
		return nil, err
	}
	return &Cluster{API: client, Moves: moves, Sources: datasource.Client{Core: client.CoreV1(), Snapshots: snapshots}}, nil
}

func (cl *Cluster) leases(ctx context.Context, selector string) ([]coordinationv1.Lease, error) {
	list, err := cl.API.CoordinationV1().Leases(metav1.NamespaceAll).List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, fmt.Errorf("list Leases: %w", err)
	}
	return list.Items, nil
}

// LeasesOf lists a driver's Leases in all namespaces.
func (cl *Cluster) LeasesOf(ctx context.Context, driver string) ([]coordinationv1.Lease, error) {
	selector, err := labels.ValidatedSelectorFromSet(labels.Set{names.DriverLabel: driver})
	if err != nil {
		return nil, fmt.Errorf("%q is not the name of a CSI driver", driver)
	}
	return cl.leases(ctx, selector.String())
}
