package admin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/lease"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

const listingTimeout = 30 * time.Second

// unmatchedVolumes asks a node's sidecar for its volumes that have no PV there. The command line cannot reach
// a node, so the question is an annotation on the Node, and the answer comes in the heartbeat, page by page.
func (ad *Admin) unmatchedVolumes(ctx context.Context, s *survey.State, node string) (volumes []model.FoundVolume, err error) {
	h := s.Heartbeat(node)
	if nodeState := s.NodeState(node); nodeState != placement.Serving && nodeState != placement.Failing {
		return nil, fmt.Errorf("node %s cannot say which volumes it has: %s", node, nodeState)
	}
	ask := func(ctx context.Context, request any) error {
		marks := client.Fields{"annotations": client.Fields{names.ListRequest(s.Driver): request}}
		return patchMetadata(ctx, ad.cluster.API.CoreV1().Nodes(), node, marks)
	}
	defer func() {
		withdrawErr := ask(context.WithoutCancel(ctx), nil)
		err = errors.Join(err, withdrawErr)
	}()

	lastID := ""
	for {
		request := rand.Text() + " " + lastID
		if err := ask(ctx, request); err != nil {
			return nil, err
		}
		page, err := ad.awaitPage(ctx, h, s.Driver, request)
		if err != nil {
			return nil, fmt.Errorf("ask node %s for its volumes: %w", node, err)
		}
		volumes = append(volumes, page.Volumes...)
		if !page.More || len(page.Volumes) == 0 {
			return volumes, nil
		}
		lastID = volumes[len(volumes)-1].ID
	}
}

func (ad *Admin) awaitPage(ctx context.Context, h *model.Heartbeat, driver, request string) (page *model.Listing, err error) {
	err = wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, listingTimeout, false, func(ctx context.Context) (bool, error) {
		report, err := lease.LastReport(ctx, ad.cluster.API.CoordinationV1().Leases(h.Namespace), driver, h.Node)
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
