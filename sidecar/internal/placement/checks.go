package placement

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

func checkPins(r filterState, c Candidate) Status {
	for _, source := range r.Sources {
		if source.Node != c.Node.Name {
			return Status{Reason: SourceElsewhere, Subject: source.Node}
		}
	}
	for _, volume := range r.Volumes {
		if !volume.Admits(c.Node) {
			return Status{Reason: VolumeElsewhere, Subject: volume.Name}
		}
	}
	// A source outranks a tie: no other node could make the volume at all.
	if len(r.Sources) == 0 && len(r.Among) > 0 && !slices.Contains(r.Among, c.Node.Name) {
		return Status{Reason: TiedElsewhere, Subject: r.Among[0]}
	}
	return Status{}
}

func checkNodeState(r filterState, c Candidate) Status {
	// Another provisioner bids for claims itself, and is sent only those that must go to it. So is a node whose capacity is unknown.
	if c.NodeState == Serving || ((c.NodeState == Foreign || c.NodeState == Unheard) && r.pinned()) {
		return Status{}
	}
	return Status{Reason: Unserved, Subject: string(c.NodeState)}
}

func checkClasses(r filterState, c Candidate) Status {
	labels := c.Report.Segment.Over(c.Node.Labels)
	for _, d := range r.demands {
		if !d.class.Admits(labels) {
			return Status{Reason: NotAllowed, Subject: d.class.Name}
		}
		if c.Report.Failures[d.class.Name] != "" {
			return Status{Reason: Unserved, Subject: string(Failing)}
		}
	}
	for _, class := range r.Others {
		if !slices.Contains(c.Drivers, class.Provisioner) {
			return Status{Reason: Unserved, Subject: "no driver " + class.Provisioner}
		}
		if !topology.Allows(class.AllowedTopologies, labels) {
			return Status{Reason: NotAllowed, Subject: class.Name}
		}
	}
	return Status{}
}

func checkPods(r filterState, c Candidate) Status {
	if len(r.Pods) == 0 && !r.pinned() {
		return checkAnyPod(c.Node)
	}
	for _, pod := range r.Pods {
		if !Selects(pod, c.Node) {
			return Status{Reason: PodAffinity, Subject: pod.Name}
		}
		if taint, found := untolerated(c.Node, pod.Tolerations); found && pod.Node == "" {
			return taintStatus(taint)
		}
	}
	return Status{}
}

// Selects reports whether a pod's nodeName or, lacking one, its node selector and affinity allow a node.
func Selects(pod *model.Pod, node *model.Node) bool {
	if pod.Node != "" {
		return pod.Node == node.Name
	}
	matches, _ := pod.Affinity.Match(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name, Labels: node.Labels}})
	return matches // What does not parse does not match.
}

// checkAnyPod judges a node for a pod that does not exist yet.
func checkAnyPod(node *model.Node) (v Status) {
	for _, taint := range taints(node) {
		switch {
		case !repels(&taint):
		case isConditionTaint(taint.Key):
			return taintStatus(taint)
		default:
			v = Status{Reason: Dedicated, Subject: taint.Key}
		}
	}
	return v
}

func taintStatus(taint corev1.Taint) Status {
	switch taint.Key {
	case corev1.TaintNodeUnschedulable:
		return Status{Reason: Cordoned}
	case corev1.TaintNodeNotReady:
		return Status{Reason: NotReady}
	}
	return Status{Reason: Tainted, Subject: taint.Key}
}

// HasConditionTaint reports whether a node keeps pods away for a reason that will pass.
func HasConditionTaint(node *model.Node) bool {
	return slices.ContainsFunc(node.Taints, func(taint corev1.Taint) bool { return repels(&taint) && isConditionTaint(taint.Key) })
}

// isConditionTaint reports whether a taint marks a node's condition rather than its purpose.
func isConditionTaint(key string) bool {
	return slices.ContainsFunc([]string{
		"node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node-role.kubernetes.io/control-plane",
		"karpenter.sh/", "ToBeDeletedByClusterAutoscaler", names.StartupTaintPrefix, names.AutoscalerTaintPrefix,
	}, func(prefix string) bool { return strings.HasPrefix(key, prefix) })
}

func untolerated(node *model.Node, tolerations []corev1.Toleration) (corev1.Taint, bool) {
	return corev1helpers.FindMatchingUntoleratedTaint(klog.Logger{}, taints(node), tolerations, repels, true)
}

func repels(taint *corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }

// taints returns a node's taints, with those that its state is about to earn it.
func taints(node *model.Node) []corev1.Taint {
	all := slices.Clip(node.Taints)
	if node.Cordoned {
		all = append(all, corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule})
	}
	if node.NotReady {
		all = append(all, corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule})
	}
	return all
}

func checkNeighbours(r filterState, c Candidate) Status {
	if why := r.neighbourhood.excludes(c.Node); why != "" {
		return Status{Reason: Crowd, Subject: why}
	}
	return Status{}
}

func checkCapacity(r filterState, c Candidate) Status {
	for _, d := range r.demands {
		class := d.class.Name
		space, measured := c.Report.Space[class]
		if !measured && c.NodeState == Serving {
			return Status{Reason: Unmeasured, Subject: class}
		}
		needed := d.total
		if r.Thin {
			needed = d.largest
		}
		if free := max(ptr.Deref(space.Free, 0)-c.Assumed.ByClass[class], 0); space.Free != nil && needed > free {
			return Status{Reason: NoRoom, Free: free, Needed: needed}
		}
		if space.Largest != nil && d.largest > *space.Largest {
			return Status{Reason: NoRoom, Free: *space.Largest, Needed: d.largest}
		}
	}
	return Status{}
}
