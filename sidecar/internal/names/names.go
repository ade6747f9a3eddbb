// Package names holds every label, annotation, taint, finalizer and event reason
// that the project reads or writes.
package names

import (
	"crypto/sha256"
	"fmt"
	"hash/fnv"
	"strings"
)

// Our own marks. They are stored in clusters, so none may change.
const (
	Domain = "csi-node-provisioner.io"

	// RouteLabel, on a claim or PV, lets its node select it in a watch.
	RouteLabel = Domain + "/node"
	// RouteToAll is the route of an every-node volume. No node name has capitals.
	RouteToAll = "EveryNode"
	// Gang lists the claims whose volumes must all exist before any gets a PV.
	Gang = Domain + "/gang"

	Group           = Domain + "/group"
	EveryNode       = Domain + "/every-node"
	SourcePlacement = Domain + "/source-placement"
	OnNodeLoss      = Domain + "/on-node-loss"
	MaxDowntime     = Domain + "/max-downtime"
	LastPass        = Domain + "/last-pass"
	// EveryNodeAffinity says whether an every-node PV's affinity asks for the driver's topology keys.
	EveryNodeAffinity = Domain + "/every-node-affinity"
	// Move, on a class, allows moves. MoveTo, on a claim, asks for one: to a node, or to AnyNode.
	Move    = Domain + "/move"
	MoveTo  = Domain + "/move-to"
	AnyNode = "*"
	// StartAfresh, on a claim, asks for a new volume although an old one may be meant for its name.
	StartAfresh = Domain + "/start-afresh"
	// ConfirmDelete, on a PV, has its volume deleted although the gate would keep it. The value is the PV's own UID, which no backup of it has.
	ConfirmDelete = Domain + "/confirm-delete"

	// What we write has a prefix of its own, so that an unknown annotation under Domain is always a slip.

	// FailedOn lists the nodes that kept failing to make a claim's volume.
	FailedOn = "status." + Domain + "/failed-on"
	// Nudged changes each time that a claim is written to wake the scheduler.
	Nudged = "status." + Domain + "/nudged"

	// Replaces, on a PV that was made again under its name, is the UID of the one before.
	Replaces = "status." + Domain + "/replaces"
	// SourceClass, on a VolumeSnapshotContent, is the StorageClass of the volume that it was taken of.
	SourceClass = "status." + Domain + "/source-class"
	// SourceNode, on a VolumeSnapshotContent, repeats its node, for tools that import a snapshot with its annotations but not its labels.
	SourceNode = "status." + Domain + "/source-node"
	// MoveStatus, on a claim, says how its move is going.
	MoveStatus = "status." + Domain + "/move"
	// MovedBy names the move that an object is part of. It is an annotation on PVs, and a label on the rest.
	MovedBy = "status." + Domain + "/moved-by"
	// MoverOrder, on a sender's pod, has it make the last pass.
	MoverOrder = "status." + Domain + "/order"
	// Fenced, on a PV that a move has fenced or detached, holds what is needed to give it back.
	Fenced = "status." + Domain + "/fenced"
	// Staging, on a claim in our own namespace, asks a node for a volume on behalf of another claim.
	Staging = "status." + Domain + "/staging"
	// StandsFor, on a move's own PV, names the PV whose data it holds or held.
	StandsFor = "status." + Domain + "/stands-for"
	// Retired, on the PV of a volume that a claim has moved away from, names that claim. The volume is deleted once nothing needs it.
	Retired = "status." + Domain + "/retired"
	// CopiedAt, on a move's own PV, is when its volume last had all of the claim's data.
	CopiedAt = "status." + Domain + "/copied-at"
	// LastCopy, on a move's own PV, says why it is retained after all.
	LastCopy = "status." + Domain + "/last-copy"
	// VouchFor, on a claim's PV, lists the UIDs of the moves' own PVs that wait to be deleted. Its node repeats them once it has checked its volume.
	VouchFor = "status." + Domain + "/vouch-for"
	// FenceLabel is the Node label that a fenced PV's affinity both demands and forbids.
	FenceLabel = Domain + "/fenced"
	// Replacing, on a claim whose PV is being made again, is the capacity that its status had. A policy keeps such a claim from Lost.
	Replacing = "status." + Domain + "/replacing"
	// AskedBy, on a VolumeMove, is the UID of the claim whose MoveTo it answers, and that annotation's value.
	AskedBy = "status." + Domain + "/asked-by"
	// WasBound, on a PV that no provisioner wrote, is its own UID once the coordinator has seen it bound.
	WasBound = "status." + Domain + "/bound"
	// MovePrefix starts the names of a move's own objects, and SourceSuffix ends those of the PV and the claim for its source.
	MovePrefix   = "move-"
	SourceSuffix = "-source"
	// MoveFinalizer keeps a VolumeMove until it has been finished or undone.
	MoveFinalizer = Domain + "/move"

	// listRequestPrefix starts the Node annotation in which adopt asks a driver's sidecar for its volumes.
	listRequestPrefix = "list." + Domain + "/"
	// Replacement labels the ConfigMap that holds a PV while it is being replaced, with its node's route.
	Replacement = Domain + "/replacement"

	// DriverLabel is on every Lease of ours.
	DriverLabel = Domain + "/driver"
	// Report is the annotation in which a heartbeat describes its node.
	Report = Domain + "/report"
	// Publisher names the node that keeps a CSIStorageCapacity up to date.
	Publisher = Domain + "/publisher"

	ReadyLabelPrefix   = "ready." + Domain + "/"
	ClassLabelPrefix   = "class." + Domain + "/"
	StartupTaintPrefix = "not-ready." + Domain + "/"
	// AutoscalerTaintPrefix marks a startup taint for a Cluster Autoscaler whose flags cannot be set.
	AutoscalerTaintPrefix = "startup-taint.cluster-autoscaler.kubernetes.io/"
)

