package retain

import (
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kept"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// A Census says what is on each node. PVs with the same creator and affinity share a
// place, and package owner is asked once for each place, not for each PV.
type Census struct {
	view      *state.View
	snapshots func(node string) int
	byPlace   *cache.Index[model.Volume]

	mu       sync.RWMutex
	nodesOf  map[string][]string
	placesOn map[string][]string
}

// NewCensus returns a census of view, which is empty until its first Survey. snapshots counts those on a node.
func NewCensus(view *state.View, snapshots func(node string) int) *Census {
	c := &Census{view: view, snapshots: snapshots}
	c.byPlace = view.Volumes.IndexBy(c.placeOf)
	return c
}

func (c *Census) placeOf(pv *model.Volume) string {
	if c.view.Origin(pv) == "" {
		return ""
	}
	return pv.Creator + " " + string(pv.Affinity)
}

// Survey finds the nodes that each place may be. It is due again when a place is new, or a node has changed.
// It returns the nodes whose places are not what they were.
func (c *Census) Survey() (changed []string) {
	nodesOf, placesOn := map[string][]string{}, map[string][]string{}
	for _, place := range slices.Sorted(slices.Values(c.byPlace.Terms())) {
		pv := c.byPlace.Any(place)
		if pv == nil {
			continue
		}
		held := c.view.OwnerByPV(pv)
		nodesOf[place] = held.Candidates
		if held.Status == owner.Held {
			nodesOf[place] = []string{held.Node}
		}
		for _, node := range nodesOf[place] {
			placesOn[node] = append(placesOn[node], place)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for node := range sets.KeySet(placesOn).Union(sets.KeySet(c.placesOn)) {
		if !slices.Equal(placesOn[node], c.placesOn[node]) {
			changed = append(changed, node)
		}
	}
	c.nodesOf, c.placesOn = nodesOf, placesOn
	return changed
}

// nodesAt returns the nodes that a place may be, and whether it has been surveyed.
func (c *Census) nodesAt(place string) (nodes []string, surveyed bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	nodes, surveyed = c.nodesOf[place]
	return nodes, surveyed
}

// current reports whether every place has been surveyed.
func (c *Census) current() bool {
	return !slices.ContainsFunc(c.byPlace.Terms(), func(place string) bool {
		_, surveyed := c.nodesAt(place)
		return !surveyed
	})
}

// VolumesOn returns the PVs that place their volume on a node. One whose owner is ambiguous is on every candidate.
func (c *Census) VolumesOn(node string) (pvs []*model.Volume) {
	c.mu.RLock()
	places := c.placesOn[node]
	c.mu.RUnlock()
	for _, place := range places {
		pvs = append(pvs, c.byPlace.Get(place)...)
	}
	return pvs
}

// KeptOn counts what would be lost with a node. A displaced volume counts where its PV points, and where it is reported.
func (c *Census) KeptOn(node string) kept.Data { return c.count(node, c.described(node)) }

// HoldOn returns what keeps a node from being drained.
func (c *Census) HoldOn(node *model.Node) kept.Hold {
	volumes := c.described(node.Name)
	return kept.HoldOf(node, volumes, c.count(node.Name, volumes))
}

func (c *Census) count(node string, volumes []kept.Volume) kept.Data {
	var report model.Report
	if h := c.view.Heartbeat(node); h != nil {
		report = h.Report
	}
	data := kept.Count(volumes, report)
	data.Snapshots = c.snapshots(node)
	return data
}

func (c *Census) described(node string) (volumes []kept.Volume) {
	for _, pv := range c.VolumesOn(node) {
		v := kept.Volume{Volume: pv, Claim: c.view.Claims.Get(pv.Claim), Class: c.view.Class(pv.Class), MovedClaim: c.view.UsersClaim(pv)}
		if current := c.view.Volumes.Get(pv.StandsFor()); current != nil {
			v.Superseded = strings.HasSuffix(pv.Name, names.SourceSuffix) && c.isWell(current)
		}
		volumes = append(volumes, v)
	}
	return volumes
}

// isWell goes by what is alive now, so an old copy holds its node again if the new one is lost.
func (c *Census) isWell(pv *model.Volume) bool {
	node := c.view.Owner(pv).Node
	state := c.view.NodeState(node)
	return (state == placement.Serving || state == placement.Failing) && !c.view.Heartbeat(node).Misses(pv.Name)
}
