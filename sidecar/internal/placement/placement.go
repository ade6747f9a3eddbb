// Package placement decides which node can serve a set of claims, and says why
// the others cannot. It does no I/O, so the coordinator, the sidecar and the
// explain command all apply the same rules.
package placement

import (
	"cmp"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// A Request is a set of volumes that must share a node.
type Request struct {
	Needs []Need
	// Pods must all be able to run on the node.
	Pods []*model.Pod
	// Sources are where the data to be copied is.
	Sources []Source
	// Volumes are the pods' other volumes, which exist already.
	Volumes []Volume
	// Among, unless empty, are the nodes that hold claims tied to these.
	Among []string
}

// A Need is one volume.
type Need struct {
	Class *model.Class
	Bytes int64
}

// A Source is data that can be copied on one node only.
type Source struct {
	model.Source
	Node string
}

// A Volume is a PV that confines its pod.
type Volume struct {
	Name   string
	Admits func(*model.Node) bool
}

// Bytes returns the size of all the volumes together.
func (r Request) Bytes() (total int64) {
	for _, need := range r.Needs {
		total = add(total, need.Bytes)
	}
	return total
}

// pinned reports whether the nodes to choose from are given.
func (r Request) pinned() bool { return len(r.Sources) > 0 || len(r.Among) > 0 }

// A Service is how a driver is served on a node.
type Service string

// The ways in which a node is served, or not.
const (
	Serving Service = "ready"
	// Foreign nodes have the driver and another provisioner.
	Foreign    Service = "served by another provisioner"
	NoDriver   Service = "no driver"
	DriverAway Service = "driver not answering"
	Stopped    Service = "sidecar stopped"
	Silent     Service = "sidecar silent"
	NoNode     Service = "node does not exist"
)

// A Candidate is a node and what is known of it.
type Candidate struct {
	Node    *model.Node
	Service Service
	// Report is empty for a node without a heartbeat.
	Report model.Report
	// Promised is what has been placed on the node and does not show in Report yet.
	Promised Promised
}

// Promised counts volumes that are on their way.
type Promised struct {
	Volumes int
	Bytes   int64
	ByClass map[string]int64
}

// Judge says whether the node can serve the request.
func Judge(r Request, c Candidate) Verdict {
	for _, check := range []func(Request, Candidate) Verdict{checkPins, checkService, checkClasses, checkPods, checkRoom} {
		if v := check(r, c); v.Obstacle != None {
			v.Node = c.Node.Name
			return v
		}
	}
	return Verdict{Node: c.Node.Name}
}

// Choose returns the best node for the request, or "", and every node's verdict.
// The best has the most room left or, where that is unknown, the fewest volumes.
func Choose(r Request, candidates []Candidate) (string, []Verdict) {
	verdicts := make([]Verdict, len(candidates))
	for i, c := range candidates {
		verdicts[i] = Judge(r, c)
	}
	// Where every storage node is tainted, the pods that come will tolerate it.
	if !slices.ContainsFunc(verdicts, func(v Verdict) bool { return v.Obstacle == None || v.Obstacle == NoRoom || v.Obstacle == Unmeasured }) {
		for i, c := range candidates {
			if verdicts[i].Obstacle == Dedicated {
				verdicts[i] = checkRoom(r, c)
				verdicts[i].Node = c.Node.Name
			}
		}
	}
	var best *Candidate
	for i, v := range verdicts {
		if v.Obstacle == None && (best == nil || better(r, &candidates[i], best)) {
			best = &candidates[i]
		}
	}
	if best == nil {
		return "", verdicts
	}
	return best.Node.Name, verdicts
}

func better(r Request, a, b *Candidate) bool {
	// Classes may share a pool, so every promise counts against each.
	left := func(c *Candidate) int64 {
		if len(r.Needs) == 0 {
			return 0
		}
		if free := c.Report.Space[r.Needs[0].Class.Name].Free; free != nil {
			return *free - c.Promised.Bytes
		}
		return 0
	}
	return cmp.Or(
		cmp.Compare(left(b), left(a)),
		cmp.Compare(a.Report.Volumes+a.Promised.Volumes, b.Report.Volumes+b.Promised.Volumes),
		cmp.Compare(a.Node.Name, b.Node.Name),
	) < 0
}

func checkPins(r Request, c Candidate) Verdict {
	for _, source := range r.Sources {
		if source.Node != c.Node.Name {
			return Verdict{Obstacle: SourceElsewhere, Subject: source.Node}
		}
	}
	for _, volume := range r.Volumes {
		if !volume.Admits(c.Node) {
			return Verdict{Obstacle: VolumeElsewhere, Subject: volume.Name}
		}
	}
	// A source outranks a tie: no other node could make the volume at all.
	if len(r.Sources) == 0 && len(r.Among) > 0 && !slices.Contains(r.Among, c.Node.Name) {
		return Verdict{Obstacle: TiedElsewhere, Subject: r.Among[0]}
	}
	return Verdict{}
}

func checkService(r Request, c Candidate) Verdict {
	// Another provisioner bids for claims itself, and is sent only those that must go to it.
	if c.Service == Serving || (c.Service == Foreign && r.pinned()) {
		return Verdict{}
	}
	return Verdict{Obstacle: Unserved, Subject: string(c.Service)}
}

func checkClasses(r Request, c Candidate) Verdict {
	labels := c.Report.Segment.Over(c.Node.Labels)
	for _, need := range r.Needs {
		if !need.Class.Admits(labels) {
			return Verdict{Obstacle: NotAllowed, Subject: need.Class.Name}
		}
	}
	return Verdict{}
}

func checkPods(r Request, c Candidate) Verdict {
	if len(r.Pods) == 0 && !r.pinned() {
		return checkAnyPod(c.Node)
	}
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: c.Node.Name, Labels: c.Node.Labels}}
	for _, pod := range r.Pods {
		if matches, _ := pod.Affinity.Match(node); !matches { // What does not parse does not match.
			return Verdict{Obstacle: PodAffinity, Subject: pod.Name}
		}
		if taint, found := untolerated(c.Node, pod.Tolerations); found {
			return taintVerdict(taint)
		}
	}
	return Verdict{}
}

