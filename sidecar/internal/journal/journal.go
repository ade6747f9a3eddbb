// Package journal makes sure that a volume is never leaked and never lost
// between the call that creates it and the PV that accounts for it.
//
// A record goes to the node's disk before CreateVolume, and again before the PV
// is written. It is closed once the PV exists or the volume does not. Whatever
// happens in between, Reconcile can tell from the record and two live reads
// whether to finish the volume, delete it or leave it alone.
package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	utilcache "k8s.io/apimachinery/pkg/util/cache"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

var (
	// ErrUnwanted means that the claim is gone, bound or no longer for this node.
	ErrUnwanted = errors.New("the claim no longer wants a volume on this node")
	// ErrPublished means that the claim has its PV already.
	ErrPublished = errors.New("the claim already has a PV")
	// ErrNoCapacity marks a driver's refusal for lack of space.
	ErrNoCapacity = errors.New("no room")
	// ErrCleanup marks a driver's failure to delete an unfinished volume. Its record stays open.
	ErrCleanup = errors.New("cannot remove an unfinished volume")
)

// A Driver is all that the journal needs from the CSI driver.
type Driver interface {
	Create(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.Volume, error)
	Delete(ctx context.Context, id string, secrets map[string]string) error
}

// A Cluster is the API server. Its reads are live, and return nil for what does not exist.
type Cluster interface {
	Claim(ctx context.Context, ref *corev1.ObjectReference) (*model.Claim, error)
	PV(ctx context.Context, name string) (*corev1.PersistentVolume, error)
	CreatePV(ctx context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolume, error)
	Secret(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error)
}

// Options are a Journal's dependencies.
type Options struct {
	Node    string
	Segment topology.Segment
	// Labels returns the Node's labels, with the segment.
	Labels func() map[string]string
	Store  Store
	// Found is what the store held at start.
	Found     Contents
	Inventory *Inventory
	Driver    Driver
	Cluster   Cluster
	Peers     Peers
	// Locks has one lock for each volume, which all of the node's features share.
	Locks *loop.Locks
	// PVsOf returns the node's PVs that have a volume ID, from the cache.
	PVsOf func(id string) []*model.Volume
}

// A Journal holds one node's open records. Its methods may be called at once
// for different volumes, and wait for each other on the same one.
type Journal struct {
	Options
	open loop.Map[string, Entry]
	// storing keeps Rewrite from undoing a write that is under way.
	storing sync.RWMutex
	// tried holds the names that this process has made an attempt at.
	tried     *utilcache.Expiring
	listeners []func(Record)
}

// An Entry is a record with what this process knows beyond it. After a restart
// it assumes the worst.
type Entry struct {
	Record
	// Made says that the driver has made the volume, and that PV is complete.
	Made bool
	// Sent says that a write of the PV may have landed, or may yet.
	Sent bool
	// doubt says that a CreateVolume call may have had an effect beyond VolumeID.
	doubt bool
	// unfilled says that a clone or restore has failed in a way that may have left its volume.
	unfilled bool
	// promised says that the store may hold the record as Publishing.
	promised bool
	// unstored says that the store may not hold the record at all.
	unstored bool
}

// New returns a journal that carries on from o.Found.
func New(o Options) *Journal {
	j := &Journal{Options: o, tried: utilcache.NewExpiring()}
	for _, r := range o.Found.Records {
		publishing := r.State == Publishing
		j.open.Set(r.Name(), Entry{Record: j.relocated(r), Made: publishing, Sent: publishing, doubt: r.VolumeID == "" || r.State == Copy})
	}
	return j
}

// relocated brings a record up to date with the node's name and topology, which may have
// changed since it was written. The driver would refuse to repeat a request for another place.
func (j *Journal) relocated(r Record) Record {
	r.Request = volume.RequestedIn(r.Request, j.Segment)
	r.Earlier = volume.RequestedIn(r.Earlier, j.Segment)
	if r.State != Copy && model.VolumeOf(r.PV).Creator != j.Node {
		rehomed := volume.Rehomed(r.PV, j.Node, j.Segment, j.Labels())
		rehomed.Finalizers = r.PV.Finalizers
		r.PV = rehomed
	}
	return r
}

// OnChange has listen called when a record is written or closed. It must not
// block. Call OnChange before any other method.
func (j *Journal) OnChange(listen func(Record)) { j.listeners = append(j.listeners, listen) }

// Get returns the open record of a volume.
func (j *Journal) Get(name string) (Entry, bool) { return j.open.Get(name) }

