package driver_test

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const mib = 1 << 20

func cloneOf(id string) func(*csi.CreateVolumeRequest) {
	return func(r *csi.CreateVolumeRequest) {
		r.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: id}}}
	}
}

func (n node) wantFree(t *testing.T, want int64) {
	t.Helper()
	reply, err := n.GetCapacity(t.Context(), &csi.GetCapacityRequest{})
	must(t, err)
	if got := reply.GetAvailableCapacity(); got != want {
		t.Errorf("%d bytes are free, want %d", got, want)
	}
}

func TestCopiesKeepOwnersAndModes(t *testing.T) {
	n := start(t)
	source, err := n.AddVolume(driver.Volume{Name: "source", Bytes: gib})
	must(t, err)
	must(t, os.Mkdir(filepath.Join(source.Path, "dir"), 0o700))
	must(t, os.WriteFile(filepath.Join(source.Path, "dir/file"), nil, 0o600))
	must(t, os.Symlink("absent", filepath.Join(source.Path, "link")))
	modes := map[string]fs.FileMode{".": 0o700, "dir": 0o777 | fs.ModeSetgid, "dir/file": 0o776 | fs.ModeSetuid, "link": 0}
	for name, mode := range modes {
		if os.Getuid() == 0 { // Nobody else can give a file away.
			must(t, os.Lchown(filepath.Join(source.Path, name), 999, 998))
		}
		if mode != 0 {
			must(t, os.Chmod(filepath.Join(source.Path, name), mode))
		}
	}
	snapshot, err := n.AddSnapshot("snapshot", source.ID)
	must(t, err)
	restored, err := n.AddVolume(driver.Volume{Name: "restored", Bytes: gib, SourceSnapshot: snapshot.ID})
	must(t, err)

	for name := range modes {
		var want, got syscall.Stat_t
		must(t, syscall.Lstat(filepath.Join(source.Path, name), &want))
		must(t, syscall.Lstat(filepath.Join(restored.Path, name), &got))
		if got.Uid != want.Uid || got.Gid != want.Gid || got.Mode != want.Mode {
			t.Errorf("%s is %d:%d %o, want %d:%d %o", name, got.Uid, got.Gid, got.Mode, want.Uid, want.Gid, want.Mode)
		}
	}
}

func TestWholeDiskAndNamesAsIDs(t *testing.T) {
	n := start(t, func(c *driver.Config) { c.WholeDisk, c.NamesAsIDs = true, true })
	for _, name := range []string{"a", "b", "a"} {
		made, err := n.create(t.Context(), name, mib)
		must(t, err)
		if made.GetVolumeId() != name || made.GetCapacityBytes() != 10*gib {
			t.Errorf("%s is made as %v", name, made)
		}
	}
}

func TestIDsFromClaimsGiveANewNameAnOldVolume(t *testing.T) {
	n := start(t, func(c *driver.Config) { c.IDsFromClaims = true })
	for name, claim := range map[string]string{"first": "data", "second": "data", "third": "logs"} {
		made, err := n.create(t.Context(), name, gib, func(r *csi.CreateVolumeRequest) {
			r.Parameters = map[string]string{"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": claim}
		})
		must(t, err)
		if made.GetVolumeId() != "shop-"+claim {
			t.Errorf("%s has the ID %s", name, made.GetVolumeId())
		}
	}
	n.wantFree(t, 8*gib)
}

func TestWithoutQuotasAVolumeOutgrowsItsSize(t *testing.T) {
	n := start(t, func(c *driver.Config) { c.NoQuotas = true })
	v, err := n.AddVolume(driver.Volume{Name: "a", Bytes: mib})
	must(t, err)
	n.wantFree(t, 10*gib)
	must(t, os.WriteFile(filepath.Join(v.Path, "file"), bytes.Repeat([]byte("x"), 3*mib), 0o644))
	n.wantFree(t, 10*gib-3*mib)
}

func TestFailedCloneIsLeftUntilItIsFilledOrDeleted(t *testing.T) {
	n := start(t, func(c *driver.Config) { c.LeaveFailedClones = true })
	source, err := n.create(t.Context(), "source", 6*gib)
	must(t, err)
	for range 2 {
		_, err = n.create(t.Context(), "clone", 6*gib, cloneOf(source.GetVolumeId()))
		wantCode(t, err, codes.Internal)
		n.wantFree(t, 0)
	}
	left, err := n.create(t.Context(), "clone", 6*gib)
	must(t, err)

	n.SetPool(driver.DefaultPool, 13*gib)
	filled, err := n.create(t.Context(), "clone", 6*gib, cloneOf(source.GetVolumeId()))
	must(t, err)
	if filled.GetVolumeId() != left.GetVolumeId() {
		t.Errorf("it made %s beside %s", filled.GetVolumeId(), left.GetVolumeId())
	}
	n.wantFree(t, gib)
}

func TestRepeatedCloneIsRefused(t *testing.T) {
	n := start(t, func(c *driver.Config) { c.RefuseRepeatedClones = true })
	source, err := n.create(t.Context(), "source", gib)
	must(t, err)
	_, err = n.create(t.Context(), "source", gib)
	must(t, err)
	for _, want := range []codes.Code{codes.OK, codes.AlreadyExists} {
		_, err = n.create(t.Context(), "clone", gib, cloneOf(source.GetVolumeId()))
		wantCode(t, err, want)
	}
}

func TestAnyIDIsConfirmed(t *testing.T) {
	for confirms, want := range map[bool]codes.Code{false: codes.NotFound, true: codes.OK} {
		n := start(t, func(c *driver.Config) { c.ConfirmAnyID = confirms })
		_, err := n.ValidateVolumeCapabilities(t.Context(), &csi.ValidateVolumeCapabilitiesRequest{
			VolumeId: "absent", VolumeCapabilities: []*csi.VolumeCapability{{AccessType: &csi.VolumeCapability_Mount{}}},
		})
		wantCode(t, err, want)
	}
}
