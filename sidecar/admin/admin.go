// Package admin does the work of the commands that change a cluster: adopt, cleanup and move.
package admin

import (
	"context"

	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// An Admin changes one cluster, with its user's credentials.
type Admin struct {
	cluster *survey.Cluster
}

// New returns an admin for the cluster behind config.
func New(config *rest.Config) (*Admin, error) {
	cluster, err := survey.Connect(config)
	if err != nil {
		return nil, err
	}
	return &Admin{cluster: cluster}, nil
}

func (ad *Admin) live() client.Live { return client.Live{API: ad.cluster.API.CoreV1()} }

func patchMetadata[T any](ctx context.Context, api client.Patcher[T], name string, metadata client.Fields) error {
	return client.Merge(ctx, api, name, client.Fields{"metadata": metadata})
}
