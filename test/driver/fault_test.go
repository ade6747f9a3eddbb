package driver_test

import (
	"context"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

func wantVolumes(t *testing.T, n node, want int) {
	t.Helper()
	if got := n.Volumes(); len(got) != want {
		t.Fatalf("the driver holds %v, want %d volumes", got, want)
	}
}

func TestFaultStrikesMatchingCallsUntilRemoved(t *testing.T) {
	n := start(t)
	remove := n.Inject("CreateVolume", driver.Fault{
		Code:  codes.Internal,
		Match: func(r any) bool { return r.(*csi.CreateVolumeRequest).GetName() == "cursed" },
	})
	_, err := n.create(t.Context(), "cursed", gib)
	wantCode(t, err, codes.Internal)
	wantVolumes(t, n, 0)
	_, err = n.create(t.Context(), "other", gib)
	must(t, err)

	remove()
	_, err = n.create(t.Context(), "cursed", gib)
	must(t, err)
	if calls := driver.Calls[*csi.CreateVolumeRequest](n.Driver); len(calls) != 3 {
		t.Errorf("recorded %v, want 3 calls", calls)
	}
}

func TestLostReplyLeavesAVolumeForTheReplay(t *testing.T) {
	n := start(t)
	n.Inject("CreateVolume", driver.Fault{Code: codes.Unavailable, AfterEffect: true, Times: 1})
	_, err := n.create(t.Context(), "a", gib)
	wantCode(t, err, codes.Unavailable)
	wantVolumes(t, n, 1)

	_, err = n.create(t.Context(), "a", gib)
	must(t, err)
	wantVolumes(t, n, 1)
}

func TestHeldCallAbortsOverlapsAndOutlivesItsCaller(t *testing.T) {
	n := start(t)
	impatient, giveUp := context.WithCancel(t.Context())
	release, finished := make(chan struct{}), make(chan struct{})
	n.Inject("CreateVolume", driver.Fault{
		Reached: func(any) { giveUp() },
		Hold:    release,
		Edit:    func(any) { close(finished) },
	})
	_, err := n.create(impatient, "a", gib)
	wantCode(t, err, codes.Canceled)
	_, err = n.create(t.Context(), "a", gib)
	wantCode(t, err, codes.Aborted)
	wantVolumes(t, n, 0)

	close(release)
	<-finished
	wantVolumes(t, n, 1)
}

func TestAbandonedCallsDoNothing(t *testing.T) {
	for name, fault := range map[string]driver.Fault{
		"at the deadline": {UntilDeadline: true},
		"on Stop":         {Hold: make(chan struct{})},
	} {
		t.Run(name, func(t *testing.T) {
			n := start(t)
			impatient, giveUp := context.WithCancel(t.Context())
			fault.Reached = func(any) { giveUp() }
			n.Inject("CreateVolume", fault)
			_, err := n.create(impatient, "a", gib)
			wantCode(t, err, codes.Canceled)
			n.Stop()
			wantVolumes(t, n, 0)
		})
	}
}

func TestEditChangesOnlyTheReply(t *testing.T) {
	n := start(t)
	n.Inject("CreateVolume", driver.Fault{Edit: func(r any) { r.(*csi.CreateVolumeResponse).Volume.CapacityBytes = 1 }})
	made, err := n.create(t.Context(), "a", gib)
	must(t, err)
	if stored := n.Volumes()[0].Bytes; made.GetCapacityBytes() != 1 || stored != gib {
		t.Errorf("replied %d bytes and stored %d", made.GetCapacityBytes(), stored)
	}
}
