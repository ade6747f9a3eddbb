package journal

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// A step is a call that the journal makes.
type step string

const (
	putRecord    step = "put record"
	removeRecord step = "remove record"
	createVolume step = "create volume"
	deleteVolume step = "delete volume"
	readAPI      step = "read API"
	writePV      step = "write PV"
)

// A mishap is what befalls a step.
type mishap string

const (
	none        mishap = "none"
	failBefore  mishap = "fail before the effect"
	failAfter   mishap = "fail after the effect"
	crashBefore mishap = "crash before the effect"
	crashAfter  mishap = "crash after the effect"
	// refuse is a failure that proves that there was no effect.
	refuse mishap = "refuse"
	// landLate is a failure whose effect, if it is a PV, comes later.
	landLate mishap = "land late"
	// refuseAfter is a final error that follows its effect. Only a clone's create suffers it.
	refuseAfter mishap = "refuse after the effect"
)

var errInDoubt = status.Error(codes.Unavailable, "no reply")

// crash is the panic that stands for kill -9.
type crash struct{}

// A fakeNode is a real Journal with a model of its store, its driver and its view of the API.
type fakeNode struct {
	*world
	name    string
	journal *Journal
	plan    volume.Plan

	dir
	backup    dir
	heartbeat *model.Report
	// readOnly takes effect at the next start, which then has a volatile journal.
	readOnly, volatile bool
	// forgot says that the node has been without its records, which it reports. It may leak, but not lose.
	forgot bool

	volume *fakeVolume
	made   int
	// kept says that the journal has announced that it keeps the volume.
	kept, busy       bool
	diskFull, noRoom bool
	// shrinks has the driver describe a volume that exists as smaller than it is.
	shrinks bool
	// cloning says that the driver's latest create had a source.
	cloning bool
}

// A dir is a state directory.
type dir struct {
	record []byte
	run    model.JournalRun
	// copied records are not the files that were written, which their birth time shows.
	copied bool
}

type fakeVolume struct {
	id     string
	cloned bool
	// retained volumes have a PV with the Retain policy, or had at its end.
	retained bool
}

// restart forgets all but the state directory, and the last heartbeat.
func (n *fakeNode) restart() {
	o := Options{
		Node: n.name, Segment: segmentOf(n.name), Labels: func() map[string]string { return segmentOf(n.name) },
		Store: n, Found: Contents{Run: n.run}, Inventory: NewInventory(""), Driver: n, Cluster: n,
		Locks: &loop.Locks{}, PVsOf: func(string) []*model.Volume { return nil },
	}
	if n.record != nil {
		record, _, err := decode(n.record)
		if err != nil {
			n.t.Fatalf("%s cannot read its own record: %v", n.name, err)
		}
		record.Stale = record.Stale || n.copied
		o.Found.Records = []Record{record}
	}
	if n.volatile {
		n.late = nil // Without a record, nothing can guard against a write from before.
	}
	if n.volatile = n.readOnly; n.volatile {
		o.Store, o.Found, n.late, n.forgot = Memory{}, Contents{}, nil, true
	}
	luck := n.luck
	n.befall(nil)
	n.journal = New(o)
	n.heartbeat = &model.Report{Journal: n.journal.Begin(n.heartbeat)}
	n.luck = luck
}

// restartOn restarts the node on a state directory that was wiped, or restored from a backup.
func (n *fakeNode) restartOn(d dir) {
	n.dir, n.late, n.forgot = d, nil, true
	n.copied = true
	n.restart()
}

func (n *fakeNode) Begin(run model.JournalRun) error {
	if n.diskFull {
		return syscall.ENOSPC
	}
	n.run = run
	return nil
}

// call makes one call to the journal, and restarts the node if that crashes.
func (n *fakeNode) call(do func(context.Context) (Result, error)) (result Result, err error) {
	n.busy = true
	defer func() {
		n.busy = false
		if cause := recover(); cause == (crash{}) {
			n.restart()
			err = errors.New("crashed")
		} else if cause != nil {
			panic(cause)
		}
	}()
	result, err = do(context.Background())
	n.kept = n.kept || result == Kept
	return result, err
}

func (n *fakeNode) create() (Result, error) {
	return n.call(func(ctx context.Context) (Result, error) { return StillOpen, n.journal.Create(ctx, n.plan, nil) })
}

func (n *fakeNode) publish() (Result, error) {
	return n.call(func(ctx context.Context) (Result, error) { return n.journal.CreatePV(ctx, volumeName) })
}

func (n *fakeNode) provision() (Result, error) {
	if _, err := n.create(); err != nil {
		return StillOpen, err
	}
	return n.publish()
}

func (n *fakeNode) reconcile() (Result, error) {
	return n.call(func(ctx context.Context) (Result, error) { return n.journal.Reconcile(ctx, volumeName) })
}

