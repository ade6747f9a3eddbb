package admin

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// planSnapshots sends to the adopting node the snapshots that are labelled with one of its former names.
func (ad *Admin) planSnapshots(ctx context.Context, s *survey.State, node string, formerNames sets.Set[string]) ([]AdoptionStep, error) {
	if formerNames.Len() == 0 {
		return nil, nil
	}
	contents := cache.New(ad.cluster.Sources.Snapshots.VolumeSnapshotContents(), cache.Selector{Labels: names.SnapshotNode}, model.ContentOf)
	err := contents.Load(ctx)
	if apierrors.IsForbidden(err) {
		const why = "you may not list VolumeSnapshotContents, so any that the node has are not relabelled"
		return []AdoptionStep{{Action: SkipVolume, Volume: "(snapshots)", Reason: why}}, nil
	}
	if err != nil {
		return nil, client.Failure(err, "list VolumeSnapshotContents")
	}
	var steps []AdoptionStep
	for _, c := range contents.List() {
		if c.Driver == s.Driver && formerNames.Has(c.Node) && s.Nodes.Get(c.Node) == nil {
			steps = append(steps, ad.planRelabel(c, node))
		}
	}
	return steps, nil
}

func (ad *Admin) planRelabel(c *model.Content, node string) AdoptionStep {
	ref := c.Subject()
	snapshot := "snapshot " + ref.Namespace + "/" + ref.Name
	step := AdoptionStep{Volume: c.SnapshotHandle, Content: c.Name}
	if names.Route(node) != node {
		return step.to(SkipVolume, "%s was on node %s, and this node's name is too long for a label", snapshot, c.Node)
	}
	step.do = func(ctx context.Context) error {
		marks := client.Fields{"labels": client.Fields{names.SnapshotNode: node}}
		err := patchMetadata(ctx, ad.cluster.Sources.Snapshots.VolumeSnapshotContents(), c.Name, marks)
		return client.Failure(err, "send "+snapshot+" to node "+node)
	}
	return step.to(RelabelSnapshot, "%s was on node %s", snapshot, c.Node)
}
