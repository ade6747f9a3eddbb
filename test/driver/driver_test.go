package driver_test

import (
	"context"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const gib = 1 << 30

// node is a serving driver with a client.
type node struct {
	*driver.Driver
	csi.ControllerClient
	dir, socket string
}

func start(t *testing.T, edits ...func(*driver.Config)) node {
	t.Helper()
	config := driver.Config{
		Name:     "test.example.com",
		NodeID:   "id-a",
		Topology: map[string]string{"example.com/node": "a"},
		Dir:      t.TempDir(),
		Pools:    map[string]int64{driver.DefaultPool: 10 * gib},
	}
	for _, edit := range edits {
		edit(&config)
	}
	d, err := driver.New(config)
	must(t, err)
	sockets, err := os.MkdirTemp("", "csi") // A test's name would make the path too long.
	must(t, err)
	socket := filepath.Join(sockets, "csi.sock")
	must(t, d.Serve(socket))
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	t.Cleanup(func() {
		must(t, conn.Close())
		d.Stop()
		must(t, os.RemoveAll(sockets))
	})
	return node{Driver: d, ControllerClient: csi.NewControllerClient(conn), dir: config.Dir, socket: socket}
}

func (n node) create(ctx context.Context, name string, bytes int64, edits ...func(*csi.CreateVolumeRequest)) (*csi.Volume, error) {
	req := &csi.CreateVolumeRequest{
		Name:               name,
		CapacityRange:      &csi.CapacityRange{RequiredBytes: bytes},
		VolumeCapabilities: []*csi.VolumeCapability{{AccessType: &csi.VolumeCapability_Mount{}}},
	}
	for _, edit := range edits {
		edit(req)
	}
	reply, err := n.CreateVolume(ctx, req)
	return reply.GetVolume(), err
}

func must(t *testing.T, err error) {
	t.Helper()
	wantCode(t, err, codes.OK)
}

func wantCode(t *testing.T, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Fatalf("got %v, want %s", err, want)
	}
}

func TestStateSurvivesARestartAndHalfDoneWorkDoesNot(t *testing.T) {
	before := start(t)
	made, err := before.create(t.Context(), "a", gib)
	must(t, err)
	_, err = before.ControllerExpandVolume(t.Context(), &csi.ControllerExpandVolumeRequest{
		VolumeId: made.GetVolumeId(), CapacityRange: &csi.CapacityRange{RequiredBytes: 4 * gib},
	})
	must(t, err)
	before.Stop()
	halfMade := filepath.Join(before.dir, "scratch", "vol-interrupted")
	must(t, os.Mkdir(halfMade, 0o755))

	onDisk, err := driver.ReadVolumes(before.dir)
	must(t, err)
	after := start(t, func(c *driver.Config) { c.Dir = before.dir })
	if diff := cmp.Diff(before.Volumes(), onDisk) + cmp.Diff(onDisk, after.Volumes()); diff != "" {
		t.Errorf("volumes changed:\n%s", diff)
	}
	if free, _ := after.GetCapacity(t.Context(), &csi.GetCapacityRequest{}); free.GetAvailableCapacity() != 6*gib {
		t.Errorf("capacity is %v, want 6 GiB", free)
	}
	if _, err := os.Stat(halfMade); err == nil {
		t.Error("the half-made volume is still there")
	}
	must(t, before.Serve(before.socket))
}

func TestReplaySucceedsInAFullPool(t *testing.T) {
	n := start(t)
	first, err := n.create(t.Context(), "a", 10*gib)
	must(t, err)
	_, err = n.create(t.Context(), "b", 1)
	wantCode(t, err, codes.ResourceExhausted)

	again, err := n.create(t.Context(), "a", 10*gib)
	must(t, err)
	if again.GetVolumeId() != first.GetVolumeId() {
		t.Errorf("the replay made %s beside %s", again.GetVolumeId(), first.GetVolumeId())
	}
}