// Entries returns the open records, sorted by name.
func (j *Journal) Entries() []Entry {
	var entries []Entry
	for _, name := range slices.Sorted(slices.Values(j.open.Keys())) {
		if e, open := j.open.Get(name); open {
			entries = append(entries, e)
		}
	}
	return entries
}

// Create records a plan and has the driver make its volume. If the volume has an
// open record, the recorded request is repeated and not the new one, which a
// changed class could have made incompatible.
func (j *Journal) Create(ctx context.Context, plan volume.Plan, source *model.Source) error {
	want := Record{Plan: plan, State: Creating, Node: j.Node, Opened: time.Now().UTC(), Source: source}
	defer j.Locks.Lock(want.Name())()

	e, open, err := j.resume(ctx, want)
	if err != nil || e.Made {
		return err
	}
	if err := j.confirm(ctx, want); err != nil {
		return err
	}
	if !open {
		e = Entry{Record: want}
	}
	return j.make(ctx, e, open)
}

// Revise replaces a recorded request that never gets an answer with plan's, if that
// differs, and reports whether it did. The name stays, so if the earlier request made
// a volume, the driver returns that or refuses. It is kept for finding the volume then.
func (j *Journal) Revise(plan volume.Plan) (bool, error) {
	defer j.Locks.Lock(plan.PV.Name)()
	e, open := j.open.Get(plan.PV.Name)
	if !open || !e.revisable() {
		return false, nil
	}
	if proto.Equal(e.Request, plan.Request) || e.Request.GetName() != plan.Request.GetName() {
		return false, nil
	}
	e.Earlier = e.Request
	e.Plan = plan
	err := j.put(e)
	return err == nil, err
}

// revisable reports whether the driver has yet to answer the request, and that is the record's first.
func (e Entry) revisable() bool { return e.State == Creating && e.VolumeID == "" && e.Earlier == nil }

// resume returns the open record for want's claim, if there is one that can go on.
func (j *Journal) resume(ctx context.Context, want Record) (e Entry, open bool, err error) {
	e, open = j.open.Get(want.Name())
	switch {
	case slices.Contains(j.Found.Newer, want.Name()):
		return Entry{}, false, fmt.Errorf("the journal record of %s was written by a newer release; run that release to finish it", want.Name())
	case open && e.Claim().UID != want.Claim().UID:
		return Entry{}, false, nameTaken(want.Name())
	case open && e.State == Discarding:
		// A delete that is still in doubt could take the new volume with it.
		_, err := j.reconcile(ctx, e)
		return Entry{}, false, err
	}
	return e, open, nil
}

// make calls CreateVolume for e, which it records first unless that is done.
func (j *Journal) make(ctx context.Context, e Entry, recorded bool) error {
	secrets, err := j.Cluster.Secret(ctx, e.Secret)
	if err != nil {
		return err
	}
	if !recorded || e.unstored {
		e.unstored = false
		if err := j.put(e); err != nil {
			return err
		}
	}
	made, err := j.Driver.Create(ctx, withSecrets(e.Request, secrets))
	if e.mayLeaveUnfilled(err) {
		return j.notFilled(ctx, e, CreateError{error: err})
	}
	if e.refusesRepeat(err) {
		return j.startCopyOver(ctx, e, CreateError{error: err})
	}
	if err != nil {
		return j.notMade(e, CreateError{error: err})
	}
	if j.isOriginal(e, made) {
		return errors.Join(CreateError{error: errOriginal, unusable: true}, j.close(e))
	}
	if other := j.otherUse(e, made.GetVolumeId()); other != "" {
		taken := fmt.Errorf("the driver answered with volume %s, which this node already has as PV %s; delete that one first", made.GetVolumeId(), other)
		return errors.Join(CreateError{error: taken, unusable: true}, j.close(e))
	}
	e.VolumeID = made.GetVolumeId()
	e.doubt = false
	pv, err := e.Complete(made, j.Segment)
	if err != nil {
		return j.reject(ctx, e, CreateError{error: err, unusable: true})
	}
	e.PV = pv
	e.Made = true
	j.open.Set(e.Name(), e)
	return nil
}

var errOriginal = errors.New("the driver answered with the volume that is to be moved, so it does not keep its nodes' volumes apart")

// isOriginal reports whether a driver has answered a borrowed name with the other node's volume, which must never be deleted.
func (j *Journal) isOriginal(e Entry, made *csi.Volume) bool {
	return e.borrowsName() && topology.Excludes(topology.Affinity(made.GetAccessibleTopology()), j.Segment)
}

