package main

import (
	"github.com/spf13/pflag"
	logsapi "k8s.io/component-base/logs/api/v1"
)

// addSharedFlags adds the flags of the coordinator, which a sidecar may become.
func (o *options) addSharedFlags(f *pflag.FlagSet) {
	f.StringVar(&o.kubeconfig, "kubeconfig", "",
		"Path to a kubeconfig, for running outside a cluster. The KUBECONFIG environment variable overrides it.")
	f.StringVar(&o.master, "master", "", "URL of the API server, for running outside a cluster.")
	f.Float32Var(&o.CoordinatorQPS, "coordinator-api-qps", o.CoordinatorQPS,
		"Requests per second that the coordinator may make to the API server. It may burst to twice as many.")
	f.StringVar(&o.LeaseNamespace, "leader-election-namespace", "",
		"Namespace of the heartbeat and coordinator Leases. Defaults to the pod's.")

	f.DurationVar(&o.HeartbeatInterval, "heartbeat-interval", o.HeartbeatInterval,
		"Time between a sidecar's heartbeats. One that misses three counts as dead.")
	f.DurationVar(&o.RescueGrace, "rescue-grace", o.RescueGrace,
		"How long a claim waits on a node whose driver is absent or keeps failing before it is rescheduled.")
	f.DurationVar(&o.LostNodeGrace, "lost-node-grace", o.LostNodeGrace, "How long a Node must be absent before its volumes count as lost.")
	f.IntVar(&o.LostNodeMaxPercent, "lost-node-max-percent", o.LostNodeMaxPercent,
		"Stop deleting the claims of lost nodes while at least two nodes, and more than this percentage of all, are lost.")
	f.BoolVar(&o.ImmediateBinding, "node-deployment-immediate-binding", o.ImmediateBinding,
		"Select nodes for Immediate claims. Turn it off if another controller does.")
	f.IntVar(&o.CloningProtectionThreads, "cloning-protection-threads", o.CloningProtectionThreads,
		"Workers that remove the finalizers of clone and restore sources.")
	f.DurationVar(&o.SnapshotOrphanSweepInterval, "snapshot-orphan-sweep-interval", o.SnapshotOrphanSweepInterval,
		"Time between searches for snapshots with a leftover finalizer; 0 for never.")

	f.StringVar(&o.MoverImage, "mover-image", "", "Image of the pods that copy a volume to another node. Volumes cannot be moved without it.")
	f.StringVar(&o.MoverServiceAccount, "mover-service-account", "",
		"Service account of the mover pods, for its image pull secrets. Their namespace's default if empty.")
	f.StringVar(&o.MoverBandwidth, "mover-bandwidth", "0",
		"Most bytes a second that a live pass of one volume may send, such as 100Mi; 0 for no limit.")
	f.StringVar(&o.MoverPod, "mover-pod", "", "JSON with the labels, annotations, priorityClassName and resources of the mover pods.")
	f.IntVar(&o.MovesPerNode, "moves-per-node", o.MovesPerNode, "Most moves that may copy to or from one node at once.")
	f.StringVar(&o.BlockerImage, "blocker-image", "", "This program's own image, for the pods that hold the drain of a node with data. No drain is held without it.")
	f.StringVar(&o.BlockerServiceAccount, "blocker-service-account", "",
		"Service account of the blocker pods, for its image pull secrets. They are deleted along with it.")
	f.StringVar(&o.BlockerPod, "blocker-pod", "", "JSON with the labels, annotations, priorityClassName and resources of the blocker pods.")
	f.StringVar(&o.HTTPEndpoint, "http-endpoint", "", "Address for /metrics, /healthz and /readyz, such as :8080. Off if empty.")
	f.StringVar(&o.metricsAddress, "metrics-address", "", "An older name for --http-endpoint.")
	f.StringVar(&o.MetricsPath, "metrics-path", o.MetricsPath, "HTTP path at which --http-endpoint serves the metrics.")
	f.BoolVar(&o.EnablePprof, "enable-pprof", false, "Serve Go profiles under /debug/pprof/ at --http-endpoint.")
	o.gates.AddFlag(f)
	logsapi.AddFlags(o.logging, f)
}

