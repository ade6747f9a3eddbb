package driver

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// pageTokenPrefix is followed by the last name of the previous page, which
// stays a valid position however the list changes.
const pageTokenPrefix = "after:"

// controllerServer may assume that a request has passed admit.
type controllerServer struct {
	csi.UnimplementedControllerServer
	config Config
	store  *store
}

func (s *controllerServer) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	offered := map[csi.ControllerServiceCapability_RPC_Type]bool{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME:     true,
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME: s.config.PublishUnpublish,
		csi.ControllerServiceCapability_RPC_GET_CAPACITY:             !s.config.NoGetCapacity,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES:             !s.config.NoListVolumes,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME:             !s.config.NoClone,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT:   !s.config.NoSnapshots,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME:            !s.config.NoControllerExpansion,
		csi.ControllerServiceCapability_RPC_MODIFY_VOLUME:            !s.config.NoModifyVolume,
		csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER: !s.config.NoSingleNodeMultiWriter,
	}
	reply := &csi.ControllerGetCapabilitiesResponse{}
	for _, t := range slices.Sorted(maps.Keys(offered)) {
		if offered[t] {
			reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{
				Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: t}},
			})
		}
	}
	return reply, nil
}

func (s *controllerServer) CreateVolume(_ context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	const defaultBytes = 1 << 20
	if requisite := req.GetAccessibilityRequirements().GetRequisite(); len(requisite) > 0 && !slices.ContainsFunc(requisite, s.isWithin) {
		return nil, status.Errorf(codes.ResourceExhausted, "node %s is in none of the requisite topologies", s.config.NodeID)
	}
	limit := req.GetCapacityRange().GetLimitBytes()
	v, err := s.store.createVolume(Volume{
		ID:                s.config.idFor(req),
		Name:              req.GetName(),
		Bytes:             cmp.Or(req.GetCapacityRange().GetRequiredBytes(), limit, defaultBytes),
		Pool:              req.GetParameters()[PoolParameter],
		Block:             req.GetVolumeCapabilities()[0].GetBlock() != nil,
		SourceVolume:      req.GetVolumeContentSource().GetVolume().GetVolumeId(),
		SourceSnapshot:    req.GetVolumeContentSource().GetSnapshot().GetSnapshotId(),
		MutableParameters: req.GetMutableParameters(),
	})
	if err != nil {
		return nil, s.config.profile().reword(err)
	}
	if limit > 0 && v.Bytes > limit {
		return nil, status.Errorf(codes.AlreadyExists, "%s exists with %d bytes", v.Name, v.Bytes)
	}
	return &csi.CreateVolumeResponse{Volume: s.describe(v)}, nil
}

func (s *controllerServer) DeleteVolume(_ context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if !strings.HasSuffix(req.GetVolumeId(), s.store.idSuffix()) {
		return nil, status.Errorf(codes.FailedPrecondition, "%s is another node's volume", req.GetVolumeId())
	}
	return &csi.DeleteVolumeResponse{}, s.store.remove(volumes, req.GetVolumeId())
}

func (s *controllerServer) ControllerExpandVolume(_ context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	v, err := s.store.update(req.GetVolumeId(), growTo(req.GetCapacityRange()))
	if err != nil {
		return nil, err
	}
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: v.Bytes, NodeExpansionRequired: s.config.NodeExpansionRequired}, nil
}

func growTo(size *csi.CapacityRange) func(*Volume) {
	return func(v *Volume) { v.Bytes = max(v.Bytes, size.GetRequiredBytes()) }
}

func (s *controllerServer) ControllerModifyVolume(_ context.Context, req *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	_, err := s.store.update(req.GetVolumeId(), func(v *Volume) {
		merged := map[string]string{} // Readers may still hold the old map.
		maps.Copy(merged, v.MutableParameters)
		maps.Copy(merged, req.GetMutableParameters())
		v.MutableParameters = merged
	})
	return &csi.ControllerModifyVolumeResponse{}, err
}