func TestUnknownPoolHasNoRoomUntilItIsAdded(t *testing.T) {
	n := start(t)
	inFast := func(r *csi.CreateVolumeRequest) { r.Parameters = map[string]string{"pool": "fast", "other": "ignored"} }
	_, err := n.create(t.Context(), "a", gib, inFast)
	wantCode(t, err, codes.ResourceExhausted)

	n.SetPool("fast", gib)
	_, err = n.create(t.Context(), "a", gib, inFast)
	must(t, err)
}

func TestClonesAndRestoresCopyData(t *testing.T) {
	n := start(t)
	source, err := n.AddVolume(driver.Volume{Name: "source", Bytes: gib})
	must(t, err)
	must(t, os.WriteFile(filepath.Join(source.Path, "file"), []byte("then"), 0o644))
	snapshot, err := n.AddSnapshot("snapshot", source.ID)
	must(t, err)
	if listed := n.Snapshots(); len(listed) != 1 || listed[0].ID != snapshot.ID {
		t.Errorf("the snapshots are %v", listed)
	}
	must(t, os.WriteFile(filepath.Join(source.Path, "file"), []byte("now"), 0o644))

	for want, from := range map[string]driver.Volume{"now": {SourceVolume: source.ID}, "then": {SourceSnapshot: snapshot.ID}} {
		from.Name, from.Bytes = want, gib
		made, err := n.AddVolume(from)
		must(t, err)
		if got, err := os.ReadFile(filepath.Join(made.Path, "file")); string(got) != want {
			t.Errorf("the copy holds %q, %v; want %q", got, err, want)
		}
		_, err = start(t).AddVolume(from)
		wantCode(t, err, codes.NotFound)
	}
}

func TestBlockClonesStaySparse(t *testing.T) {
	n := start(t)
	source, err := n.AddVolume(driver.Volume{Name: "source", Bytes: gib, Block: true})
	must(t, err)
	clone, err := n.AddVolume(driver.Volume{Name: "clone", Bytes: 2 * gib, Block: true, SourceVolume: source.ID})
	must(t, err)

	var stat syscall.Stat_t
	must(t, syscall.Stat(filepath.Join(clone.Path, driver.BlockFile), &stat))
	if stat.Size != 2*gib || stat.Blocks*512 >= gib {
		t.Errorf("the clone has %d bytes in %d blocks", stat.Size, stat.Blocks)
	}
}

func TestPagingSurvivesDeletions(t *testing.T) {
	n := start(t)
	for _, name := range []string{"a", "b", "c"} {
		_, err := n.AddVolume(driver.Volume{ID: name, Name: name, Bytes: 1})
		must(t, err)
	}
	var listed []string
	for token, more := "", true; more; more = token != "" {
		page, err := n.ListVolumes(t.Context(), &csi.ListVolumesRequest{MaxEntries: 2, StartingToken: token})
		must(t, err)
		for _, entry := range page.GetEntries() {
			listed = append(listed, entry.GetVolume().GetVolumeId())
			must(t, n.DropVolume(entry.GetVolume().GetVolumeId()))
		}
		token = page.GetNextToken()
	}
	if !slices.Equal(listed, []string{"a", "b", "c"}) {
		t.Errorf("listed %v", listed)
	}
}

func TestRequiredSecret(t *testing.T) {
	secret := map[string]string{"key": "value"}
	n := start(t, func(c *driver.Config) { c.RequiredSecret = secret })
	_, err := n.create(t.Context(), "a", gib)
	wantCode(t, err, codes.Unauthenticated)
	_, err = n.create(t.Context(), "a", gib, func(r *csi.CreateVolumeRequest) { r.Secrets = secret })
	must(t, err)
}

func TestArgsReproduceTheConfig(t *testing.T) {
	want := driver.Config{
		Name: "n", NodeID: "id", Dir: "dir", StableIDs: true, NoClone: true,
		Topology:       map[string]string{"zone": "z", "node": "a"},
		Pools:          map[string]int64{"fast": gib},
		RequiredSecret: map[string]string{"key": "a=b"},
	}
	var got driver.Config
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	got.AddFlags(flags)
	must(t, flags.Parse(want.Args()))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}
