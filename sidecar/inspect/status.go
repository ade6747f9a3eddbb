package inspect

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/survey"
)

// DriverStatus is the state of one driver across the cluster.
type DriverStatus struct {
	Driver string `json:"driver"`
	// Attention has the pods, claims and nodes that need a person, without the nodes' verdicts.
	Attention []Explanation `json:"attention,omitempty"`
	// Coordinator is nil if there has never been one.
	Coordinator *survey.Coordinator `json:"coordinator"`
	// Standby is nil unless a process is standing by for the coordinator.
	Standby *survey.Coordinator `json:"standby,omitempty"`
	Nodes   []NodeStatus        `json:"nodes"`
	// Unplaced are the claims, as "namespace/name", that wait with no node or on one that is gone.
	Unplaced []string `json:"unplaced,omitempty"`
	// PendingClaims are all that wait for a volume, oldest first.
	PendingClaims []PendingClaim `json:"pendingClaims,omitempty"`
	// LostNodes no longer exist, but PVs still point to them.
	LostNodes []LostNode `json:"lostNodes,omitempty"`
	// Moves are those that are asked for or under way, and those that failed.
	Moves []Move `json:"moves,omitempty"`
	// Unpinned are the PVs whose affinity lets a pod run on a node that lacks its data.
	Unpinned []string `json:"unpinned,omitempty"`
	// Uncounted says what the nodes' figures leave out, and why.
	Uncounted string `json:"uncounted,omitempty"`
	// Problems are set-up mistakes.
	Problems []string `json:"problems,omitempty"`
	// Notes are the permissions that are lacking for features which nothing uses.
	Notes []string `json:"notes,omitempty"`
}

// A LostNode is a node that is gone and has left PVs behind.
type LostNode struct {
	// Node is empty if the PVs do not name it.
	Node    string `json:"node"`
	Volumes int    `json:"volumes"`
	// Claims are those that are still bound to its PVs, as "namespace/name".
	Claims []string `json:"claims,omitempty"`
	// SeenOn are the nodes that have its volumes now.
	SeenOn []string `json:"seenOn,omitempty"`
}

// NodeStatus is the state of a driver on one node.
type NodeStatus struct {
	Node  string `json:"node"`
	Ready bool   `json:"ready"`
	// State is "ready", or says what is amiss.
	State string `json:"state"`
	// Volumes counts those that have a PV, and are or may be on the node.
	Volumes   int `json:"volumes"`
	Snapshots int `json:"snapshots,omitempty"`
	// Moves counts the unfinished ones from or to the node.
	Moves int `json:"moves,omitempty"`
	// Empty says that nothing is on the node, with or without a PV, apart from its copies of every-node volumes.
	Empty bool `json:"empty,omitempty"`
	// AtRisk says that the node has data to keep, and that an autoscaler may remove it.
	AtRisk   bool `json:"atRisk,omitempty"`
	Cordoned bool `json:"cordoned,omitempty"`
	// Drain is nil if a drain would pass, and rightly so.
	Drain *Drain `json:"drain,omitempty"`
	// Classes is sorted by name.
	Classes     []ClassSpace `json:"classes,omitempty"`
	Pending     []string     `json:"pending,omitempty"`
	OpenRecords int          `json:"openRecords,omitempty"`
	// Orphaned are the IDs of volumes without a PV, and Missing the PVs without a volume.
	Orphaned []string `json:"orphaned,omitempty"`
	Missing  []string `json:"missing,omitempty"`
	// Displaced are the PVs whose volumes are here, although they point elsewhere.
	Displaced []string `json:"displaced,omitempty"`
	// Unclaimed counts the volumes that the node remembers, and has no PV for.
	Unclaimed int `json:"unclaimed,omitempty"`
	// AuditOff says why the node does not compare its volumes with the PVs.
	AuditOff string `json:"auditOff,omitempty"`

	found findings.Findings
}

// ClassSpace is a node's use of one class.
type ClassSpace struct {
	Class string `json:"class"`
	// RequestedBytes sums the requests of the bound claims. A driver does not say how much of that they have filled.
	RequestedBytes int64 `json:"requestedBytes"`
	// FreeBytes is what the node advertises, or nil if its driver does not say.
	FreeBytes *int64 `json:"freeBytes"`
}

// Troubled reports whether anything needs attention.
func (s DriverStatus) Troubled() bool { return len(s.Attention)+len(s.Problems)+len(s.LostNodes) > 0 }

