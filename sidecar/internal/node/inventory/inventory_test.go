package inventory

import (
	"context"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/nodetest"
)

// A disk is a driver that has the volumes with these IDs.
type disk struct {
	csi.UnimplementedControllerServer
	ids []string
}

func (d disk) ListVolumes(context.Context, *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	list := &csi.ListVolumesResponse{}
	for _, id := range d.ids {
		list.Entries = append(list.Entries, &csi.ListVolumesResponse_Entry{Volume: &csi.Volume{VolumeId: id}})
	}
	return list, nil
}

func (d disk) ValidateVolumeCapabilities(
	_ context.Context, request *csi.ValidateVolumeCapabilitiesRequest,
) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if !slices.Contains(d.ids, request.GetVolumeId()) {
		return nil, status.Error(codes.NotFound, "no such volume")
	}
	return &csi.ValidateVolumeCapabilitiesResponse{}, nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newKeeper returns the keeper of a node that sees objects, and whose driver has the volumes with ids.
func newKeeper(t *testing.T, ids []string, objects ...runtime.Object) *Keeper {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	must(t, err)
	server := grpc.NewServer()
	csi.RegisterControllerServer(server, disk{ids: ids})
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)
	client, err := csiclient.New(socket, time.Minute, nil)
	must(t, err)
	t.Cleanup(func() { must(t, client.Close()) })

	local := nodetest.Loaded(t, objects...)
	local.Driver.Client = client
	local.Driver.Can.List = true
	records := journal.New(journal.Options{Store: journal.Memory{}, Inventory: journal.NewInventory(t.TempDir())})
	return New(Options{Local: local, Journal: records, Changed: func() {}})
}

func pvOf(name string) *corev1.PersistentVolume {
	_, pv := fakecluster.Bound(name, "a")
	return pv
}

func reportOf(k *Keeper) (report model.Report) {
	k.Report(&report)
	return report
}

func TestVouch(t *testing.T) {
	for name, c := range map[string]struct {
		remembered      string
		onDisk          []string
		vouches, misses bool
	}{
		"it is there":          {remembered: "data", onDisk: []string{"data"}, vouches: true},
		"the driver lacks it":  {remembered: "data", misses: true},
		"it is not remembered": {onDisk: []string{"data"}},
		"it had another ID":    {remembered: "other", onDisk: []string{"data", "other"}},
	} {
		pv := pvOf("data")
		pv.Annotations[names.VouchFor] = "old-1 old-2"
		k := newKeeper(t, c.onDisk, fakecluster.Node("a"), pv)
		if c.remembered != "" {
			pv.Spec.CSI.VolumeHandle = c.remembered
			must(t, k.Journal.Inventory.Remember("a", pv))
		}
		k.vouches.Set("data", []string{"withdrawn"})
		must(t, k.vouch(t.Context(), "data"))

		var want []string
		if c.vouches {
			want = []string{"old-1", "old-2"}
		}
		if report := reportOf(k); !slices.Equal(report.Vouches, want) || report.Misses("data") != c.misses {
			t.Errorf("%s: it vouches for %v, and its audit is %+v", name, report.Vouches, report.Audit)
		}
	}
}

