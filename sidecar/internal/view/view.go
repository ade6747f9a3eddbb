// Package view is the whole cluster in trimmed form, as one driver sees it. The
// coordinator follows it live; explain and status load it once.
package view

import (
	"cmp"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/lru"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/mirror"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Options say what a View covers.
type Options struct {
	Client kubernetes.Interface
	Driver string
	// LeaseNamespace and CapacityNamespace are empty to look everywhere.
	LeaseNamespace, CapacityNamespace string
	// SeePods and SeeCapacity are false where RBAC forbids it. Those mirrors then stay empty.
	SeePods, SeeCapacity bool
	// CoordinatorNode is the node whose sidecar holds the coordinator's Lease,
	// which stands in for its heartbeat.
	CoordinatorNode string
	// TrustClocks dates a heartbeat by its sender, for a reader that cannot stay to time silence.
	TrustClocks bool
}

// A View is a set of mirrors, and the questions that they can answer together.
type View struct {
	Options
	Claims  *mirror.Mirror[model.Claim]
	Volumes *mirror.Mirror[model.Volume]
	Classes *mirror.Mirror[model.Class]
	Nodes   *mirror.Mirror[model.Node]
	// Pods holds the unscheduled pods that mount claims.
	Pods       *mirror.Mirror[model.Pod]
	Heartbeats *mirror.Mirror[model.Heartbeat]
	// Registrations holds the names of the nodes whose CSINode lists the driver.
	Registrations *mirror.Mirror[string]
	Capacities    *mirror.Mirror[model.Capacity]

	// AwaitingOn finds the claims that wait for a volume from a node, or from Nowhere.
	AwaitingOn *mirror.Index[model.Claim]
	// VolumesAt finds the driver's ordinary PVs by their Place.
	VolumesAt *mirror.Index[model.Volume]
	// CapacitiesBy finds capacity objects by names.ManagedBy.
	CapacitiesBy *mirror.Index[model.Capacity]

	claimsFrom, claimsTied *mirror.Index[model.Claim]
	placeless              *mirror.Index[model.Volume]
	podsOf                 *mirror.Index[model.Pod]
	heartbeatOf, inSegment *mirror.Index[model.Heartbeat]
	copying, holding       *mirror.Index[model.Heartbeat]
	// matchers holds parsed affinities, of which all volumes of a node share one.
	matchers *lru.Cache
}

// Terms of AwaitingOn that are not node names.
const (
	// Nowhere is for claims that have no node yet.
	Nowhere = "(none)"
	// Blank is for claims whose selected-node annotation is empty.
	Blank = "(blank)"
)

// New returns an empty view. Run or load its Mirrors to fill it.
func New(o Options) *View {
	core, storage := o.Client.CoreV1(), o.Client.StorageV1()
	ofDriver := func(key string) mirror.Selector { return mirror.Selector{Labels: labels.Set{key: o.Driver}.String()} }
	v := &View{Options: o, matchers: lru.New(1024)}
	v.Claims = mirror.New(core.PersistentVolumeClaims(metav1.NamespaceAll), mirror.Selector{}, model.ClaimOf)
	v.Volumes = mirror.New(core.PersistentVolumes(), mirror.Selector{}, model.VolumeOf)
	v.Classes = mirror.New(storage.StorageClasses(), mirror.Selector{}, model.ClassOf)
	v.Nodes = mirror.New(core.Nodes(), mirror.Selector{}, model.NodeOf)
	v.Pods = mirror.New(core.Pods(metav1.NamespaceAll), mirror.Selector{Fields: "spec.nodeName="}, model.PodOf)
	v.Heartbeats = mirror.New(o.Client.CoordinationV1().Leases(o.LeaseNamespace), ofDriver(names.DriverLabel), v.trimHeartbeat)
	v.Registrations = mirror.New(storage.CSINodes(), mirror.Selector{}, model.RegistrationOf(o.Driver))
	v.Capacities = mirror.New(storage.CSIStorageCapacities(o.CapacityNamespace), ofDriver(names.CapacityDriver), model.CapacityOf)
	v.index()
	return v
}

// Mirrors returns the mirrors that the view may fill.
func (v *View) Mirrors() mirror.Set {
	set := mirror.Set{v.Claims, v.Volumes, v.Classes, v.Nodes, v.Heartbeats, v.Registrations}
	if v.SeePods {
		set = append(set, v.Pods)
	}
	if v.SeeCapacity {
		set = append(set, v.Capacities)
	}
	return set
}

func (v *View) trimHeartbeat(lease *coordinationv1.Lease) *model.Heartbeat {
	h := model.HeartbeatOf(lease)
	if h != nil && v.TrustClocks {
		h.Seen = h.Renewed
	}
	return h
}

func (v *View) index() {
	v.AwaitingOn = v.Claims.IndexBy(v.Awaited)
	v.claimsTied = v.Claims.IndexBy(tie)
	v.claimsFrom = v.Claims.IndexBy((*model.Claim).CopiesFrom)
	v.VolumesAt = v.Volumes.IndexBy(v.Place)
	v.placeless = v.Volumes.IndexBy(func(pv *model.Volume) string {
		if pv.Driver == v.Driver && v.Place(pv) == "" {
			return Nowhere
		}
		return ""
	})
	v.CapacitiesBy = v.Capacities.IndexBy(func(c *model.Capacity) string { return c.ManagedBy })
	v.podsOf = v.Pods.Index((*model.Pod).ClaimKeys)
	v.heartbeatOf = v.Heartbeats.IndexBy(func(h *model.Heartbeat) string { return h.Node })
	v.inSegment = v.Heartbeats.IndexBy(func(h *model.Heartbeat) string { return h.Segment.String() })
	v.holding = v.Heartbeats.Index(func(h *model.Heartbeat) []string { return h.DeletableCopies })
	v.copying = v.Heartbeats.Index(func(h *model.Heartbeat) (terms []string) {
		for _, source := range h.Sources {
			terms = append(terms, source.String())
		}
		return terms
	})
}

// Awaited returns a claim's term in AwaitingOn, or "" if it waits for nothing of ours.
func (v *View) Awaited(c *model.Claim) string {
	switch {
	case !c.Awaits(v.Driver):
		return ""
	case c.BlankSelection:
		return Blank
	}
	return cmp.Or(c.Selected, Nowhere)
}

// Place returns a PV's term in VolumesAt: its creator or, lacking one, its affinity.
func (v *View) Place(pv *model.Volume) string {
	if pv.Driver != v.Driver || pv.EveryNode {
		return ""
	}
	return cmp.Or(pv.Creator, string(pv.Affinity))
}

// Class returns a claim's class, or nil if that is missing or another driver's.
func (v *View) Class(name string) *model.Class { return v.Classes.Get(name).Of(v.Driver) }

// OwnClasses returns the driver's classes.
func (v *View) OwnClasses() []*model.Class { return model.ClassesOf(v.Driver, v.Classes.List()) }

// PodsOf returns the unscheduled pods that mount a claim, sorted by name.
func (v *View) PodsOf(c *model.Claim) []*model.Pod { return v.PodsMounting(c.Key()) }

// PodsMounting is PodsOf for the key of a claim that need not exist.
func (v *View) PodsMounting(key string) []*model.Pod {
	pods := v.podsOf.Get(key)
	slices.SortFunc(pods, func(a, b *model.Pod) int { return cmp.Compare(a.Name, b.Name) })
	return pods
}

// SourceInUse reports whether a claim waits to copy source, or a live node is still at it.
func (v *View) SourceInUse(source model.Source) bool {
	return v.claimsFrom.Count(source.String()) > 0 ||
		slices.ContainsFunc(v.copying.Get(source.String()), func(h *model.Heartbeat) bool { return v.LifeLeft(h) > 0 })
}

// WouldDeleteCopy reports whether some node still takes an every-node PV's policy to be Delete.
func (v *View) WouldDeleteCopy(pv string) bool { return v.holding.Count(pv) > 0 }

// LifeLeft returns how much longer a sidecar counts as alive without another heartbeat.
func (v *View) LifeLeft(h *model.Heartbeat) time.Duration {
	if h.Node == v.CoordinatorNode {
		return h.Patience
	}
	return h.Patience - time.Since(h.Seen)
}