func (o *options) addSidecarFlags(f *pflag.FlagSet) {
	f.StringVar(&o.CSIAddress, "csi-address", o.CSIAddress, "Path or gRPC address of the CSI driver's socket.")
	f.StringVar(&o.StateDir, "state-dir", "", "Directory on the node for the journal. Defaults to csi-node-provisioner/ beside the socket.")
	f.BoolVar(&o.nodeDeployment, "node-deployment", true,
		"Provision only for the node in NODE_NAME. This is the only mode, so false is refused.")
	f.BoolVar(&o.Coordinator, "coordinator", o.Coordinator,
		"Let this sidecar be elected as the coordinator, which sends claims to their nodes. With false, run the coordinator command.")
	f.BoolVar(&o.Routing, "routing", o.Routing, "Watch only this node's claims and PVs, which needs a coordinator.")
	f.BoolVar(&o.EnableResize, "enable-resize", false, "Expand this node's volumes. Do not run external-resizer as well.")
	f.BoolVar(&o.EnableModify, "enable-modify", false,
		"Apply changes of VolumeAttributesClass to this node's volumes. Do not run external-resizer as well.")
	f.BoolVar(&o.ExtraModifyMetadata, "extra-modify-metadata", false,
		"Send the driver the names of the claim and the PV with each change of attributes.")
	f.DurationVar(&o.AuditInterval, "audit-interval", o.AuditInterval,
		"Time between comparisons of the driver's volumes with the PVs; 0 for never.")

	f.DurationVar(&o.Timeout, "timeout", o.Timeout, "Time limit of each call to the driver.")
	f.DurationVar(&o.ProbeInterval, "probe-interval", 0,
		"Time between probes of the driver. Defaults to a third of --rescue-grace, and at most 10s.")
	f.IntVar(&o.WorkerThreads, "worker-threads", o.WorkerThreads, "How many volumes may be created at once, and how many deleted.")
	f.DurationVar(&o.RetryIntervalStart, "retry-interval-start", o.RetryIntervalStart,
		"Delay before a failed call to the driver is first repeated. It doubles with each failure.")
	f.DurationVar(&o.RetryIntervalMax, "retry-interval-max", o.RetryIntervalMax,
		"Longest delay before a failed call to the driver is repeated.")
	f.Float32Var(&o.KubeAPIQPS, "kube-api-qps", o.KubeAPIQPS, "Requests per second to the API server, for this node's volumes.")
	f.IntVar(&o.KubeAPIBurst, "kube-api-burst", o.KubeAPIBurst,
		"Requests for this node's volumes that may go to the API server at once, above --kube-api-qps.")
	f.DurationVar(&o.ImmediateBaseDelay, "node-deployment-base-delay", o.ImmediateBaseDelay,
		"Without a coordinator: the longest wait before bidding for an Immediate claim.")
	f.DurationVar(&o.ImmediateMaxDelay, "node-deployment-max-delay", o.ImmediateMaxDelay,
		"Without a coordinator: the longest that the wait before bidding for an Immediate claim grows when bids collide.")

	f.StringVar(&o.VolumeNamePrefix, "volume-name-prefix", o.VolumeNamePrefix, "Prefix of volume and PV names.")
	f.IntVar(&o.VolumeNameUUIDLength, "volume-name-uuid-length", o.VolumeNameUUIDLength,
		"Digits of the claim's UID in a volume's name; -1 for all.")
	f.StringVar(&o.DefaultFSType, "default-fstype", "", "File system for classes that name none.")
	f.BoolVar(&o.StrictTopology, "strict-topology", false, "Send the driver only this node's topology, and not all that the class allows.")
	f.BoolVar(&o.ExtraCreateMetadata, "extra-create-metadata", false,
		"Send the driver the names of the claim and the PV with each new volume.")
	f.BoolVar(&o.ControllerPublishReadOnly, "controller-publish-readonly", false, "Mark the PVs of ReadOnlyMany claims as read-only.")
	f.BoolVar(&o.PreventVolumeModeConversion, "prevent-volume-mode-conversion", o.PreventVolumeModeConversion,
		"Refuse to restore a snapshot to another volume mode, unless its content allows that.")

	f.StringVar(&o.MinFree, "min-free", "0",
		"Space in each pool that is not offered to new claims: a size such as 10Gi, or a percentage such as 5%.")
	f.BoolVar(&o.EnableCapacity, "enable-capacity", false, "Tell the scheduler this node's free space, in CSIStorageCapacity objects.")
	f.BoolVar(&o.CapacityForImmediateBinding, "capacity-for-immediate-binding", false,
		"With --enable-capacity, also publish CSIStorageCapacity objects for classes with Immediate binding.")
	f.DurationVar(&o.CapacityPollInterval, "capacity-poll-interval", o.CapacityPollInterval,
		"Time between checks of free space, and of every-node copies.")
	f.IntVar(&o.CapacityThreads, "capacity-threads", o.CapacityThreads, "How many classes' free space the driver may be asked for at once.")
	f.IntVar(&o.CapacityOwnerRefLevel, "capacity-ownerref-level", o.CapacityOwnerRefLevel,
		"Owner of the CSIStorageCapacity objects: -1 for none, 0 for the pod, 1 for its DaemonSet.")
	f.Float32Var(&o.CapacityQPS, "kube-api-capacity-qps", o.CapacityQPS, "Requests per second to the API server, for capacity objects.")
	f.IntVar(&o.CapacityBurst, "kube-api-capacity-burst", o.CapacityBurst,
		"Requests for capacity objects that may go to the API server at once, above --kube-api-capacity-qps.")
}