func TestWhichStraysAwaitAClaim(t *testing.T) {
	const nodeCreated = 100
	node := fakecluster.Node("a")
	node.UID = "this"
	node.CreationTimestamp = metav1.Unix(nodeCreated, 0)
	writesOff := fakecluster.Class(map[string]string{names.OnNodeLoss: "delete"})
	writesOff.CreationTimestamp = metav1.Unix(50, 0)
	k := newKeeper(t, nil, node, writesOff)

	const claim = "shop/data"
	for name, c := range map[string]struct {
		volume           journal.Summary
		superseded, want bool
	}{
		"its PV went with the cluster":      {volume: journal.Summary{Claim: claim, Created: 60}, want: true},
		"its PV was made in this cluster":   {volume: journal.Summary{Claim: claim, Created: nodeCreated}},
		"this Node saw it Released":         {volume: journal.Summary{Claim: claim, Created: 60, ReleasedOn: "this"}},
		"an earlier Node saw it Released":   {volume: journal.Summary{Claim: claim, Created: 60, ReleasedOn: "earlier"}, want: true},
		"it had no claim":                   {volume: journal.Summary{Created: 60}},
		"its claim has moved away":          {volume: journal.Summary{Claim: claim, Created: 60}, superseded: true},
		"its class had it written off":      {volume: journal.Summary{Claim: claim, Created: 60, Class: writesOff.Name}},
		"that class is younger than its PV": {volume: journal.Summary{Claim: claim, Created: 40, Class: writesOff.Name}, want: true},
	} {
		if got := k.awaitsClaim(journal.History{Summary: c.volume, Superseded: c.superseded}); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestStraysAreReportedAtOnceAndDroppedIfTheDriverLacksThem(t *testing.T) {
	k := newKeeper(t, []string{"bound", "stray"}, fakecluster.Node("a"), pvOf("bound"))
	for _, name := range []string{"bound", "stray", "wiped"} {
		must(t, k.Journal.Inventory.Remember("a", pvOf(name)))
	}
	if got := reportOf(k).Unclaimed; got == nil || !slices.Equal(got.IDs, []string{"stray", "wiped"}) {
		t.Errorf("before the driver is asked: %+v", got)
	}
	_, err := k.summarize(t.Context())
	must(t, err)
	if got := reportOf(k).Unclaimed; got == nil || !slices.Equal(got.IDs, []string{"stray"}) {
		t.Errorf("afterwards: %+v", got)
	}
}

func TestAuditReportsWhatTwoListingsShow(t *testing.T) {
	inline := "csi-" + strings.Repeat("0", 64)
	k := newKeeper(t, []string{"bound", "orphan", inline}, fakecluster.Node("a"), pvOf("bound"), pvOf("lost"))
	a := NewAuditor(AuditOptions{Local: k.Local, Journal: k.Journal, Interval: time.Hour, Changed: func() {}})

	again, err := a.audit(t.Context())
	must(t, err)
	if got := a.Result(); again != confirmAfter || !got.Partial || len(got.Unmatched)+len(got.Missing) > 0 {
		t.Errorf("one listing gave %+v, and the next is in %s", got, again)
	}

	for _, found := range []map[string]time.Time{a.unmatched, a.missing} {
		for key, at := range found {
			found[key] = at.Add(-confirmAfter)
		}
	}
	again, err = a.audit(t.Context())
	must(t, err)
	got := a.Result()
	if again != time.Hour || got.Partial || !slices.Equal(got.Unmatched, []string{"orphan"}) || !slices.Equal(got.Missing, []string{"lost"}) {
		t.Errorf("two listings gave %+v, and the next is in %s", got, again)
	}
}

// A move makes the claim's PV again, so for a moment only the move's own PV names the volume.
func TestVolumeStaysItsClaimsUntilItsMoveIsFinished(t *testing.T) {
	for movedBy, superseded := range map[string]bool{"move-1": false, "": true} {
		source := pvOf("data")
		source.Name = "move-1" + names.SourceSuffix
		source.Spec.ClaimRef.Name = source.Name
		source.Annotations[names.StandsFor] = "data"
		source.Annotations[names.MovedBy] = movedBy
		k := newKeeper(t, []string{"data"}, fakecluster.Node("a"), source)
		must(t, k.Journal.Inventory.Remember("a", pvOf("data")))

		_, err := k.remember(t.Context(), source.Name)
		must(t, err)
		_, remembered := k.Journal.Inventory.Get(source.Name)
		if got := k.Journal.Inventory.Histories(); !remembered || len(got) != 1 || got[0].Superseded != superseded {
			t.Errorf("moved by %q: the source is remembered: %t, and the history is %+v", movedBy, remembered, got)
		}
	}
}
