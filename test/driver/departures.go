package driver

import (
	"io/fs"
	"path/filepath"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// idFor returns the ID that a request dictates, or "" if the store is to choose one.
func (c Config) idFor(req *csi.CreateVolumeRequest) string {
	namespace, claim := req.GetParameters()["csi.storage.k8s.io/pvc/namespace"], req.GetParameters()["csi.storage.k8s.io/pvc/name"]
	switch {
	case c.IDsFromClaims && claim != "":
		return namespace + "-" + claim
	case c.NamesAsIDs:
		return req.GetName()
	}
	return ""
}

// heldLocked returns how much the volumes of a pool hold.
func (s *store) heldLocked(pool string) (bytes int64) {
	for _, v := range s.indexes[volumes].byID {
		if v.Pool == pool {
			bytes += v.held()
		}
	}
	return bytes
}

// held returns how much a volume's files take, without their holes.
func (v Volume) held() (bytes int64) {
	if v.Unfilled {
		return v.Bytes
	}
	// A pod may be removing files meanwhile, and those count for nothing.
	_ = filepath.Walk(v.Path, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			bytes += min(info.Size(), info.Sys().(*syscall.Stat_t).Blocks*512)
		}
		return nil
	})
	return bytes
}

func (s *store) copyFitsLocked(want, source Volume) bool {
	if s.config.NoQuotas {
		return source.held() <= s.freeLocked(want.Pool)
	}
	return s.checkRoomLocked(want.Pool, want.Bytes) == nil
}

// leaveUnfilledLocked stores a copy that ran out of room, and returns the error to answer with.
func (s *store) leaveUnfilledLocked(want Volume) error {
	want.Unfilled, want.Bytes = true, s.freeLocked(want.Pool)
	if _, err := s.addLocked(volumes, want, ""); err != nil {
		return err
	}
	return status.Errorf(codes.Internal, "fill %s: no space left on device", want.Name)
}
