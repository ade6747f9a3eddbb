package diagnosis

import (
	"fmt"
	"strings"
	"time"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// A Case is one claim, with all that has been read about it.
type Case struct {
	// Cluster is nil if the claim is not of a driver that we serve, or if that cannot be read.
	*Cluster
	// Blind says that the cluster cannot be read, and only the claim's own account is known.
	Blind bool
	Now   time.Time
	Claim *model.Claim
	// Pod mounts the claim, or is nil.
	Pod *model.Pod
	// PV is the one that the claim names, or nil. PVCreated is zero if that is not known.
	PV        *model.Volume
	PVCreated time.Time
	// Classless says that the claim's class does not exist.
	Classless bool
	Lost      bool
	// Finalizers are those of a claim that is being deleted.
	Finalizers []string
	Warnings   Warnings

	// Hold is nil unless an old volume may be meant for the claim.
	Hold *state.Hold
	// Copied are the sources of the claims that Colocated returns, unless SourceTrouble says why there are none yet.
	Copied        []placement.Source
	SourceTrouble error
}

// CaseOf returns what the view alone tells of a claim. pod may be nil.
func (c *Cluster) CaseOf(claim *model.Claim, pod *model.Pod, now time.Time) Case {
	return Case{Cluster: c, Now: now, Claim: claim, Pod: pod, PV: c.Volumes.Get(claim.Volume), Hold: c.OldVolumeHold(claim)}
}

// Finding diagnoses the claim.
func (q Case) Finding() Finding {
	f := q.diagnose()
	if problems := q.Claim.Problems; len(problems) > 0 && f.Reason != InvalidAnnotation {
		f.Cause += " Its " + strings.Join(problems, ". Its ") + "."
	}
	return f
}

func (q Case) diagnose() Finding {
	c := q.Claim
	if c.Terminating && c.Volume == "" {
		return q.terminating()
	}
	// A lost volume is worse news than a move that is not under way, so bound says that first.
	atRest := c.Bound && !c.Move().Status.Phase.UnderWay()
	if f, found := q.moving(); found && !atRest {
		return f
	}
	switch {
	case c.Volume == "" && c.Class == "":
		return stuck(ClassMissing, fmt.Sprintf("Mark a class as the default, and the claim takes it: kubectl annotate storageclass NAME %s=true. "+
			"Or create the claim again with a storageClassName, or create a PV without a class that suits it.", defaultClass),
			"Claim %s names no class, so no volume is made for it.", c.Name)
	case q.Blind:
		return q.byItsOwnAccount()
	case c.Volume != "" && !c.Bound:
		return q.unbound()
	case c.Volume == "" && q.Classless:
		return stuck(ClassMissing, "Create the class, or create the claim again with one that exists.",
			"Claim %s names the class %q, which does not exist.", c.Name, c.Class)
	case q.Cluster == nil:
		return notOurs(c)
	case c.Volume != "":
		return q.bound()
	}
	return q.pending()
}

const defaultClass = "storageclass.kubernetes.io/is-default-class"

func notOurs(c *model.Claim) Finding {
	if c.Volume != "" {
		return fineAs(Bound, "Claim %s is bound to volume %s.", c.Name, c.Volume)
	}
	return stuck(NoSidecar, "If the driver should have this sidecar, check that its pods are running; otherwise see the claim's events.",
		"Claim %s is pending, and no node runs csi-node-provisioner for the driver of class %s.", c.Name, c.Class)
}

// byItsOwnAccount goes by the claim's status and events, which are all that its owner may read.
func (q Case) byItsOwnAccount() Finding {
	c := q.Claim
	const askAnAdmin = "Mend what the message names, or ask an admin to run this command."
	if f, found := q.moving(); found {
		return f
	}
	switch last := q.Warnings.last(pendingWarnings...); {
	case q.Lost:
		return q.pvMissing()
	case c.Terminating:
		return q.terminating()
	case c.Bound && c.Needs != 0:
		return q.changing("its volume's node", nil)
	case c.Bound:
		return notOurs(c)
	case last != nil:
		return stuck(StillPending, askAnAdmin, "Claim %s has no volume. Its last warning was %s: %s", c.Name, last.Reason, last.Message)
	case q.Pod == nil && c.Provisioner == "" && c.Volume == "":
		return fineAs(WaitingForPod, "Claim %s is pending, and no pod mounts it.", c.Name)
	case q.waited() > q.patience(1):
		return stuck(StillPending, askAnAdmin, "Claim %s has waited %s for a volume.%s", c.Name, q.waited(), schedulerSays(q.Pod))
	}
	return fineAs(Provisioning, "Claim %s waits for its volume.", c.Name)
}

var pendingWarnings = []names.Reason{
	names.ProvisioningFailed, names.NodeFailing, names.RoutingRefused, names.StillPending, names.NoNodeFits, names.WaitingForOldVolume,
	names.SourceUnreachable, names.EveryNodeRefused, "VolumeMismatch",
}
