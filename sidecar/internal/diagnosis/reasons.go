package diagnosis

import (
	"fmt"
	"strings"
)

// A Reason names a state for programs, so none may change.
type Reason string

// The reasons. The catalogue says what each means.
const (
	Bound                  Reason = "Bound"
	NoClaims               Reason = "NoClaims"
	Provisioning           Reason = "Provisioning"
	WaitingForPod          Reason = "WaitingForPod"
	WaitingForPopulator    Reason = "WaitingForPopulator"
	OtherProvisioner       Reason = "OtherProvisioner"
	Resizing               Reason = "Resizing"
	Modifying              Reason = "Modifying"
	Moving                 Reason = "Moving"
	Snapshotting           Reason = "Snapshotting"
	SnapshotReady          Reason = "SnapshotReady"
	Available              Reason = "Available"
	Retained               Reason = "Retained"
	Deleting               Reason = "Deleting"
	NodeReady              Reason = "NodeReady"
	Draining               Reason = "Draining"
	ClaimMissing           Reason = "ClaimMissing"
	ClassMissing           Reason = "ClassMissing"
	PVMissing              Reason = "PVMissing"
	PVUnavailable          Reason = "PVUnavailable"
	NoSidecar              Reason = "NoSidecar"
	NoCoordinator          Reason = "NoCoordinator"
	RoutingRefused         Reason = "RoutingRefused"
	InvalidAnnotation      Reason = "InvalidAnnotation"
	EveryNodeRefused       Reason = "EveryNodeRefused"
	PodHasNodeName         Reason = "PodHasNodeName"
	PodOnWrongNode         Reason = "PodOnWrongNode"
	NotScheduled           Reason = "NotScheduled"
	NoNodeFits             Reason = "NoNodeFits"
	SelectedNodeUnserved   Reason = "SelectedNodeUnserved"
	SourceNotReady         Reason = "SourceNotReady"
	SourceUnreachable      Reason = "SourceUnreachable"
	WaitingForOldVolume    Reason = "WaitingForOldVolume"
	ProvisioningFailed     Reason = "ProvisioningFailed"
	StillPending           Reason = "StillPending"
	VolumesSplit           Reason = "VolumesSplit"
	PodCannotRunAtVolume   Reason = "PodCannotRunAtVolume"
	VolumeNodeUnserved     Reason = "VolumeNodeUnserved"
	MountFailed            Reason = "MountFailed"
	VolumeMissing          Reason = "VolumeMissing"
	VolumeDisplaced        Reason = "VolumeDisplaced"
	NodeLost               Reason = "NodeLost"
	DownForMove            Reason = "DownForMove"
	Terminating            Reason = "Terminating"
	Unknown                Reason = "Unknown"
	ResizeOff              Reason = "ResizeOff"
	ResizeFailed           Reason = "ResizeFailed"
	ModifyOff              Reason = "ModifyOff"
	ModifyFailed           Reason = "ModifyFailed"
	AttributesClassMissing Reason = "AttributesClassMissing"
	MoveRefused            Reason = "MoveRefused"
	MoveBlocked            Reason = "MoveBlocked"
	MoveStalled            Reason = "MoveStalled"
	MoveFailed             Reason = "MoveFailed"
	DrainHeld              Reason = "DrainHeld"
	NoPods                 Reason = "NoPods"
	DeleteFailed           Reason = "DeleteFailed"
	NodeUnserved           Reason = "NodeUnserved"
	NodeFailing            Reason = "NodeFailing"
	NoSnapshotController   Reason = "NoSnapshotController"
	SnapshotNotRouted      Reason = "SnapshotNotRouted"
	SnapshotUnserved       Reason = "SnapshotUnserved"
	SnapshotFailed         Reason = "SnapshotFailed"
)

type gravity int

const (
	// troubled objects need a person. So does one whose reason is in no catalogue.
	troubled gravity = iota
	// blocking is the same for a state in which no pod can start.
	blocking
	fine
)

// An entry is a row of the troubleshooting page. Its texts are Markdown.
type entry struct {
	reason          Reason
	gravity         gravity
	symptom, remedy string
}

