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
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// DriverStatus is the state of one driver across the cluster.
type DriverStatus struct {
	Driver string `json:"driver"`
	// Coordinator is nil if there has never been one.
	Coordinator *Coordinator `json:"coordinator"`
	// Standby is nil unless a process is standing by for the coordinator.
	Standby *Coordinator `json:"standby,omitempty"`
	Nodes   []NodeStatus `json:"nodes"`
	// Unplaced are the claims, as "namespace/name", that wait with no node or on one that is gone.
	Unplaced []string `json:"unplaced,omitempty"`
	// LostNodes no longer exist, but PVs still point to them.
	LostNodes []LostNode `json:"lostNodes,omitempty"`
	// Moves are those that are asked for or under way, and those that failed.
	Moves []Move `json:"moves,omitempty"`
	// Problems are set-up mistakes.
	Problems []string `json:"problems,omitempty"`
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
	State   string `json:"state"`
	Volumes int    `json:"volumes"`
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
}

// ClassSpace is a node's use of one class.
type ClassSpace struct {
	Class string `json:"class"`
	// UsedBytes sums the requests of the bound claims.
	UsedBytes int64 `json:"usedBytes"`
	// FreeBytes is what the node advertises, or nil if its driver does not say.
	FreeBytes *int64 `json:"freeBytes"`
}

// Drivers returns the drivers that csi-node-provisioner runs for.
func (i *Inspector) Drivers(ctx context.Context) ([]string, error) {
	leases, err := i.leases(ctx, names.DriverLabel)
	drivers := sets.New[string]()
	for _, l := range leases {
		drivers.Insert(l.Labels[names.DriverLabel])
	}
	return sets.List(drivers), err
}

// Status reports on a driver.
func (i *Inspector) Status(ctx context.Context, driver string) (DriverStatus, error) {
	s, err := i.load(ctx, driver)
	if err != nil {
		return DriverStatus{}, err
	}
	status := DriverStatus{Driver: driver, Nodes: []NodeStatus{}}
	if !s.coordinator.Renewed.IsZero() {
		status.Coordinator = &s.coordinator
	}
	if s.standby.Live {
		status.Standby = &s.standby
	}
	for _, node := range s.sortedNodes() {
		status.Nodes = append(status.Nodes, s.nodeStatus(node.Name))
	}
	for _, node := range s.AwaitingOn.Terms() {
		if s.Nodes.Get(node) == nil {
			status.Unplaced = append(status.Unplaced, s.awaiting(node)...)
		}
	}
	slices.Sort(status.Unplaced)
	status.LostNodes, status.Moves = s.lostNodes(), s.moves()

	csiDriver, err := i.client.StorageV1().CSIDrivers().Get(ctx, driver, metav1.GetOptions{})
	tracked := err == nil && ptr.Deref(csiDriver.Spec.StorageCapacity, false)
	status.Problems = slices.Concat(s.coordinatorProblems(), s.classProblems(tracked), s.nodeProblems(tracked))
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
			if n.Node, n.Volumes = pv.Creator, n.Volumes+1; pv.Bound {
				claims.Insert(pv.Claim)
			}
			if held.Status == owner.Displaced {
				seenOn.Insert(held.Candidates...)
			}
		}
		if n.Claims, n.SeenOn = sets.List(claims), sets.List(seenOn); n.Volumes > 0 {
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

func (s *clusterState) nodeStatus(node string) NodeStatus {
	nodeState := s.NodeState(node)
	status := NodeStatus{Node: node, Ready: nodeState == placement.Serving, State: string(nodeState), Pending: s.awaiting(node)}
	used := map[string]int64{}
	for _, pv := range s.VolumesAt.Get(node) {
		if pv.StandsFor() != "" && pv.MovedBy() != "" {
			continue // It is a second PV for a volume that is being moved.
		}
		status.Volumes++
		if c := s.Claims.Get(pv.Claim); c != nil && c.Volume == pv.Name {
			used[pv.Class] += c.Bytes
		}
	}
	h := s.Heartbeat(node)
	if h == nil {
		return status
	}
	for _, class := range slices.Sorted(maps.Keys(h.Space)) {
		status.Classes = append(status.Classes, ClassSpace{Class: class, UsedBytes: used[class], FreeBytes: h.Space[class].Free})
	}
	found := s.Findings(h)
	status.OpenRecords, status.Orphaned = h.OpenRecords, found.Orphans
	for _, pv := range found.Missing {
		status.Missing = append(status.Missing, pv.Name)
	}
	for _, pv := range found.Displaced {
		status.Displaced = append(status.Displaced, pv.Name)
	}
	if status.AuditOff = h.AuditOff; h.Unclaimed != nil && len(found.Orphans) > 0 {
		status.Unclaimed = h.Unclaimed.Count
	}
	return status
}

func (s *clusterState) coordinatorProblems() (problems []string) {
	if s.needsCoordinator() {
		problems = append(problems, "There is no coordinator, so new claims reach no node. "+startCoordinator)
	}
	if s.leaseNamespaces.Len() > 1 {
		problems = append(problems, fmt.Sprintf("The driver's Leases are in several namespaces: %s. A coordinator hears only the heartbeats in its own, "+
			"so give every process the same one, and delete the Leases elsewhere.", strings.Join(sets.List(s.leaseNamespaces), ", ")))
	}
	for _, problem := range s.relevant(s.report) {
		problems = append(problems, "Coordinator: "+problem)
	}
	return problems
}

// relevant leaves out the lack of permission to delete claims, unless a class asks for that.
func (s *clusterState) relevant(r model.Report) []string {
	asked := slices.ContainsFunc(s.OwnClasses(), func(c *model.Class) bool { return c.DeletesOnNodeLoss })
	return slices.DeleteFunc(slices.Clone(r.Problems), func(problem string) bool { return !asked && problem == r.RecoveryOff })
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

// nodeProblems says each problem once, since most are the same on every node.
func (s *clusterState) nodeProblems(tracked bool) (problems []string) {
	nodesWith := map[string][]string{}
	for _, node := range s.sortedNodes() {
		h := s.Heartbeat(node.Name)
		if nodeState := s.NodeState(node.Name); nodeState == placement.Unheard || (nodeState == placement.Silent && len(s.LabelsOn(node)) > 0) {
			const problem = "has our labels but sends no heartbeat; if its sidecar runs, see the Node's HeartbeatRefused event"
			nodesWith[problem] = append(nodesWith[problem], node.Name)
		}
		if h == nil {
			continue
		}
		own := s.relevant(h.Report)
		if tracked && !h.PublishesCapacity {
			own = append(own, "the CSIDriver asks for storageCapacity, but none is published, so the scheduler selects no node; give the sidecar --enable-capacity")
		}
		for class, cause := range h.Failures {
			own = append(own, fmt.Sprintf("takes no claims%s for now, as its creates kept failing: %s", state.When(class != "", " of class "+class), cause))
		}
		for _, problem := range own {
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
