// Package placement decides which node can serve a set of claims, and says why
// the others cannot. It does no I/O, so the coordinator, the sidecar and the
// explain command all apply the same rules.
package placement

import (
	"cmp"
	"math"
	"slices"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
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
	// Among, unless empty, are the nodes that hold claims colocated with these.
	Among []string
	// Others are the classes of the pods' claims that another node-local driver has yet to place.
	Others []*model.Class
	// Neighbours are the pods that are known to be on a node, or bound for one.
	Neighbours []Neighbour
	// Cluster, unless nil, is every node. Neighbours is then every pod, and all that the scheduler requires is a filter.
	// Without it, required affinity and spread only count in the score.
	Cluster []*model.Node
	// Attached returns the keys of a pod's claims that count towards a node's MaxVolumes. It is set along with Cluster.
	Attached func(*model.Pod) []string
	// FailedOn are the nodes that kept failing at these claims. They are the last resort.
	FailedOn []string
	// Thin has only each volume fit, and not their sum. A thin pool may hold them all, so the driver decides.
	Thin bool
}

// A Need is one volume.
type Need struct {
	Class *model.Class
	Bytes int64
}

// A demand is all the needs of a request in one class.
type demand struct {
	class          *model.Class
	total, largest int64
}

// A filterState is a request that is summed up once, to be judged for many nodes.
type filterState struct {
	Request
	demands       []demand
	neighbourhood neighbourhood
	requirements  requirements
}

func newFilterState(r Request) filterState {
	t := filterState{Request: r, neighbourhood: summarizeNeighbours(r.Pods, r.Neighbours)}
	if r.Cluster != nil {
		t.requirements = summarizeRequirements(r)
	}
	for _, need := range r.Needs {
		i := slices.IndexFunc(t.demands, func(d demand) bool { return d.class.Name == need.Class.Name })
		if i < 0 {
			i, t.demands = len(t.demands), append(t.demands, demand{class: need.Class})
		}
		d := &t.demands[i]
		d.total, d.largest = add(d.total, need.Bytes), max(d.largest, need.Bytes)
	}
	return t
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
func (r Request) pinned() bool {
	return len(r.Sources) > 0 || len(r.Among) > 0 || slices.ContainsFunc(r.Pods, func(pod *model.Pod) bool { return pod.Node != "" })
}

// A NodeState is how a driver is served on a node.
type NodeState string

// The ways in which a node is served, or not.
const (
	Serving NodeState = "ready"
	// Foreign nodes have the driver and another provisioner.
	Foreign    NodeState = "served by another provisioner"
	NoDriver   NodeState = "no driver"
	DriverAway NodeState = "driver not answering"
	Failing    NodeState = "backing off after failed creates"
	Stopped    NodeState = "sidecar stopped"
	Silent     NodeState = "sidecar silent"
	// Unheard nodes carry our ready label, but have never sent a heartbeat.
	Unheard NodeState = "sidecar sends no heartbeat"
	NoNode  NodeState = "node does not exist"
)

// A Candidate is a node and what is known of it.
type Candidate struct {
	Node      *model.Node
	NodeState NodeState
	// Drivers are those that its kubelet knows.
	Drivers []string
	// MaxVolumes is how many of the driver's volumes its pods may have, or nil for any number.
	MaxVolumes *int32
	// Report is empty for a node without a heartbeat.
	Report model.Report
	// Assumed is what has been placed on the node and does not show in Report yet.
	Assumed Assumed
}

// Assumed counts volumes that are on their way.
type Assumed struct {
	Volumes int
	Bytes   int64
	ByClass map[string]int64
}

// Filter says whether the node can serve the request.
// Where each volume fits but not their sum, the driver is the filter.
func Filter(r Request, c Candidate) Status {
	r.Thin = true
	return filter(newFilterState(r), c)
}

func filter(r filterState, c Candidate) Status {
	for _, check := range []func(filterState, Candidate) Status{checkPins, checkNodeState, checkClasses, checkPods, checkNeighbours, checkRequirements, checkCapacity} {
		if v := check(r, c); v.Reason != None {
			v.Node = c.Node.Name
			return v
		}
	}
	return Status{Node: c.Node.Name}
}

// Choose returns the best node for the request, or "", and every node's status.
// The best has the most free space left or, where that is unknown, the fewest volumes.
func Choose(request Request, candidates []Candidate) (string, []Status) {
	r, statuses := newFilterState(request), make([]Status, len(candidates))
	for i, c := range candidates {
		statuses[i] = filter(r, c)
	}
	// Where every storage node is tainted, the pods that come will tolerate it.
	if !slices.ContainsFunc(statuses, func(v Status) bool { return v.Reason == None || v.Reason == NoRoom || v.Reason == Unmeasured }) {
		for i, c := range candidates {
			if statuses[i].Reason == Dedicated {
				statuses[i] = checkCapacity(r, c)
				statuses[i].Node = c.Node.Name
			}
		}
	}
	var best *Candidate
	for i, v := range statuses {
		if v.Reason == None && (best == nil || better(r, &candidates[i], best)) {
			best = &candidates[i]
		}
	}
	if best == nil {
		return "", statuses
	}
	return best.Node.Name, statuses
}

func better(r filterState, a, b *Candidate) bool {
	// Classes may share a pool, so every promise counts against each.
	left := func(c *Candidate) int64 {
		if len(r.Needs) == 0 {
			return 0
		}
		if free := c.Report.Space[r.Needs[0].Class.Name].Free; free != nil {
			return *free - c.Assumed.Bytes
		}
		return 0
	}
	return cmp.Or(
		cmp.Compare(slices.Index(r.FailedOn, a.Node.Name), slices.Index(r.FailedOn, b.Node.Name)),
		cmp.Compare(r.neighbourhood.score(b.Node), r.neighbourhood.score(a.Node)),
		cmp.Compare(left(b), left(a)),
		cmp.Compare(a.Report.Volumes+a.Assumed.Volumes, b.Report.Volumes+b.Assumed.Volumes),
		cmp.Compare(a.Node.Name, b.Node.Name),
	) < 0
}

// add sums sizes without wrapping round: users choose them.
func add(a, b int64) int64 { return min(a, math.MaxInt64-b) + b }