var catalogue = []entry{
	{Bound, fine, "The claim has its volume, and storage is no obstacle to its pod.", ""},
	{NoClaims, fine, "The pod mounts no claim, or has ended.", ""},
	{Provisioning, fine, "The volume is being made or bound.", ""},
	{WaitingForPod, fine, "The claim gets its volume once a pod that mounts it can be scheduled.", ""},
	{WaitingForPopulator, fine, "A populator is filling the volume.", ""},
	{OtherProvisioner, fine, "Another provisioner serves its node.", ""},
	{Resizing, fine, "The volume is growing.", ""},
	{Modifying, fine, "The volume's attributes are being changed.", ""},
	{Moving, fine, "The volume is being moved, or is about to be. Its pod may be down for that.", ""},
	{Snapshotting, fine, "The snapshot is being taken.", ""},
	{SnapshotReady, fine, "The snapshot can be restored.", ""},
	{Available, fine, "The PV waits for a claim.", ""},
	{Retained, fine, "The PV is kept without a claim.", ""},
	{Deleting, fine, "The PV's volume is being deleted.", ""},
	{NodeReady, fine, "The node serves the driver.", ""},
	{Draining, fine, "The node is cordoned and held, and no drain of it needs a person.", ""},
	{ClaimMissing, blocking, "A pod stays Pending, and a claim that it mounts does not exist.", "Create the claim."},
	{ClassMissing, blocking, "A claim stays Pending, and names no class or one that does not exist.", "Create the class, or mark one as the default."},
	{PVMissing, blocking, "A claim is Lost or Pending, and its PV does not exist.", "If its node has the volume, [adopt](nodes.md) it."},
	{PVUnavailable, blocking, "A claim names a PV that is Released, another claim's or unlike it.", "Point the PV's `claimRef` at the claim, or create the claim again."},
	{NoSidecar, blocking, "No sidecar has sent a heartbeat for the driver, or from the node.", "Check that the driver's pods run."},
	{NoCoordinator, blocking, "New claims reach no node, and moves stand still.", "Check the coordinator's pods, their logs and their permissions."},
	{RoutingRefused, blocking, "RBAC or admission refuses the write that sends a claim to its node.", "Allow that write."},
	{InvalidAnnotation, blocking, "A claim waits, as one of its annotations makes no sense.", "Correct it."},
	{EveryNodeRefused, blocking, "A claim asks for a volume on every node, which its class or its data source rules out.", "Allow it on [the class](configuration.md)."},
	{PodHasNodeName, blocking, "A pod sets `nodeName`, so nothing selects a node for its claim.", "Use a `nodeSelector`."},
	{PodOnWrongNode, blocking, "A pod sets `nodeName`, and its volume is elsewhere.", "Remove `nodeName`."},
	{NotScheduled, blocking, "A claim would fit, but the scheduler selects no node for its pod.", "Read what the scheduler says."},
	{NoNodeFits, blocking, "No node has room for a claim, or suits its pod.", "Free or add space, or lift what rules the nodes out."},
	{SelectedNodeUnserved, blocking, "The node that was selected for a claim has no working driver or sidecar.", "Start them, or wait for the claim to be rescheduled."},
	{SourceNotReady, blocking, "A clone or restore waits for its source.", "Wait for the source, or name another."},
	{SourceUnreachable, blocking, "A clone or restore cannot be made on its source's node.", "Clear what rules that node out, or [allow moves](move.md#clones-and-restores)."},
	{WaitingForOldVolume, blocking, "A volume from before a rebuild may be meant for the claim.", "[Adopt it, or start afresh](nodes.md#rebuild-a-cluster)."},
	{ProvisioningFailed, blocking, "The driver has failed to make a volume.", "Mend what its message names."},
	{StillPending, blocking, "A claim has waited beyond `--rescue-grace`, with no other cause to show.", "Look at whoever has the next step, which `explain` names."},
	{VolumesSplit, blocking, "A pod's volumes are on different nodes.", "[Move](move.md) one of them."},
	{PodCannotRunAtVolume, blocking, "A pod stays Pending, as its volume's node is cordoned, full or ruled out for it.", "Uncordon the node, let the pod run there, or [move](move.md) the volume."},
	{VolumeNodeUnserved, blocking, "The driver or the sidecar on a volume's node is down.", "Start them."},
	{MountFailed, blocking, "A pod is on its node, and kubelet cannot mount its volume.", "Mend what kubelet's message names."},
	{VolumeMissing, blocking, "A node's driver no longer has a PV's volume.", "Restore the disk, or delete the claim."},
	{VolumeDisplaced, blocking, "A volume is on another node than its PV names, as after a rename.", "[Adopt](nodes.md#rename-a-node) it."},
	{NodeLost, blocking, "A volume's node no longer exists.", "Bring the node or its disk back, or [start afresh](nodes.md#when-a-node-counts-as-lost)."},
	{DownForMove, blocking, "A move has kept a pod down for over a minute.", "Wait for the copy, or call the move off."},
	{Terminating, blocking, "A claim or PV is being deleted, and something still uses it.", "Delete what uses it."},
	{Unknown, blocking, "Something has taken far too long, and no cause is known.", "Read the events and logs that `explain` names."},
	{ResizeOff, troubled, "A claim asks to grow, and nothing expands volumes.", "Turn [resizing](resizing.md) on."},
	{ResizeFailed, troubled, "The driver or kubelet cannot grow a volume.", "Free space, lower the request, or [move](move.md) the volume."},
	{ModifyOff, troubled, "A claim asks for other attributes, and nothing applies them.", "Turn [that](resizing.md#changing-attributes) on."},
	{ModifyFailed, troubled, "The driver has failed to change a volume's attributes.", "Mend what its message names, or name another class."},
	{AttributesClassMissing, troubled, "A claim's VolumeAttributesClass does not exist.", "Create it."},
	{MoveRefused, troubled, "A move cannot start.", "Mend what the message names."},
	{MoveBlocked, troubled, "A move waits for a person: a budget allows no eviction, or the pod would not come back.", "Delete the pod when it suits you, or call the move off."},
	{MoveStalled, troubled, "A move has made no progress for five minutes.", "Mend what it waits for, or call it off."},
	{MoveFailed, troubled, "A move has failed.", "Mend what the message names, and ask again."},
	{DrainHeld, troubled, "A drain waits for data that will not leave by itself.", "[Move or delete it, or allow the drain](drain.md#when-a-drain-waits)."},
	{NoPods, troubled, "A workload has no pods.", "See its controller's events."},
	{DeleteFailed, troubled, "A Released PV's volume is not deleted.", "Follow the message."},
	{NodeUnserved, troubled, "A node's driver or sidecar is down.", "Start them."},
	{NodeFailing, troubled, "A node takes no claims, as its creates kept failing.", "Mend the disk or the driver."},
	{NoSnapshotController, troubled, "Nothing takes a snapshot up.", "Install the snapshot controller."},
	{SnapshotNotRouted, troubled, "A snapshot has not been sent to its node.", "Check that there is a coordinator, which may patch contents."},
	{SnapshotUnserved, troubled, "A snapshot's node is unknown or gone, or has no csi-snapshotter.", "See [backup](backup.md#when-a-snapshot-waits)."},
	{SnapshotFailed, troubled, "The driver has failed to take a snapshot.", "Mend what its message names."},
}

func (r Reason) gravity() gravity {
	for _, e := range catalogue {
		if e.reason == r {
			return e.gravity
		}
	}
	return troubled
}

// Tables returns the reasons as docs/troubleshooting.md has them.
func Tables() string {
	var stuck, well strings.Builder
	for _, e := range catalogue {
		if e.gravity == fine {
			fmt.Fprintf(&well, "| `%s` | %s |\n", e.reason, e.symptom)
		} else {
			fmt.Fprintf(&stuck, "| <a id=%q></a>`%s` | %s | %s |\n", strings.ToLower(string(e.reason)), e.reason, e.symptom, e.remedy)
		}
	}
	return "## Stuck\n\n| Reason | Symptom and cause | What to do |\n|-|-|-|\n" + stuck.String() +
		"\n## Not stuck\n\n| Reason | Meaning |\n|-|-|\n" + well.String()
}