// Marks that Kubernetes and the other CSI sidecars define.
const (
	SelectedNode           = "volume.kubernetes.io/selected-node"
	StorageProvisioner     = "volume.kubernetes.io/storage-provisioner"
	BetaStorageProvisioner = "volume.beta.kubernetes.io/storage-provisioner"
	ProvisionedBy          = "pv.kubernetes.io/provisioned-by"
	MigratedTo             = "pv.kubernetes.io/migrated-to"
	NoNodeExpansion        = "volume.kubernetes.io/node-expansion-not-required"

	DeletionSecretName      = "volume.kubernetes.io/provisioner-deletion-secret-name"
	DeletionSecretNamespace = "volume.kubernetes.io/provisioner-deletion-secret-namespace"
	ModifySecretName        = "volume.kubernetes.io/controller-modify-secret-name"
	ModifySecretNamespace   = "volume.kubernetes.io/controller-modify-secret-namespace"
	ProvisionerIdentity     = "storage.kubernetes.io/csiProvisionerIdentity"

	VolumeFinalizer   = "external-provisioner.volume.kubernetes.io/finalizer"
	CloneFinalizer    = "provisioner.storage.kubernetes.io/cloning-protection"
	SnapshotFinalizer = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"

	// The snapshot controller puts these on a claim while its snapshot is taken, and on a content until its node has deleted it.
	SnapshotSourceFinalizer = "snapshot.storage.kubernetes.io/pvc-as-source-protection"
	ContentFinalizer        = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"
	SnapshotBeingCreated    = "snapshot.storage.kubernetes.io/volumesnapshot-being-created"

	SnapshotNode    = "snapshot.storage.kubernetes.io/managed-by"
	AllowModeChange = "snapshot.storage.kubernetes.io/allow-volume-mode-change"

	CapacityDriver    = "csi.storage.k8s.io/drivername"
	CapacityManagedBy = "csi.storage.k8s.io/managed-by"
)

const (
	maxLabel = 63
	maxName  = 253
)

// ReadyLabel is the Node label that says that driver answers there.
func ReadyLabel(driver string) string { return ReadyLabelPrefix + driver }

// ClassLabel is the Node label that says that there is room in class.
func ClassLabel(class string) string { return ClassLabelPrefix + shorten(class, maxLabel, "_") }

// IsStartupTaint reports whether key is that of a taint which we remove once driver is ready.
func IsStartupTaint(key, driver string) bool {
	return key == StartupTaintPrefix+driver || key == AutoscalerTaintPrefix+driver
}

// ListRequest is the Node annotation that asks driver's sidecar for its volumes.
func ListRequest(driver string) string { return listRequestPrefix + driver }

// ReplacementName is the name of the ConfigMap that holds a PV while it is being replaced.
func ReplacementName(pv string) string { return shorten("replace-"+pv, maxName, "-") }

// OurNodeLabel reports whether key is a label that we put on Nodes.
func OurNodeLabel(key string) bool {
	return strings.HasPrefix(key, ReadyLabelPrefix) || strings.HasPrefix(key, ClassLabelPrefix)
}

// Route is the value of RouteLabel for a node. The underscore, which no node
// name has, keeps a shortened name apart from every real one.
func Route(node string) string { return shorten(node, maxLabel, "_") }

// HeartbeatLease is the name of the Lease that a node's sidecar renews.
func HeartbeatLease(driver, node string) string {
	return shorten(strings.ToLower(driver)+"-node-"+node, maxName, "-")
}

// CoordinatorLease is the name of the Lease that a driver's coordinator holds.
func CoordinatorLease(driver string) string { return strings.ToLower(driver) + "-coordinator" }

// StandbyLease is the name of the Lease that a driver's standby holds.
func StandbyLease(driver string) string { return strings.ToLower(driver) + "-standby" }

func shorten(name string, limit int, separator string) string {
	if len(name) <= limit {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	suffix := fmt.Sprintf("%s%x", separator, sum[:8])
	return strings.TrimRight(name[:limit-len(suffix)], ".-") + suffix
}

// ManagedBy is the value of CapacityManagedBy for a node. It equals
// external-provisioner's, so that each adopts the other's objects.
func ManagedBy(node string) string {
	const base = "external-provisioner"
	hash := func(s string) string {
		h := fnv.New32a()
		h.Write([]byte(s))
		return fmt.Sprintf("%08x", h.Sum32())
	}
	full := base + "-" + node
	keep := maxLabel - len("-12345678-") - len(node)
	switch {
	case len(full) <= maxLabel:
		return full
	case keep > 0:
		return base[:keep] + "-" + hash(base) + "-" + node
	default:
		return base + "-" + hash(full)
	}
}
