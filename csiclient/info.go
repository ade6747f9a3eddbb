package csiclient

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/rpc"
	"google.golang.org/grpc/connectivity"
)

// Info is what a driver says about itself and its node.
type Info struct {
	Name   string
	NodeID string
	// Segment is the node's topology. It is empty for a driver without one.
	Segment map[string]string
	Can     Capabilities
}

// Capabilities are the optional parts of CSI that a driver implements.
type Capabilities struct {
	Provision             bool
	Topology              bool
	Capacity              bool
	List                  bool
	Clone                 bool
	Restore               bool
	Modify                bool
	Attach                bool
	ControllerExpand      bool
	NodeExpand            bool
	Stage                 bool
	SingleNodeMultiWriter bool
}

// Info asks the driver who it is and what it can do.
func (c *Client) Info(ctx context.Context) (Info, error) {
	name, err := rpc.GetDriverName(ctx, c.conn)
	if err != nil {
		return Info{}, fmt.Errorf("GetPluginInfo: %w", err)
	}
	can, err := c.capabilities(ctx)
	if err != nil {
		return Info{}, err
	}
	node, err := csi.NewNodeClient(c.conn).NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
	if err != nil {
		return Info{}, fmt.Errorf("NodeGetInfo: %w", err)
	}
	return Info{Name: name, NodeID: node.GetNodeId(), Segment: node.GetAccessibleTopology().GetSegments(), Can: can}, nil
}

func (c *Client) capabilities(ctx context.Context) (Capabilities, error) {
	plugin, err := rpc.GetPluginCapabilities(ctx, c.conn)
	if err != nil {
		return Capabilities{}, fmt.Errorf("GetPluginCapabilities: %w", err)
	}
	controller, err := rpc.GetControllerCapabilities(ctx, c.conn)
	if err != nil && !unimplemented(err) {
		return Capabilities{}, fmt.Errorf("ControllerGetCapabilities: %w", err)
	}
	node, err := csi.NewNodeClient(c.conn).NodeGetCapabilities(ctx, &csi.NodeGetCapabilitiesRequest{})
	if err != nil && !unimplemented(err) {
		return Capabilities{}, fmt.Errorf("NodeGetCapabilities: %w", err)
	}
	nodeCan := func(call csi.NodeServiceCapability_RPC_Type) bool {
		return slices.ContainsFunc(node.GetCapabilities(), func(c *csi.NodeServiceCapability) bool { return c.GetRpc().GetType() == call })
	}
	return Capabilities{
		Provision:             controller[csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME],
		Topology:              plugin[csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS],
		Capacity:              controller[csi.ControllerServiceCapability_RPC_GET_CAPACITY],
		List:                  controller[csi.ControllerServiceCapability_RPC_LIST_VOLUMES],
		Clone:                 controller[csi.ControllerServiceCapability_RPC_CLONE_VOLUME],
		Restore:               controller[csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT],
		Modify:                controller[csi.ControllerServiceCapability_RPC_MODIFY_VOLUME],
		Attach:                controller[csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME],
		ControllerExpand:      controller[csi.ControllerServiceCapability_RPC_EXPAND_VOLUME],
		SingleNodeMultiWriter: controller[csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER],
		NodeExpand:            nodeCan(csi.NodeServiceCapability_RPC_EXPAND_VOLUME),
		Stage:                 nodeCan(csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME),
	}, nil
}

// Probe returns nil if the driver answers and is ready.
func (c *Client) Probe(ctx context.Context) error {
	ready, err := rpc.Probe(ctx, c.conn)
	switch {
	case unimplemented(err):
		return nil
	case err == nil && !ready:
		return errors.New("the driver says that it is not ready")
	}
	return err
}

// WaitForLoss blocks until the connection is lost or ctx ends, and reports
// whether it was lost. It catches a restart that falls between two probes.
func (c *Client) WaitForLoss(ctx context.Context) bool {
	return c.conn.WaitForStateChange(ctx, connectivity.Ready)
}

// Connected reports whether something listens at the driver's address.
func (c *Client) Connected() bool { return c.conn.GetState() == connectivity.Ready }
