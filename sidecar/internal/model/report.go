package model

import (
	"encoding/json"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// A State is what a sidecar says of itself.
type State string

// The states of a sidecar.
const (
	Ready      State = "ready"
	DriverAway State = "driverAway"
	Stopped    State = "stopped"
	// Failing nodes are backing off.
	Failing State = "failing"
)

// A Report is what a sidecar tells the coordinator in each heartbeat.
type Report struct {
	State   State            `json:"state"`
	Segment topology.Segment `json:"segment,omitempty"`
	// Space is the capacity in each class.
	Space map[string]FreeSpace `json:"space,omitempty"`
	// Volumes counts the PVs that are routed to the node.
	Volumes int `json:"volumes,omitempty"`
	// Serves is what the node does for bound claims.
	Serves            Operations `json:"serves,omitempty"`
	PublishesCapacity bool       `json:"publishesCapacity,omitempty"`
	// Stages says that the driver has NodeStageVolume.
	Stages bool `json:"driverStages,omitempty"`
	// Moves says that the sender would lead moves.
	Moves bool `json:"moves,omitempty"`
	// Unrouted sidecars watch every claim and need no coordinator.
	Unrouted bool `json:"unrouted,omitempty"`

	// Failures says why the node is backing off, by class. The empty name stands for all.
	Failures map[string]string `json:"failures,omitempty"`
	// Grace is the sender's --rescue-grace, in nanoseconds.
	Grace time.Duration `json:"grace,omitempty"`

	// Coordinator is set only on the coordinator's Lease.
	Coordinator *CoordinatorReport `json:"coordinator,omitempty"`

	// OpenRecords counts the creates that are not finished.
	OpenRecords int `json:"openRecords,omitempty"`
	// Sources are being copied here, and must keep their finalizers.
	Sources []Source `json:"sources,omitempty"`

	// DeletedCopies are the claims whose every-node PV this node has lately seen go under the
	// Delete policy. It is how a node that was away meanwhile knows to delete its own copy.
	DeletedCopies []types.UID `json:"deletedCopies,omitempty"`

	// Journal says which state directory the sidecar runs from.
	Journal JournalRun `json:"journal,omitzero"`
	// Unclaimed are the volumes that the node remembers, and has no PV for.
	Unclaimed *Unclaimed `json:"unclaimed,omitempty"`
	// Rebuilt is set if the node's state directory is from an earlier cluster.
	Rebuilt *Rebuilt `json:"rebuilt,omitempty"`
	// Superseded holds, by ID, the volumes without a PV that are older copies, each with the name of the PV that has moved on.
	Superseded map[string]string `json:"superseded,omitempty"`
	// InService names the PVs of moves whose volume has since been the claim's own. Only a restored etcd brings such a PV back.
	InService []string `json:"inService,omitempty"`
	// Vouches are the UIDs of the PVs of moves that may go, as the node has just checked that it has the claim's own volume.
	Vouches []string `json:"vouches,omitempty"`
	// Listing is the answer to the adopt command, while that is asking.
	Listing *Listing `json:"listing,omitempty"`

	// AuditOff says why the driver's volumes are not listed.
	AuditOff string `json:"auditOff,omitempty"`
	// Audit is nil until the node has compared its driver's volumes with its PVs.
	Audit *Audit `json:"audit,omitempty"`
	// Problems are set-up mistakes, in words.
	Problems []string `json:"problems,omitempty"`
	// RecoveryOff repeats the problem that matters only to classes which delete the claims of lost nodes.
	RecoveryOff string `json:"recoveryOff,omitempty"`
}

// A CoordinatorReport is what a coordinator tells its successor and the sidecars.
type CoordinatorReport struct {
	// Node is empty for a coordinator that runs on its own. It stays when the Lease is given up.
	Node string `json:"node,omitempty"`
	// InTouch is how long one coordinator after another has been in touch with the API server, in nanoseconds.
	InTouch time.Duration `json:"inTouch,omitempty"`
	// ListSpread is the time over which the sidecars should spread their lists after an outage, in nanoseconds.
	ListSpread time.Duration `json:"listSpread,omitempty"`
}

// A JournalRun is one start of a sidecar on one state directory. A directory that
// is behind the last one reported has missed something, so its records may be out of date.
type JournalRun struct {
	ID     string `json:"id"`
	Number int64  `json:"number"`
}

// NoDisk is the run of a sidecar that could not note its start on the disk.
var NoDisk = JournalRun{ID: "none"}

// OnDisk reports whether the run is noted in a state directory.
func (r JournalRun) OnDisk() bool { return r.ID != "" && r != NoDisk }

// UnmatchedIDs returns the IDs that a node reports having, with no PV of its own.
func (r Report) UnmatchedIDs() (ids []string) {
	if r.Audit != nil {
		ids = r.Audit.Unmatched
	}
	if r.Unclaimed != nil {
		ids = slices.Concat(ids, r.Unclaimed.IDs)
	}
	return slices.Compact(slices.Sorted(slices.Values(ids)))
}

// CurrentIDs returns those of UnmatchedIDs that may be what a PV of another node means.
func (r Report) CurrentIDs() []string {
	return slices.DeleteFunc(r.UnmatchedIDs(), func(id string) bool { return r.Superseded[id] != "" })
}

// Misses reports whether the node says that it lacks the volume of a PV.
func (r Report) Misses(pv string) bool { return r.Audit != nil && slices.Contains(r.Audit.Missing, pv) }

// VouchesFor reports whether the node has the claim's own volume, of which a move's PV is another copy.
func (r Report) VouchesFor(standIn *Volume) bool {
	return slices.Contains(r.Vouches, string(standIn.UID))
}

// Unclaimed sums up a node's remembered volumes that have no PV on it, in little space.
type Unclaimed struct {
	Count int `json:"count"`
	// IDs are the first few.
	IDs []string `json:"ids,omitempty"`
	// Nodes are the names that the node had when it last held them.
	Nodes []string `json:"nodes,omitempty"`
}

// A Listing is one page of a node's volumes that have no PV on it, sorted by ID.
type Listing struct {
	// Request is the value of names.ListRequest that this answers: a nonce, a space and the last ID that the asker has.
	Request string        `json:"request"`
	Volumes []FoundVolume `json:"volumes,omitempty"`
	More    bool          `json:"more,omitempty"`
	Error   string        `json:"error,omitempty"`
}

// A FoundVolume is a volume that a node remembers, or that its driver lists.
type FoundVolume struct {
	ID string `json:"id"`
	// Remembered is nil for a volume that the driver only lists.
	Remembered *Remembered `json:"remembered,omitempty"`
	// Absent says that the driver does not have it.
	Absent bool `json:"absent,omitempty"`
	// Superseded says that it is an older copy, left by a move.
	Superseded bool `json:"superseded,omitempty"`
}

// Remembered is what a node keeps of one of its volumes.
type Remembered struct {
	// Node is the node's name when it last saw the PV.
	Node string `json:"node"`
	// PV has no status, and of its metadata only the name, UID, creation time, labels and annotations.
	PV *corev1.PersistentVolume `json:"pv"`
	// ReleasedOn is the UID that the Node had when it saw the PV Released. It is empty for a volume that was in use.
	ReleasedOn types.UID `json:"releasedOn,omitempty"`
}

// An Audit is where a driver's volumes and the PVs routed to its node differ.
type Audit struct {
	// Unmatched are volumes with no routed PV: orphans, or those of PVs that
	// external-provisioner made and that have not needed a route yet.
	Unmatched []string `json:"unmatched,omitempty"`
	// Partial says that Unmatched leaves some volumes out.
	Partial bool `json:"partial,omitempty"`
	// Missing are the routed PVs that have no volume.
	Missing []string `json:"missing,omitempty"`
}

// FreeSpace is a node's capacity in one class. A nil limit is unknown, and taken to fit.
type FreeSpace struct {
	Free *int64 `json:"free,omitempty"`
	// Largest limits a single volume.
	Largest *int64 `json:"largest,omitempty"`
}

// Limit returns the size of the largest volume that fits, by the scheduler's
// rule, and whether it is known.
func (s FreeSpace) Limit() (bytes int64, known bool) {
	switch {
	case s.Largest != nil:
		return *s.Largest, true
	case s.Free != nil:
		return *s.Free, true
	}
	return 0, false
}

// Equal reports whether both have the same limits.
func (s FreeSpace) Equal(other FreeSpace) bool {
	return ptr.Equal(s.Free, other.Free) && ptr.Equal(s.Largest, other.Largest)
}

// A Heartbeat is a sidecar's Lease.
type Heartbeat struct {
	Report
	Node            string
	Namespace, Name string
	UID             types.UID
	ResourceVersion string
	// Renewed is by the sender's clock, Created and Written by the API server's, and Seen by ours.
	Renewed, Created, Written, Seen time.Time
	// LeaseDuration is how long the sender may be silent and still count as alive.
	LeaseDuration time.Duration
}

// HeartbeatOf reads all but Seen from a Lease. It returns nil for one
// that is no heartbeat. A damaged report still proves that its sender lives.
func HeartbeatOf(lease *coordinationv1.Lease) *Heartbeat {
	node := ptr.Deref(lease.Spec.HolderIdentity, "")
	if lease.Name != names.HeartbeatLease(lease.Labels[names.DriverLabel], node) {
		return nil
	}
	h := &Heartbeat{
		Report:          ReportOf(lease),
		Node:            node,
		Namespace:       lease.Namespace,
		Name:            lease.Name,
		UID:             lease.UID,
		ResourceVersion: lease.ResourceVersion,
		Created:         lease.CreationTimestamp.Time,
		Written:         LastWrite(lease),
		LeaseDuration:   time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 45)) * time.Second,
	}
	if lease.Spec.RenewTime != nil {
		h.Renewed = lease.Spec.RenewTime.Time
	}
	return h
}

// ReportOf reads the report on a Lease.
func ReportOf(lease *coordinationv1.Lease) (r Report) {
	if err := json.Unmarshal([]byte(lease.Annotations[names.Report]), &r); err != nil {
		return Report{State: DriverAway, Problems: []string{"its report cannot be read: " + err.Error()}}
	}
	return r
}
