package inspect

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

const listingTimeout = 30 * time.Second

// unmatchedVolumes asks a node's sidecar for its volumes that have no PV there. The command line cannot reach
// a node, so the question is an annotation on the Node, and the answer comes in the heartbeat, page by page.
func (i *Inspector) unmatchedVolumes(ctx context.Context, s *clusterState, node string) (volumes []model.FoundVolume, err error) {
	h := s.Heartbeat(node)
	switch nodeState := s.NodeState(node); {
	case nodeState != placement.Serving && nodeState != placement.Failing:
		return nil, fmt.Errorf("node %s cannot say which volumes it has: %s", node, nodeState)
	case h.Journal == nil:
		return nil, fmt.Errorf("the sidecar on node %s is too old to say which volumes it has; upgrade it first", node)
	}
	ask := func(ctx context.Context, request any) error {
		patch := client.Patch(client.Fields{"metadata": client.Fields{"annotations": client.Fields{names.ListRequest(s.Driver): request}}})
		_, err := i.client.CoreV1().Nodes().Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	}
	defer func() { err = errors.Join(err, ask(context.WithoutCancel(ctx), nil)) }()

	for after := ""; ; after = volumes[len(volumes)-1].ID {
		request := rand.Text() + " " + after
		if err := ask(ctx, request); err != nil {
			return nil, err
		}
		page, err := i.awaitPage(ctx, h, s.Driver, request)
		if err != nil {
			return nil, fmt.Errorf("ask node %s for its volumes: %w", node, err)
		}
		if volumes = append(volumes, page.Volumes...); !page.More || len(page.Volumes) == 0 {
			return volumes, nil
		}
	}
}

func (i *Inspector) awaitPage(ctx context.Context, h *model.Heartbeat, driver, request string) (page *model.Listing, err error) {
	err = wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, listingTimeout, false, func(ctx context.Context) (bool, error) {
		report, err := lease.LastReport(ctx, i.client.CoordinationV1().Leases(h.Namespace), driver, h.Node)
		if report != nil {
			page = report.Listing
		}
		return page != nil && page.Request == request, err
	})
	switch {
	case wait.Interrupted(err):
		return nil, fmt.Errorf("its sidecar did not answer within %s", listingTimeout)
	case err == nil && page.Error != "":
		return nil, errors.New(page.Error)
	}
	return page, err
}