// attention finds what needs a person, the pods that are down first.
func (q *inquiry) attention(ctx context.Context, s *clusterState, status *DriverStatus) error {
	pods, err := q.podsDown(ctx, s, s.known.PendingPods(func(c *model.Claim) bool { return c.Bound }))
	if err != nil {
		return err
	}
	for _, pod := range pods {
		if pod.Stuck {
			status.Attention = append(status.Attention, pod.Explanation)
		}
	}
	var pending []Explanation
	if status.PendingClaims, pending, err = q.pendingClaims(ctx, s); err != nil {
		return err
	}
	changes, err := q.stuckChanges(ctx, s)
	status.Attention = slices.Concat(status.Attention, pending, changes)
	for _, node := range status.Nodes {
		// A node without the driver needs nobody, and neither does an orphan, which may be retained data.
		ours := node.State != string(placement.NoDriver) && node.State != string(placement.Foreign)
		if f := s.nodeCase(node).Finding(); f.Stuck() && (ours || (node.Drain != nil && node.Drain.Stuck)) {
			status.Attention = append(status.Attention, explanationOf("node", "", node.Node, f))
		}
	}
	for n := range status.Attention {
		status.Attention[n].Nodes = nil
	}
	return err
}

// Status reports on a driver.
func (i *Inspector) Status(ctx context.Context, driver string) (DriverStatus, error) {
	s, err := i.load(ctx, driver)
	if err != nil {
		return DriverStatus{}, err
	}
	held, err := i.holdings(ctx, s)
	if err != nil {
		return DriverStatus{}, err
	}
	status := DriverStatus{Driver: driver, Nodes: []NodeStatus{}, Unpinned: s.unpinned(), Uncounted: held.uncounted}
	if !s.Coordinator.Renewed.IsZero() {
		status.Coordinator = &s.Coordinator
	}
	if s.Standby.Live {
		status.Standby = &s.Standby
	}
	for _, node := range s.SortedNodes() {
		status.Nodes = append(status.Nodes, s.nodeStatus(node.Name, held))
	}
	for _, node := range s.AwaitingOn.Terms() {
		if s.Nodes.Get(node) == nil {
			status.Unplaced = append(status.Unplaced, s.awaiting(node)...)
		}
	}
	slices.Sort(status.Unplaced)
	status.LostNodes = s.lostNodes()
	status.Moves = s.OpenMoves()

	if err := i.inquire(s).attention(ctx, s, &status); err != nil {
		return status, err
	}
	csiDriver, err := i.cluster.API.StorageV1().CSIDrivers().Get(ctx, driver, metav1.GetOptions{})
	tracked := err == nil && ptr.Deref(csiDriver.Spec.StorageCapacity, false)
	status.Problems = slices.Concat(s.coordinatorProblems(), s.classProblems(tracked), s.nodeProblems(tracked))
	status.Notes = s.notes()
	return status, client.Failure(err, "read CSIDriver "+driver)
}

func (s *clusterState) lostNodes() (lost []LostNode) {
	withoutNode, ownerOf := s.WithoutNode(), s.Owners()
	for _, origin := range slices.Sorted(maps.Keys(withoutNode)) {
		var n LostNode
		claims, seenOn := sets.New[string](), sets.New[string]()
		for _, pv := range withoutNode[origin] {
			held := ownerOf(pv)
			if pv.Creator == "" && held.Status != owner.Lost {
				continue // Written by hand, for nodes that exist.
			}
			n.Node = pv.Creator
			n.Volumes++
			if pv.Bound {
				claims.Insert(pv.Claim)
			}
			if held.Status == owner.Displaced {
				seenOn.Insert(held.Candidates...)
			}
		}
		n.Claims = sets.List(claims)
		n.SeenOn = sets.List(seenOn)
		if n.Volumes > 0 {
			lost = append(lost, n)
		}
	}
	return lost
}

func (s *clusterState) awaiting(node string) (keys []string) {
	for _, c := range s.AwaitingOn.Get(node) {
		keys = append(keys, c.Key())
	}
	slices.Sort(keys)
	return keys
}

func (s *clusterState) nodeStatus(node string, held holdings) NodeStatus {
	nodeState := s.NodeState(node)
	status := NodeStatus{Node: node, Ready: nodeState == placement.Serving, State: string(nodeState), Pending: s.awaiting(node)}
	var found findings.Findings
	if h := s.Heartbeat(node); h != nil {
		found = s.Findings(h)
		status.Classes = s.classSpaces(h, held.VolumesOn(node))
		status.OpenRecords = h.OpenRecords
		status.Orphaned = found.Orphans
		status.AuditOff = h.AuditOff
		if h.Unclaimed != nil && len(found.Orphans) > 0 {
			status.Unclaimed = h.Unclaimed.Count
		}
	}
	for _, pv := range found.Missing {
		status.Missing = append(status.Missing, pv.Name)
	}
	for _, pv := range found.Displaced {
		status.Displaced = append(status.Displaced, pv.Name)
	}
	status.found = found
	s.count(&status, held, found)
	return status
}