// checkAnyPod judges a node for a pod that does not exist yet.
func checkAnyPod(node *model.Node) (v Verdict) {
	for _, taint := range taints(node) {
		switch {
		case !repels(&taint):
		case passing(taint.Key):
			return taintVerdict(taint)
		default:
			v = Verdict{Obstacle: Dedicated, Subject: taint.Key}
		}
	}
	return v
}

func taintVerdict(taint corev1.Taint) Verdict {
	switch taint.Key {
	case corev1.TaintNodeUnschedulable:
		return Verdict{Obstacle: Cordoned}
	case corev1.TaintNodeNotReady:
		return Verdict{Obstacle: NotReady}
	}
	return Verdict{Obstacle: Tainted, Subject: taint.Key}
}

// passing reports whether a taint marks a node's condition rather than its purpose.
func passing(key string) bool {
	return slices.ContainsFunc([]string{
		"node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node-role.kubernetes.io/control-plane",
		"karpenter.sh/", "ToBeDeletedByClusterAutoscaler", names.StartupTaintPrefix,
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

func checkRoom(r Request, c Candidate) Verdict {
	for _, need := range r.Needs {
		class := need.Class.Name
		space, measured := c.Report.Space[class]
		if !measured && c.Service == Serving {
			return Verdict{Obstacle: Unmeasured, Subject: class}
		}
		var total int64
		for _, other := range r.Needs {
			if other.Class.Name == class {
				total = add(total, other.Bytes)
			}
		}
		if free := max(ptr.Deref(space.Free, 0)-c.Promised.ByClass[class], 0); space.Free != nil && total > free {
			return Verdict{Obstacle: NoRoom, Free: free, Needed: total}
		}
		if space.Largest != nil && need.Bytes > *space.Largest {
			return Verdict{Obstacle: NoRoom, Free: *space.Largest, Needed: need.Bytes}
		}
	}
	return Verdict{}
}

// add sums sizes without wrapping round: users choose them.
func add(a, b int64) int64 { return min(a, math.MaxInt64-b) + b }
