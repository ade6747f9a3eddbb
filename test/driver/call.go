package driver

import (
	"cmp"
	"context"
	"path"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Calls returns the requests of type R that the driver has received, oldest
// first, whatever it answered:
//
//	creates := driver.Calls[*csi.CreateVolumeRequest](d)
//
// Calls[any] returns them all. Do not modify them.
func Calls[R any](d *Driver) []R {
	d.calls.mu.Lock()
	defer d.calls.mu.Unlock()
	var found []R
	for _, request := range d.calls.requests {
		if typed, ok := request.(R); ok {
			found = append(found, typed)
		}
	}
	return found
}

type callLog struct {
	mu       sync.Mutex
	requests []any
}

func (l *callLog) add(request any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.requests = append(l.requests, request)
}

// interceptor does what all calls share: recording, locking, faults and admission.
func (d *Driver) interceptor(stopping <-chan struct{}) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		if !d.config.NoCallLog {
			d.calls.add(request)
		}
		unlock, err := d.lock(request)
		if err != nil {
			return nil, err
		}
		defer unlock()
		// The caller may have given up and cleaned up while this call was queued.
		if err := ctx.Err(); err != nil {
			return nil, status.FromContextError(err).Err()
		}

		method := path.Base(info.FullMethod)
		return d.faults.take(method, request).around(ctx, stopping, func() (any, error) {
			defer unlock()
			if err := d.config.admit(method, request); err != nil {
				return nil, err
			}
			return handle(ctx, request)
		})
	}
}

// lock reserves what a request changes. Only the first unlock counts.
func (d *Driver) lock(request any) (unlock func(), err error) {
	subject := d.subjectOf(request)
	if subject == "" {
		return func() {}, nil
	}
	if _, taken := d.busy.LoadOrStore(subject, true); taken {
		return nil, status.Errorf(codes.Aborted, "another call is working on %s", subject)
	}
	return sync.OnceFunc(func() { d.busy.Delete(subject) }), nil
}

// subjectOf names what a request changes. IDs become names, so that a create
// and a delete of one volume overlap.
func (d *Driver) subjectOf(request any) string {
	nameOf := func(k kind, id string) string {
		v, _ := d.store.get(k, id)
		return cmp.Or(v.Name, id)
	}
	switch req := request.(type) {
	case *csi.CreateVolumeRequest:
		return "volume " + req.GetName()
	case *csi.DeleteVolumeRequest:
		return "volume " + nameOf(volumes, req.GetVolumeId())
	case *csi.ControllerExpandVolumeRequest:
		return "volume " + nameOf(volumes, req.GetVolumeId())
	case *csi.ControllerModifyVolumeRequest:
		return "volume " + nameOf(volumes, req.GetVolumeId())
	case *csi.CreateSnapshotRequest:
		return "snapshot " + req.GetName()
	case *csi.DeleteSnapshotRequest:
		return "snapshot " + nameOf(snapshots, req.GetSnapshotId())
	default:
		return ""
	}
}
