package provision

import (
	"errors"
	"slices"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/journal"
)

const (
	// A create that only times out may be making a large volume, so it gets this many graces.
	slowGraces = 10
	// maxFailedOn is how many nodes a claim is sent away from before it stays put.
	maxFailedOn = 8
)

// A failure is a create that failed although the volume seems to fit, with what
// is known of its circumstances. Drivers answer Internal or Unknown to a broken
// disk and a bad request alike, so the circumstances have to tell the two apart.
type failure struct {
	err  error
	node string
	// lasted is how long this claim has been failing here.
	lasted time.Duration
	// failedOn are the nodes that have sent the claim away before.
	failedOn []string
	// filled says that the volume has a data source or is for a move, which may be the cause and keeps it here anyway.
	filled bool
	// backingOff says that the node does not offer the claim's class at present.
	backingOff bool
	// classWorks says that another volume of the class was made while this one was failing.
	classWorks bool
}

// A remedy is what a node does about a failure.
type remedy int

const (
	// retry keeps the claim, and leaves it to the library's backoff.
	retry remedy = iota
	// wait is retry, with one attempt at the end of the failure's patience.
	wait
	// reschedule takes the claim from the node.
	reschedule
	// brieflyBackOff also withdraws the class, for just as long as the scheduler needs to choose another node.
	brieflyBackOff
	// backOff also withdraws the node, for longer each time.
	backOff
)

func (f failure) unwritable() bool { return errors.As(f.err, new(journal.WriteError)) }
func (f failure) slow() bool       { return csiclient.SymptomOf(f.err) == csiclient.Slow }

// mayBeTheNodes reports whether the node could be at fault.
func (f failure) mayBeTheNodes() bool {
	if f.unwritable() {
		return true
	}
	fromDriver := errors.As(f.err, new(journal.CreateError)) || errors.Is(f.err, journal.ErrCleanup)
	unexplained := f.slow() || csiclient.SymptomOf(f.err) == csiclient.Unexplained
	return fromDriver && unexplained && !f.filled
}

// patience returns how long the failure may last.
func (f failure) patience(grace time.Duration) time.Duration {
	if f.slow() {
		return slowGraces * grace
	}
	return grace
}

func (f failure) remedy(grace time.Duration) remedy {
	triedElsewhere := slices.ContainsFunc(f.failedOn, func(node string) bool { return node != f.node })
	switch {
	case !f.mayBeTheNodes():
		return retry
	case f.backingOff:
		return reschedule
	case f.lasted < f.patience(grace):
		return wait
	case f.unwritable(), !f.classWorks && !triedElsewhere:
		return backOff
	// From here on the claim is the likelier cause, and it must not take one node after another down.
	case f.slow(), slices.Contains(f.failedOn, f.node), len(f.failedOn) >= maxFailedOn:
		return retry
	case f.classWorks:
		return reschedule
	}
	return brieflyBackOff
}

// classEvidence is what tells a failing class from a failing node.
type classEvidence struct {
	// others says that the driver has other classes.
	others bool
	// othersWork says that one of them made a volume while this one was failing.
	othersWork bool
	// hasVolumes and othersHaveVolumes are about this node.
	hasVolumes, othersHaveVolumes bool
	// steerable says that withdrawing the class alone keeps new claims away.
	steerable bool
}

// blamesClass reports whether to withdraw one class and not the node. A class that
// has never worked here may name a wrong pool, which must not stop the others.
func (e classEvidence) blamesClass() bool {
	suspect := !e.hasVolumes && (e.steerable || e.othersHaveVolumes)
	return e.others && (e.othersWork || suspect)
}