// otherUse names a PV that has or had the volume which a driver gave a move, or returns "". The move would overwrite it.
func (j *Journal) otherUse(e Entry, id string) string {
	if e.lineage() == e.Name() {
		return ""
	}
	users := j.Inventory.NamesOf(id)
	for _, pv := range j.PVsOf(id) {
		if pv.Creator == j.Node {
			users = append(users, pv.Name)
		}
	}
	if i := slices.IndexFunc(users, func(user string) bool { return user != e.Name() }); i >= 0 {
		return users[i]
	}
	return ""
}

// Knows reports whether the node has or remembers a volume of a lineage.
func (j *Journal) Knows(lineage string) bool {
	return slices.ContainsFunc(j.Entries(), func(e Entry) bool { return e.lineage() == lineage }) ||
		slices.ContainsFunc(j.Inventory.All(), func(s Summary) bool { return s.Lineage == lineage })
}

// reject deals with a reply that is not what was asked for. The volume is deleted only if
// it has never had a PV: a driver may describe an old volume differently each time.
func (j *Journal) reject(ctx context.Context, e Entry, why error) error {
	reconcile := j.rejectCopy
	if e.State != Copy {
		e = e.markedForDeletion()
		reconcile = j.reconcile
	}
	j.open.Set(e.Name(), e)
	switch result, err := reconcile(ctx, e); {
	case err != nil:
		return fmt.Errorf("%w, and deleting it failed: %w", why, err)
	case result == Discarded:
		return fmt.Errorf("%w, so it was deleted", why)
	case result == Published && e.State == Copy:
		return nil
	case result == Published:
		return ErrPublished
	}
	return fmt.Errorf("%w; it is kept, as it may hold data", why)
}

// notMade closes the record if a failed call proves that there is no volume.
func (j *Journal) notMade(e Entry, err error) error {
	outcome := csiclient.OutcomeOf(err)
	if outcome == csiclient.InDoubt {
		e.doubt = true
		j.open.Set(e.Name(), e)
		return err
	}
	switch {
	case e.Earlier != nil && !provesAbsence(err, e.Request):
		// The earlier request may have made the volume after all. Deleting that clears the way.
		j.open.Set(e.Name(), e.markedForDeletion())
	case e.VolumeID == "" && (!e.doubt || provesAbsence(err, e.Request)):
		e.doubt = false
		if failed := j.close(e); failed != nil {
			return errors.Join(err, failed)
		}
	}
	if outcome == csiclient.NoRoom {
		return fmt.Errorf("%w: %w", ErrNoCapacity, err)
	}
	return err
}

// provesAbsence reports whether the failure of a repeated request shows that no earlier
// one made the volume, which the driver would have had to return. Some drivers look
// for room or for the source before they look up the name, so a lack of either proves nothing.
func provesAbsence(err error, request *csi.CreateVolumeRequest) bool {
	if csiclient.SymptomOf(err) != csiclient.BadRequest {
		return false
	}
	outcome := csiclient.OutcomeOf(err)
	return outcome == csiclient.Invalid || (outcome == csiclient.Missing && request.GetVolumeContentSource() == nil)
}

func withSecrets(request *csi.CreateVolumeRequest, secrets map[string]string) *csi.CreateVolumeRequest {
	request = proto.CloneOf(request)
	request.Secrets = secrets
	return request
}

// A CreateError is a failure of CreateVolume, or a reply that is of no use.
type CreateError struct {
	error
	unusable bool
}

// Final reports whether the driver has answered, and is no longer at work on the call.
func (e CreateError) Final() bool {
	return e.unusable || csiclient.OutcomeOf(e.error) != csiclient.InDoubt
}

func (e CreateError) Unwrap() error { return e.error }

// A WriteError is a failure to write a record.
type WriteError struct{ cause error }

// Error leaves out the temporary file's random name, which would make each retry a new event.
func (e WriteError) Error() string {
	cause := e.cause
	if errno, found := errors.AsType[syscall.Errno](cause); found {
		cause = errno
	}
	return "cannot write to the journal in --state-dir: " + cause.Error()
}

func (e WriteError) Unwrap() error { return e.cause }

func (j *Journal) put(e Entry) error {
	j.storing.RLock()
	defer j.storing.RUnlock()
	if err := j.Store.Put(e.Record); err != nil {
		return WriteError{err}
	}
	j.open.Set(e.Name(), e)
	j.notify(e)
	return nil
}

func (j *Journal) close(e Entry) error {
	j.storing.RLock()
	defer j.storing.RUnlock()
	if err := j.Store.Remove(e.Name()); err != nil {
		e.unstored = true
		j.open.Set(e.Name(), e)
		return WriteError{err}
	}
	j.open.Delete(e.Name())
	j.notify(e)
	return nil
}

func (j *Journal) notify(e Entry) {
	for _, listen := range j.listeners {
		listen(e.Record)
	}
}