func (s *clusterState) classSpaces(h *model.Heartbeat, pvs []*model.Volume) (spaces []ClassSpace) {
	used := map[string]int64{}
	for _, pv := range pvs {
		if c := s.Claims.Get(pv.Claim); c != nil && c.Volume == pv.Name {
			used[pv.Class] += c.Bytes
		}
	}
	for _, class := range slices.Sorted(maps.Keys(h.Space)) {
		spaces = append(spaces, ClassSpace{Class: class, RequestedBytes: used[class], FreeBytes: h.Space[class].Free})
	}
	return spaces
}

func (s *clusterState) coordinatorProblems() (problems []string) {
	if s.known.Leaderless {
		problems = append(problems, "There is no coordinator, so new claims reach no node. "+diagnosis.StartCoordinator)
	}
	if s.LeaseNamespaces.Len() > 1 {
		problems = append(problems, fmt.Sprintf("The driver's Leases are in several namespaces: %s. A coordinator hears only the heartbeats in its own, "+
			"so give every process the same one, and delete the Leases elsewhere.", strings.Join(sets.List(s.LeaseNamespaces), ", ")))
	}
	for _, problem := range s.relevant(s.Report) {
		problems = append(problems, "Coordinator: "+problem)
	}
	return problems
}

// relevant leaves out the lack of permissions that nothing needs.
func (s *clusterState) relevant(r model.Report) []string {
	asked := slices.ContainsFunc(s.OwnClasses(), func(c *model.Class) bool { return c.DeletesOnNodeLoss })
	return slices.DeleteFunc(slices.Clone(r.Problems), func(problem string) bool { return (!asked && problem == r.RecoveryOff) || s.isNote(problem) })
}

func (s *clusterState) isNote(problem string) bool {
	return !s.hasSnapshots && rbac.RouteSnapshots.Lacks(problem)
}

func (s *clusterState) notes() []string {
	problems := sets.New(s.Report.Problems...)
	for _, h := range s.Heartbeats.List() {
		problems.Insert(h.Problems...)
	}
	return slices.DeleteFunc(sets.List(problems), func(problem string) bool { return !s.isNote(problem) })
}

func (s *clusterState) classProblems(tracked bool) (problems []string) {
	for _, class := range s.OwnClasses() {
		if !class.Guarded() && !tracked {
			problems = append(problems, fmt.Sprintf("Nothing keeps the claims of class %s off nodes without the driver; %s.", class.Name, class.GuardAdvice()))
		}
		for _, problem := range class.Problems {
			problems = append(problems, fmt.Sprintf("Class %s: %s.", class.Name, problem))
		}
	}
	slices.Sort(problems)
	return problems
}

func (s *clusterState) problemsOf(h *model.Heartbeat, tracked bool) []string {
	problems := s.relevant(h.Report)
	if tracked && !h.PublishesCapacity {
		problems = append(problems, "the CSIDriver asks for storageCapacity, but none is published, so the scheduler selects no node; give the sidecar --enable-capacity")
	}
	for class, cause := range h.Failures {
		problems = append(problems, fmt.Sprintf("takes no claims%s for now, as its creates kept failing: %s", state.When(class != "", " of class "+class), cause))
	}
	return problems
}

// nodeProblems says each problem once, since most are the same on every node.
func (s *clusterState) nodeProblems(tracked bool) (problems []string) {
	nodesWith := map[string][]string{}
	for _, node := range s.SortedNodes() {
		h := s.Heartbeat(node.Name)
		if nodeState := s.NodeState(node.Name); nodeState == placement.Unheard || (nodeState == placement.Silent && len(s.LabelsOn(node)) > 0) {
			const problem = "has our labels but sends no heartbeat; if its sidecar runs, see the Node's HeartbeatRefused event"
			nodesWith[problem] = append(nodesWith[problem], node.Name)
		}
		if h == nil {
			continue
		}
		for _, problem := range s.problemsOf(h, tracked) {
			nodesWith[problem] = append(nodesWith[problem], node.Name)
		}
		if twin := s.Twin(h); h.Node < twin {
			problems = append(problems, state.TwinWarning(h, twin))
		}
	}
	for _, problem := range slices.Sorted(maps.Keys(nodesWith)) {
		where := "Node " + nodesWith[problem][0]
		if others := len(nodesWith[problem]) - 1; others > 0 {
			where += " and " + model.Count(others, "other")
		}
		problems = append(problems, where+": "+problem)
	}
	return problems
}