func (n *fakeNode) abandon() (Result, error) {
	return n.call(func(ctx context.Context) (Result, error) { return StillOpen, n.journal.Abandon(ctx, volumeName) })
}

// attempt takes a step, with whatever befalls it. refusal is its final error.
func (n *fakeNode) attempt(s step, refusal error, effect func() error) error {
	m := n.luck(n, s)
	switch m {
	case crashBefore:
		panic(crash{})
	case refuse:
		return refusal
	case failBefore:
		return errInDoubt
	case landLate:
		if s == writePV {
			n.late = append(n.late, effect)
		}
		return errInDoubt
	}
	err := effect()
	n.check()
	switch m {
	case crashAfter:
		if s == removeRecord {
			n.kept = n.retain // It may have been about to say so.
		}
		panic(crash{})
	case refuseAfter:
		if s == createVolume && n.cloning && err == nil {
			return refusal
		}
	case failAfter:
		n.kept = n.kept || (s == removeRecord && n.retain)
		return errInDoubt
	}
	return err
}

func (n *fakeNode) Put(r Record) error {
	return n.attempt(putRecord, syscall.ENOSPC, func() (err error) {
		if n.diskFull {
			return syscall.ENOSPC
		}
		n.record, err = encode(r, 0)
		n.copied = false
		return err
	})
}

func (*fakeNode) Check() error { return nil }

func (n *fakeNode) Remove(string) error {
	return n.attempt(removeRecord, syscall.EIO, func() error {
		n.record = nil
		return nil
	})
}

func (n *fakeNode) Create(_ context.Context, request *csi.CreateVolumeRequest) (made *csi.Volume, err error) {
	n.cloning = request.GetVolumeContentSource() != nil
	err = n.attempt(createVolume, status.Error(codes.Internal, "refused"), func() error {
		repeat := n.volume != nil
		if err := n.ensure(request.GetVolumeContentSource() != nil); err != nil {
			return err
		}
		made = &csi.Volume{
			VolumeId: n.volume.id, ContentSource: request.GetVolumeContentSource(),
			AccessibleTopology: []*csi.Topology{{Segments: segmentOf(n.name)}},
		}
		if repeat && n.shrinks {
			made.CapacityBytes = request.GetCapacityRange().GetRequiredBytes() - 4<<10
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return made, nil
}

func (n *fakeNode) ensure(clone bool) error {
	switch {
	case clone && n.sourceGone && (n.volume == nil || n.habit == sourceFirst):
		return status.Error(codes.NotFound, "no such source")
	case n.volume != nil && n.volume.cloned != clone && n.habit == strict:
		return status.Error(codes.AlreadyExists, "it has another source")
	case n.volume != nil && (!n.noRoom || n.habit != roomFirst):
		return nil
	case n.noRoom:
		return status.Error(codes.ResourceExhausted, "full")
	}
	n.made++
	n.volume = &fakeVolume{id: "stable", cloned: clone}
	if !n.stableIDs {
		n.volume.id = fmt.Sprint(n.name, "-", n.made)
	}
	return nil
}

func (n *fakeNode) Delete(_ context.Context, id string, _ map[string]string) error {
	return n.attempt(deleteVolume, status.Error(codes.Internal, "refused"), func() error {
		if n.volume == nil || n.volume.id != id {
			return nil
		}
		if n.volume.retained || (n.claim != nil && n.inUse()) {
			n.t.Fatalf("%s deleted volume %s, which only its reclaim policy may", n.name, id)
		}
		n.volume = nil
		return nil
	})
}

func (n *fakeNode) Claim(context.Context, *corev1.ObjectReference) (claim *model.Claim, err error) {
	err = n.attempt(readAPI, errInDoubt, func() error {
		if n.claim != nil {
			claim = new(*n.claim)
		}
		return nil
	})
	return claim, err
}

func (n *fakeNode) PV(context.Context, string) (pv *corev1.PersistentVolume, err error) {
	err = n.attempt(readAPI, errInDoubt, func() error {
		pv = n.pv
		return nil
	})
	return pv, err
}

func (n *fakeNode) CreatePV(_ context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	pvs := corev1.Resource("persistentvolumes")
	return pv, n.attempt(writePV, apierrors.NewForbidden(pvs, pv.Name, errors.New("denied")), func() error {
		if n.pv != nil {
			return apierrors.NewAlreadyExists(pvs, pv.Name)
		}
		n.pv = pv
		return nil
	})
}

func (n *fakeNode) Secret(context.Context, *corev1.SecretReference) (map[string]string, error) {
	return maps.Clone(secret), nil
}

// befall has the next steps of each kind suffer these mishaps in turn, and no others.
func (w *world) befall(script map[step][]mishap) {
	w.luck = func(_ *fakeNode, s step) mishap {
		if len(script[s]) == 0 {
			return none
		}
		next := script[s][0]
		script[s] = slices.Delete(script[s], 0, 1)
		return next
	}
}
