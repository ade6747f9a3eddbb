package names

const (
	// NodeAffinity, on a class, says whether its PVs are pinned to their node, or have only the topology that the driver reports.
	NodeAffinity = Domain + "/node-affinity"

	// RetainMarkPrefix starts the Node annotation that lists which of the autoscalers' annotations are there for a driver's sake.
	RetainMarkPrefix = "retain." + Domain + "/"

	// DoNotDisrupt keeps Karpenter from choosing a Node for removal, and ScaleDownDisabled keeps Cluster Autoscaler.
	DoNotDisrupt      = "karpenter.sh/do-not-disrupt"
	ScaleDownDisabled = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
)

// RetainMark is the Node annotation that lists what was set for driver.
func RetainMark(driver string) string { return RetainMarkPrefix + driver }
