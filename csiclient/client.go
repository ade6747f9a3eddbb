// Package csiclient talks to one CSI driver over gRPC. It is the only reader of
// gRPC status codes, and knows nothing about Kubernetes objects.
package csiclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

// A Client calls one driver. It reconnects when the driver restarts, and is
// safe for concurrent use. Each call ends after the client's timeout.
type Client struct {
	conn       *grpc.ClientConn
	controller csi.ControllerClient
}

// An Observer is told of every finished call except probes.
type Observer func(method string, err error, took time.Duration)

// New returns a client for the driver at address, a socket path or a gRPC
// target. It does not wait for the driver. observe may be nil.
func New(address string, timeout time.Duration, observe Observer) (*Client, error) {
	if strings.HasPrefix(address, "/") {
		address = "unix://" + address
	}
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 100*time.Millisecond, time.Second
	conn, err := grpc.NewClient(address,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 5 * time.Second}),
		grpc.WithIdleTimeout(0),
		grpc.WithChainUnaryInterceptor(limit(timeout), report(observe), redact),
	)
	if err != nil {
		return nil, fmt.Errorf("CSI address %q: %w", address, err)
	}
	return &Client{conn: conn, controller: csi.NewControllerClient(conn)}, nil
}

// Close ends the connection and any calls in flight.
func (c *Client) Close() error { return c.conn.Close() }

// Create makes a volume, or returns the one that already has this name. Pass
// the error to OutcomeOf to learn what may be done next.
func (c *Client) Create(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.Volume, error) {
	reply, err := c.controller.CreateVolume(ctx, req)
	if err != nil {
		return nil, err
	}
	if reply.GetVolume().GetVolumeId() == "" {
		return nil, errors.New("the driver's reply to CreateVolume has no volume ID")
	}
	return reply.GetVolume(), nil
}

// Delete removes a volume. Removing one that does not exist succeeds.
//
// The specification asks for success then, but some drivers answer NotFound. Others answer that
// when the volume's pool is missing, so it counts only if no other call contradicts it.
func (c *Client) Delete(ctx context.Context, id string, secrets map[string]string) error {
	_, err := c.controller.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: id, Secrets: secrets})
	if OutcomeOf(err) != Missing {
		return err
	}
	has, unconfirmed := c.stillHas(ctx, id, secrets)
	switch {
	case unconfirmed != nil:
		return fmt.Errorf("%w, and the driver cannot confirm that the volume is gone: %s", err, unconfirmed.Error())
	case has:
		return fmt.Errorf("%w, although the driver still has the volume", err)
	}
	return nil
}

// stillHas reports whether the driver lists a volume or, if it cannot list, finds it by its ID.
func (c *Client) stillHas(ctx context.Context, id string, secrets map[string]string) (bool, error) {
	ids, err := c.VolumeIDs(ctx)
	if !unimplemented(err) && !errors.Is(err, errEndlessList) {
		return slices.Contains(ids, id), err
	}
	anyUse := &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}
	request := &csi.ValidateVolumeCapabilitiesRequest{VolumeId: id, Secrets: secrets, VolumeCapabilities: []*csi.VolumeCapability{anyUse}}
	_, err = c.controller.ValidateVolumeCapabilities(ctx, request)
	switch OutcomeOf(err) {
	case Done:
		return true, nil
	case Missing, Invalid:
		return false, nil
	default:
		return false, err
	}
}

// Expand grows a volume.
func (c *Client) Expand(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	return c.controller.ControllerExpandVolume(ctx, req)
}

// Modify changes a volume's mutable parameters.
func (c *Client) Modify(ctx context.Context, req *csi.ControllerModifyVolumeRequest) error {
	_, err := c.controller.ControllerModifyVolume(ctx, req)
	return err
}

// Capacity is the room that a driver has for volumes with given parameters.
type Capacity struct {
	Available int64
	// MaxVolume is the largest single volume, or nil if the driver does not say.
	MaxVolume *int64
}

// ErrNegativeCapacity is what Capacity returns for a pool that is overcommitted.
var ErrNegativeCapacity = errors.New("the driver reports a negative capacity")

// Capacity asks how much room there is within a topology segment.
func (c *Client) Capacity(ctx context.Context, parameters, segment map[string]string) (Capacity, error) {
	req := &csi.GetCapacityRequest{Parameters: parameters}
	if len(segment) > 0 {
		req.AccessibleTopology = &csi.Topology{Segments: segment}
	}
	reply, err := c.controller.GetCapacity(ctx, req)
	if err != nil {
		return Capacity{}, err
	}
	if least := min(reply.GetAvailableCapacity(), reply.GetMaximumVolumeSize().GetValue()); least < 0 {
		return Capacity{}, fmt.Errorf("%w, %d", ErrNegativeCapacity, least)
	}
	capacity := Capacity{Available: reply.GetAvailableCapacity()}
	if largest := reply.GetMaximumVolumeSize(); largest != nil {
		capacity.MaxVolume = new(largest.GetValue())
	}
	return capacity, nil
}

// Lacks reports whether the driver says that it does not have a volume. It asks through
// ValidateVolumeCapabilities, which every driver must implement. An error means that the call is in doubt.
func (c *Client) Lacks(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (bool, error) {
	_, err := c.controller.ValidateVolumeCapabilities(ctx, req)
	if OutcomeOf(err) == InDoubt {
		return false, err
	}
	return OutcomeOf(err) == Missing, nil
}

// maxListReply is the largest reply to ListVolumes. Asking for pages would not do, as some drivers refuse that.
const maxListReply = 64 << 20

var errEndlessList = errors.New("the driver's ListVolumes repeats a page token")

// VolumeIDs lists every volume that the driver holds.
func (c *Client) VolumeIDs(ctx context.Context) ([]string, error) {
	var ids []string
	seen := map[string]bool{}
	for token := ""; !seen[token]; {
		seen[token] = true
		reply, err := c.controller.ListVolumes(ctx, &csi.ListVolumesRequest{StartingToken: token}, grpc.MaxCallRecvMsgSize(maxListReply))
		if err != nil {
			return nil, err
		}
		for _, entry := range reply.GetEntries() {
			ids = append(ids, entry.GetVolume().GetVolumeId())
		}
		token = reply.GetNextToken()
		if token == "" {
			return ids, nil
		}
	}
	return nil, errEndlessList
}
