package driver

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/mount-utils"
)

// nodeServer may assume that a request has passed admit.
type nodeServer struct {
	csi.UnimplementedNodeServer
	config  Config
	store   *store
	mounter func() mount.Interface // Lazy, because making one probes the system.

	mu        sync.Mutex
	published map[string]string   // Volume IDs by target path, since the driver started.
	devices   map[string]*os.File // The loop devices of published block volumes, by ID.
}

func newNodeServer(config Config, store *store) *nodeServer {
	return &nodeServer{
		config:    config,
		store:     store,
		mounter:   sync.OnceValue(func() mount.Interface { return mount.NewWithoutSystemd("") }),
		published: map[string]string{},
		devices:   map[string]*os.File{},
	}
}

func (s *nodeServer) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: s.config.NodeID, AccessibleTopology: s.config.topology()}, nil
}

func (s *nodeServer) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	reply := &csi.NodeGetCapabilitiesResponse{}
	offer := func(t csi.NodeServiceCapability_RPC_Type) {
		reply.Capabilities = append(reply.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: t}},
		})
	}
	if s.config.ClaimsToStage {
		offer(csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME)
	}
	if s.config.NodeExpansionRequired {
		offer(csi.NodeServiceCapability_RPC_EXPAND_VOLUME)
	}
	if !s.config.NoSingleNodeMultiWriter {
		offer(csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
	}
	return reply, nil
}

func (s *nodeServer) NodePublishVolume(_ context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	v, err := s.store.get(volumes, req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	if v.Block != (req.GetVolumeCapability().GetBlock() != nil) {
		return nil, status.Errorf(codes.FailedPrecondition, "%s has another access type", v.ID)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	exclusive := req.GetVolumeCapability().GetAccessMode().GetMode() == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	for target, id := range s.published {
		if exclusive && id == v.ID && target != req.GetTargetPath() {
			return nil, status.Errorf(codes.FailedPrecondition, "%s is already published at %s", id, target)
		}
	}
	if v.Block {
		err = s.attachDevice(v, req.GetTargetPath(), mountOptions(req))
	} else {
		err = s.attach(v.Path, req.GetTargetPath(), mountOptions(req))
	}
	if err != nil {
		return nil, status.Errorf(codes.Internal, "publish %s: %v", v.ID, err)
	}
	s.published[req.GetTargetPath()] = v.ID
	return &csi.NodePublishVolumeResponse{}, nil
}

func (s *nodeServer) NodeUnpublishVolume(_ context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.detach(req.GetTargetPath()); err != nil {
		return nil, status.Errorf(codes.Internal, "unpublish %s: %v", req.GetVolumeId(), err)
	}
	delete(s.published, req.GetTargetPath())
	if device := s.devices[req.GetVolumeId()]; device != nil && !slices.Contains(slices.Collect(maps.Values(s.published)), req.GetVolumeId()) {
		delete(s.devices, req.GetVolumeId())
		return &csi.NodeUnpublishVolumeResponse{}, device.Close()
	}
	return &csi.NodeUnpublishVolumeResponse{}, nil
}

func (s *nodeServer) NodeExpandVolume(_ context.Context, req *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	v, err := s.store.update(req.GetVolumeId(), growTo(req.GetCapacityRange()))
	s.mu.Lock()
	defer s.mu.Unlock()
	if device := s.devices[v.ID]; device != nil {
		err = growLoop(device)
	}
	return &csi.NodeExpandVolumeResponse{CapacityBytes: v.Bytes}, err
}

// attach makes data appear at target: by a bind mount, or by a symbolic link
// where the driver may not mount.
func (s *nodeServer) attach(data, target string, options []string) error {
	if sameFile(data, target) {
		return nil
	}
	if !mayMount() {
		return os.Symlink(data, target)
	}
	if err := os.MkdirAll(target, 0o750); err != nil {
		return err
	}
	// A bind mount gets its options by a remount, which does not propagate to the host. So target is bound to a mount that has them already.
	if err := s.mounter().Mount(data, data, "", options); err != nil {
		return err
	}
	return errors.Join(s.mounter().Mount(data, target, "", []string{"bind"}), s.mounter().Unmount(data))
}

// attachDevice makes a block volume's loop device appear at target.
func (s *nodeServer) attachDevice(v Volume, target string, options []string) (err error) {
	if s.devices[v.ID] == nil {
		device, err := openLoop(filepath.Join(v.Path, BlockFile))
		if err != nil {
			return err
		}
		s.devices[v.ID] = device
	}
	if sameFile(s.devices[v.ID].Name(), target) {
		return nil
	}
	if err := os.WriteFile(target, nil, 0o600); err != nil {
		return err
	}
	return s.mounter().Mount(s.devices[v.ID].Name(), target, "", options)
}

func (s *nodeServer) detach(target string) error {
	info, err := os.Lstat(target)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err == nil && info.Mode().Type() == fs.ModeSymlink:
		return os.Remove(target)
	default:
		return mount.CleanupMountPoint(target, s.mounter(), true)
	}
}

func mountOptions(req *csi.NodePublishVolumeRequest) []string {
	options := append([]string{"bind"}, req.GetVolumeCapability().GetMount().GetMountFlags()...)
	if req.GetReadonly() {
		options = append(options, "ro")
	}
	return options
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// mayMount asks for the capability, because root in a container may lack it.
func mayMount() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0
}
