package csiclient

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// unruly is a driver that breaks the specification in ways that real ones do.
type unruly struct {
	csi.UnimplementedControllerServer
}

func (unruly) CreateVolume(_ context.Context, r *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	return nil, status.Errorf(codes.ResourceExhausted, "no room for %v", r.GetSecrets())
}

func (unruly) DeleteVolume(context.Context, *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return nil, status.Error(codes.NotFound, "no such volume")
}

func (unruly) GetCapacity(context.Context, *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	return &csi.GetCapacityResponse{AvailableCapacity: -1}, nil
}

func (unruly) ListVolumes(context.Context, *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	return &csi.ListVolumesResponse{NextToken: "again"}, nil
}

func TestUnrulyDriver(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	csi.RegisterControllerServer(server, unruly{})
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	defer server.Stop()
	client, err := New(socket, time.Minute, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close() //nolint:errcheck // The test is over.

	_, err = client.Create(t.Context(), &csi.CreateVolumeRequest{Secrets: map[string]string{"user": "hunt", "password": "hunter2\n"}})
	if OutcomeOf(err) != NoRoom || strings.Contains(err.Error(), "er2") {
		t.Errorf("a quoted secret gave %v", err)
	}
	if err := client.Delete(t.Context(), "id", nil); err != nil {
		t.Errorf("deleting a missing volume: %v", err)
	}
	if _, err := client.Capacity(t.Context(), nil, nil); err == nil {
		t.Error("a negative capacity passed")
	}
	if _, err := client.VolumeIDs(t.Context()); err == nil {
		t.Error("an endless listing passed")
	}
	if err := client.Probe(t.Context()); err != nil {
		t.Errorf("a driver without Probe: %v", err)
	}
}

func TestOutcomeOf(t *testing.T) {
	for code, want := range map[codes.Code]Outcome{
		codes.Aborted: InDoubt, codes.Canceled: InDoubt, codes.DeadlineExceeded: InDoubt, codes.Unavailable: InDoubt,
		codes.ResourceExhausted: NoRoom, codes.NotFound: Missing, codes.InvalidArgument: Invalid, codes.Unimplemented: Invalid,
		codes.Internal: Failed, codes.AlreadyExists: Failed,
	} {
		if got := OutcomeOf(fmt.Errorf("wrapped: %w", status.Error(code, ""))); got != want {
			t.Errorf("%s: got %d, want %d", code, got, want)
		}
	}
	if OutcomeOf(nil) != Done || OutcomeOf(errors.New("broken pipe")) != InDoubt {
		t.Error("nil must be Done, and an error from outside gRPC in doubt")
	}
}
