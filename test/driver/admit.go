package driver

import (
	"cmp"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// mutableParameters are the keys that a VolumeAttributesClass may set.
var mutableParameters = []string{"iops", "throughput"}

var requiredFields = map[string][]protoreflect.Name{
	"CreateVolume":               {"name", "volume_capabilities"},
	"DeleteVolume":               {"volume_id"},
	"ControllerExpandVolume":     {"volume_id", "capacity_range"},
	"ControllerModifyVolume":     {"volume_id"},
	"ControllerPublishVolume":    {"volume_id", "node_id", "volume_capability"},
	"ControllerUnpublishVolume":  {"volume_id"},
	"ValidateVolumeCapabilities": {"volume_id", "volume_capabilities"},
	"CreateSnapshot":             {"name", "source_volume_id"},
	"DeleteSnapshot":             {"snapshot_id"},
	"NodePublishVolume":          {"volume_id", "target_path", "volume_capability"},
	"NodeUnpublishVolume":        {"volume_id", "target_path"},
	"NodeExpandVolume":           {"volume_id", "volume_path"},
}

// admit refuses the requests that are wrong whatever the node holds.
func (c Config) admit(method string, request any) error {
	if !c.implements(method) {
		return status.Errorf(codes.Unimplemented, "%s is switched off", method)
	}
	message := request.(proto.Message).ProtoReflect()
	for _, name := range requiredFields[method] {
		if !message.Has(message.Descriptor().Fields().ByName(name)) {
			return status.Errorf(codes.InvalidArgument, "%s is required", name)
		}
	}

	switch req := request.(type) {
	case *csi.CreateVolumeRequest:
		return cmp.Or(c.checkSecrets(req.GetSecrets()), c.checkCreate(req), c.checkMutable(req.GetMutableParameters()))
	case *csi.DeleteVolumeRequest:
		return c.checkSecrets(req.GetSecrets())
	case *csi.ControllerExpandVolumeRequest:
		return c.checkSecrets(req.GetSecrets())
	case *csi.ControllerModifyVolumeRequest:
		return c.checkMutable(req.GetMutableParameters())
	default:
		return nil
	}
}

func (c Config) implements(method string) bool {
	switch method {
	case "GetCapacity":
		return !c.NoGetCapacity
	case "ListVolumes":
		return !c.NoListVolumes
	case "CreateSnapshot", "DeleteSnapshot":
		return !c.NoSnapshots
	case "ControllerExpandVolume":
		return !c.NoControllerExpansion
	case "ControllerModifyVolume":
		return !c.NoModifyVolume
	case "ControllerPublishVolume", "ControllerUnpublishVolume":
		return c.PublishUnpublish
	case "NodeExpandVolume":
		return c.NodeExpansionRequired
	default:
		return true
	}
}

func (c Config) checkSecrets(secrets map[string]string) error {
	if !containsAll(secrets, c.RequiredSecret) {
		return status.Error(codes.Unauthenticated, "the required secret is missing or wrong")
	}
	return nil
}

func (c Config) checkCreate(req *csi.CreateVolumeRequest) error {
	size, source := req.GetCapacityRange(), req.GetVolumeContentSource()
	switch {
	case size.GetRequiredBytes() < 0, size.GetLimitBytes() != 0 && size.GetLimitBytes() < size.GetRequiredBytes():
		return status.Error(codes.InvalidArgument, "no size is within capacity_range")
	case source.GetVolume() != nil && c.NoClone:
		return status.Error(codes.InvalidArgument, "cloning is switched off")
	case source.GetSnapshot() != nil && c.NoSnapshots:
		return status.Error(codes.InvalidArgument, "snapshots are switched off")
	default:
		return nil
	}
}

func (c Config) checkMutable(parameters map[string]string) error {
	for key := range parameters {
		if c.NoModifyVolume || !slices.Contains(mutableParameters, key) {
			return status.Errorf(codes.InvalidArgument, "%q is not a mutable parameter", key)
		}
	}
	return nil
}

func containsAll(have, want map[string]string) bool {
	for key, value := range want {
		if got, ok := have[key]; !ok || got != value {
			return false
		}
	}
	return true
}
