package names

// A Reason is the machine-readable cause of an event.
type Reason string

// Reasons shared with external-provisioner and external-resizer.
const (
	Provisioning             Reason = "Provisioning"
	ProvisioningSucceeded    Reason = "ProvisioningSucceeded"
	ProvisioningFailed       Reason = "ProvisioningFailed"
	CleanupFailed            Reason = "ProvisioningCleanupFailed"
	VolumeFailedDelete       Reason = "VolumeFailedDelete"
	Resizing                 Reason = "Resizing"
	FileSystemResizeRequired Reason = "FileSystemResizeRequired"
	VolumeResizeSuccessful   Reason = "VolumeResizeSuccessful"
	VolumeModify             Reason = "VolumeModify"
	VolumeModifySuccessful   Reason = "VolumeModifySuccessful"
	VolumeModifyFailed       Reason = "VolumeModifyFailed"
	VolumeModifyCanceled     Reason = "VolumeModifyCanceled"
	VolumeResizeFailed       Reason = "VolumeResizeFailed"
)

// Reasons for taking a claim from a node.
const (
	NodeGone          Reason = "NodeGone"
	NoDriver          Reason = "NoDriver"
	SidecarDown       Reason = "SidecarDown"
	DriverUnavailable Reason = "DriverUnavailable"
	NodeFailing       Reason = "NodeFailing"
	HelperReleased    Reason = "HelperReleased"
	PodIncomplete     Reason = "PodIncomplete"
	MovedToSource     Reason = "MovedToSource"
)

// Reasons for which a claim waits.
const (
	WaitingForClaims    Reason = "WaitingForClaims"
	WaitingForSource    Reason = "WaitingForSource"
	SourceUnreachable   Reason = "SourceUnreachable"
	NoNodeFits          Reason = "NoNodeFits"
	EveryNodeRefused    Reason = "EveryNodeRefused"
	InvalidAnnotation   Reason = "InvalidAnnotation"
	RoutingRefused      Reason = "RoutingRefused"
	StillPending        Reason = "StillPending"
	KeptDown            Reason = "KeptDown"
	WaitingForOldVolume Reason = "WaitingForOldVolume"
)

// Other reasons about claims, volumes and nodes.
const (
	TooManyClaims       Reason = "TooManyClaims"
	CopyFailed          Reason = "CopyFailed"
	CopyIDMismatch      Reason = "CopyIDMismatch"
	VolumeKept          Reason = "VolumeKept"
	VolumeOrphaned      Reason = "VolumeOrphaned"
	VolumeDisplaced     Reason = "VolumeDisplaced"
	JournalAtRisk       Reason = "JournalAtRisk"
	JournalLost         Reason = "JournalLost"
	VolumeMissing       Reason = "VolumeMissing"
	JournalUnwritable   Reason = "JournalUnwritable"
	JournalDamaged      Reason = "JournalRecordUnreadable"
	SharedTopology      Reason = "SharedTopology"
	NoCoordinator       Reason = "NoCoordinator"
	CoordinatorResigned Reason = "CoordinatorResigned"
	CoordinatorReplaced Reason = "CoordinatorReplaced"
	HeartbeatRefused    Reason = "HeartbeatRefused"
	HeartbeatMissing    Reason = "HeartbeatMissing"
	PermissionRevoked   Reason = "PermissionRevoked"
	SnapshotUnserved    Reason = "SnapshotUnserved"
	NodeLost            Reason = "NodeLost"
	LostNodeCleanup     Reason = "LostNodeCleanup"
	LostNodeBrake       Reason = "LostNodeBrake"
)

// Reasons about moves.
const (
	DrainHeld     Reason = "DrainHeld"
	DrainReleased Reason = "DrainReleased"
	DrainNotHeld  Reason = "DrainNotHeld"

	MoveRefused   Reason = "MoveRefused"
	MoveStarted   Reason = "MoveStarted"
	MoveWaiting   Reason = "MoveWaiting"
	MoveSucceeded Reason = "MoveSucceeded"
	MoveFailed    Reason = "MoveFailed"
	MoveCanceled  Reason = "MoveCanceled"
	SourceKept    Reason = "SourceKept"
	LastCopyKept  Reason = "LastCopyKept"
)

// MetricPrefix starts the name of every metric that is ours alone.
const MetricPrefix = "csi_node_provisioner_"
