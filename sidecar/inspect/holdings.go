package inspect

import (
	"context"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/idle"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/retain"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/diagnosis"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/findings"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// holdings is all that is on a driver's nodes. People ask for it before they switch a machine off.
type holdings struct {
	*retain.Census
	// moves counts the unfinished moves from or to each node.
	moves map[string]int
	// blockers finds the running ones by their nodes.
	blockers *cache.Index[model.IdlePod]
	// uncounted says what is left out, and why.
	uncounted string
}

// holdings counts what is on each node. A user who may not list snapshots gets the rest.
func (i *Inspector) holdings(ctx context.Context, s *clusterState) (holdings, error) {
	held := holdings{moves: map[string]int{}}
	contents := cache.New(i.cluster.Sources.Snapshots.VolumeSnapshotContents(), cache.Selector{}, model.ContentOf)
	switch err := contents.Load(ctx); {
	case apierrors.IsForbidden(err):
		held.uncounted = "snapshots are not counted, as you may not list VolumeSnapshotContents"
	case err != nil && !apierrors.IsNotFound(err):
		return holdings{}, fmt.Errorf("list snapshots: %w", err)
	}
	idlePods := cache.New(i.cluster.API.CoreV1().Pods(s.Namespace), idle.Selector(s.Driver), model.IdlePodOf)
	if err := idlePods.Load(ctx); err != nil {
		return holdings{}, fmt.Errorf("list the blockers: %w", err)
	}
	held.blockers = idlePods.IndexBy(func(pod *model.IdlePod) string { return state.When(pod.Role == names.Blocker && pod.Running, pod.Node) })
	onNode := contents.IndexBy(func(c *model.Content) string { return state.When(c.Driver == s.Driver, c.Node) })
	s.hasSnapshots = held.uncounted != "" || slices.ContainsFunc(contents.List(), func(c *model.Content) bool { return c.Driver == s.Driver })
	if s.lacksUnrouted {
		held.uncounted = "volumes are counted in full only by status, as too many PVs have no node label"
	}
	held.Census = retain.NewCensus(s.View, onNode.Count)
	held.Survey()
	for _, move := range s.OpenMoves() {
		if !move.Ended() {
			held.moves[move.From]++
			held.moves[move.To]++
		}
	}
	return held, nil
}

// count fills in what is on a node, given what its heartbeat has added to the PVs.
func (s *clusterState) count(status *NodeStatus, held holdings, found findings.Findings) {
	// A volume that is being moved has two PVs.
	handles := sets.New[string]()
	for _, pv := range slices.Concat(held.VolumesOn(status.Node), found.Displaced) {
		handles.Insert(pv.Handle)
	}
	data := held.KeptOn(status.Node)
	status.Volumes = handles.Len()
	status.Snapshots = data.Snapshots
	status.Moves = held.moves[status.Node]
	if node := s.Nodes.Get(status.Node); node != nil {
		status.AtRisk = data.Lasting() && !kept.Protected(node)
		status.Cordoned = node.Cordoned
		status.Drain = diagnosis.DrainOf(s.View, node, held.HoldOn(node), held.blockers.Count(node.Name) > 0)
	}
	others, _ := status.besides()
	heard := s.Heartbeat(status.Node) != nil || status.State == string(placement.NoDriver)
	status.Empty = status.Volumes+others == 0 && heard && held.uncounted == ""
}

// besides counts what is on the node apart from the volumes that have a PV, and says what it is.
func (n NodeStatus) besides() (count int, what string) {
	var parts []string
	add := func(number int, noun, rest string) {
		if number > 0 {
			count += number
			parts = append(parts, model.Count(number, noun)+rest)
		}
	}
	add(max(len(n.Orphaned), n.Unclaimed-len(n.Displaced)), "volume", " without a PV")
	add(n.OpenRecords, "unfinished create", "")
	add(n.Snapshots, "snapshot", "")
	add(n.Moves, "move", " in progress")
	return count, strings.Join(parts, ", ")
}

// unpinned returns the PVs that let a pod run away from its data, unless their class says that the driver sees to that.
func (s *clusterState) unpinned() (pvs []string) {
	nodes, nodesWith := s.Nodes.List(), map[[2]string]int{}
	for _, node := range nodes {
		for key, value := range node.Labels {
			nodesWith[[2]string{key, value}]++
		}
	}
	admitsSeveral := func(affinity model.Affinity) bool {
		for key, value := range affinity.Parse().Pins {
			if nodesWith[[2]string{key, value}] <= 1 {
				return false // This spares nearly every PV the look at each node.
			}
		}
		admits := s.Admitter(affinity)
		first := slices.IndexFunc(nodes, admits)
		return first >= 0 && slices.ContainsFunc(nodes[first+1:], admits)
	}
	wide := map[model.Affinity]bool{"": true}
	for _, pv := range s.Volumes.List() {
		if pv.Driver != s.Driver || pv.EveryNode || s.followsPod(pv) {
			continue
		}
		if _, known := wide[pv.Affinity]; !known {
			wide[pv.Affinity] = admitsSeveral(pv.Affinity)
		}
		if wide[pv.Affinity] {
			pvs = append(pvs, pv.Name)
		}
	}
	slices.Sort(pvs)
	return pvs
}

// followsPod reports whether a PV's class says that the driver serves it wherever its affinity admits.
func (s *clusterState) followsPod(pv *model.Volume) bool {
	class := s.Class(pv.Class)
	return class != nil && class.AffinityByDriver
}