func (s *controllerServer) GetCapacity(_ context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	if !s.isWithin(req.GetAccessibleTopology()) {
		return &csi.GetCapacityResponse{}, nil
	}
	free, size := s.store.space(cmp.Or(req.GetParameters()[PoolParameter], DefaultPool))
	reply := &csi.GetCapacityResponse{AvailableCapacity: free}
	if s.config.profile().poolAsMaxVolume {
		reply.MaximumVolumeSize = wrapperspb.Int64(size)
	}
	return reply, nil
}

func (s *controllerServer) ListVolumes(_ context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	after, ok := strings.CutPrefix(req.GetStartingToken(), pageTokenPrefix)
	if !ok && after != "" {
		return nil, status.Errorf(codes.Aborted, "unknown starting token %q", after)
	}
	all := s.store.list(volumes)
	if s.config.profile().listsEphemeral {
		all = append(all, Volume{ID: EphemeralID, Name: "~inline"}) // The name keeps the list in order.
	}
	page := slices.DeleteFunc(all, func(v Volume) bool { return v.Name <= after })

	reply := &csi.ListVolumesResponse{}
	if size := int(req.GetMaxEntries()); size > 0 && len(page) > size {
		page = page[:size]
		reply.NextToken = pageTokenPrefix + page[size-1].Name
	}
	for _, v := range page {
		reply.Entries = append(reply.Entries, &csi.ListVolumesResponse_Entry{Volume: s.describe(v)})
	}
	return reply, nil
}

func (s *controllerServer) ValidateVolumeCapabilities(_ context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if _, err := s.store.get(volumes, req.GetVolumeId()); err != nil && !s.config.ConfirmAnyID {
		return nil, err
	}
	return &csi.ValidateVolumeCapabilitiesResponse{
		Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: req.GetVolumeCapabilities()},
	}, nil
}

func (s *controllerServer) ControllerPublishVolume(_ context.Context, req *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	if req.GetNodeId() != s.config.NodeID {
		return nil, status.Errorf(codes.NotFound, "this is node %s, not %s", s.config.NodeID, req.GetNodeId())
	}
	_, err := s.store.get(volumes, req.GetVolumeId())
	return &csi.ControllerPublishVolumeResponse{}, err
}

func (s *controllerServer) ControllerUnpublishVolume(context.Context, *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	return &csi.ControllerUnpublishVolumeResponse{}, nil
}

func (s *controllerServer) CreateSnapshot(_ context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	snapshot, err := s.store.createSnapshot(req.GetName(), req.GetSourceVolumeId())
	if err != nil {
		return nil, err
	}
	return &csi.CreateSnapshotResponse{Snapshot: &csi.Snapshot{
		SnapshotId:     snapshot.ID,
		SourceVolumeId: snapshot.SourceVolume,
		SizeBytes:      snapshot.Bytes,
		CreationTime:   timestamppb.New(snapshot.Created),
		ReadyToUse:     true,
	}}, nil
}

func (s *controllerServer) DeleteSnapshot(_ context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	return &csi.DeleteSnapshotResponse{}, s.store.remove(snapshots, req.GetSnapshotId())
}

// isWithin says whether this node is part of a topology. A key that the driver
// never reported matches nothing.
func (s *controllerServer) isWithin(topology *csi.Topology) bool {
	return containsAll(s.config.Topology, topology.GetSegments())
}

func (s *controllerServer) describe(v Volume) *csi.Volume {
	described := &csi.Volume{
		VolumeId:      v.ID,
		CapacityBytes: v.Bytes,
		VolumeContext: map[string]string{PoolParameter: v.Pool},
		ContentSource: contentSource(v),
	}
	if s.config.WholeDisk {
		_, described.CapacityBytes = s.store.space(v.Pool)
	}
	if topology := s.config.topology(); topology != nil && !s.config.profile().noAffinity {
		described.AccessibleTopology = []*csi.Topology{topology}
	}
	return described
}

// topology returns a copy, because faults may edit the reply that carries it.
func (c Config) topology() *csi.Topology {
	if len(c.Topology) == 0 {
		return nil
	}
	return &csi.Topology{Segments: maps.Clone(c.Topology)}
}

func contentSource(v Volume) *csi.VolumeContentSource {
	switch {
	case v.SourceVolume != "":
		return &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: v.SourceVolume},
		}}
	case v.SourceSnapshot != "":
		return &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: v.SourceSnapshot},
		}}
	default:
		return nil
	}
}
