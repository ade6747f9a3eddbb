// Package state is the whole cluster in trimmed form, as one driver sees it. The
// coordinator follows it live; explain and status load it once.
package state

import (
	"cmp"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

// Options say what a View covers.
type Options struct {
	Client kubernetes.Interface
	Driver string
	// LeaseNamespace and CapacityNamespace are empty to look everywhere.
	LeaseNamespace, CapacityNamespace string
	// SeePods and SeeCapacity are false where RBAC forbids it. Those caches then stay empty.
	SeePods, SeeCapacity bool
	// Moves says that the coordinator moves volumes.
	Moves bool
	// LastLed returns when a node's sidecar last renewed the coordinator's Lease, which stands in for its heartbeat.
	LastLed func(node string) time.Time
	// Age returns how old a write is at least, from the times that the API server and the writer gave it.
	Age func(noted, stamped time.Time) time.Duration
}

// A View is a set of caches, and the questions that they can answer together.
type View struct {
	Options
	Claims  *cache.Cache[model.Claim]
	Volumes *cache.Cache[model.Volume]
	Classes *cache.Cache[model.Class]
	Nodes   *cache.Cache[model.Node]
	// Pods holds the pods that mount claims and have not started.
	Pods       *cache.Cache[model.Pod]
	Heartbeats *cache.Cache[model.Heartbeat]
	// Registrations holds the CSINodes that list the driver.
	Registrations *cache.Cache[model.Registration]
	Capacities    *cache.Cache[model.Capacity]

	// Assumed is what has been sent to nodes, and does not show in their reports yet.
	Assumed placement.AssumeCache

	// AwaitingOn finds the claims that wait for a volume from a node, or from Nowhere.
	AwaitingOn *cache.Index[model.Claim]
	// unbound finds, under Nowhere, the claims of any driver that are not bound.
	unbound *cache.Index[model.Claim]
	// VolumesAt finds the driver's ordinary PVs by their Origin.
	VolumesAt *cache.Index[model.Volume]
	// CapacitiesBy finds capacity objects by names.ManagedBy.
	CapacitiesBy *cache.Index[model.Capacity]

	claimsFrom, claimsColocated *cache.Index[model.Claim]
	targets, helpers, restless  *cache.Index[model.Claim]
	replacing                   *cache.Index[model.Claim]
	withoutOrigin               *cache.Index[model.Volume]
	nodesReady, leaving         *cache.Index[model.Node]
	podsOf, untried, setAside   *cache.Index[model.Pod]
	heartbeatOf, inSegment      *cache.Index[model.Heartbeat]
	copying                     *cache.Index[model.Heartbeat]
	reporting, overflowing      *cache.Index[model.Heartbeat]
	// snapshots holds the latest look at each snapshot that a claim restores.
	snapshots *utilcache.Expiring
	oldVolumes
}

// Terms of AwaitingOn that are not node names.
const (
	// Nowhere is for claims that have no node yet.
	Nowhere = "(none)"
	// Blank is for claims whose selected-node annotation is empty.
	Blank = "(blank)"
)

// New returns an empty view. Run or load its Caches to fill it.
func New(o Options) *View {
	core, storage := o.Client.CoreV1(), o.Client.StorageV1()
	ofDriver := func(key string) cache.Selector { return cache.Selector{Labels: labels.Set{key: o.Driver}.String()} }
	v := &View{Options: o, snapshots: utilcache.NewExpiring()}
	v.Claims = cache.New(core.PersistentVolumeClaims(metav1.NamespaceAll), cache.Selector{}, model.ClaimOf)
	v.Volumes = cache.New(core.PersistentVolumes(), cache.Selector{}, model.VolumeOf)
	v.Classes = cache.New(storage.StorageClasses(), cache.Selector{}, model.ClassOf)
	v.Nodes = cache.New(core.Nodes(), cache.Selector{}, model.NodeOf)
	v.Pods = cache.New(core.Pods(metav1.NamespaceAll), cache.Selector{Fields: "status.phase=Pending"}, model.PodOf)
	v.Heartbeats = cache.New(o.Client.CoordinationV1().Leases(o.LeaseNamespace), ofDriver(names.DriverLabel), v.trimHeartbeat)
	v.Registrations = cache.New(storage.CSINodes(), cache.Selector{}, model.RegistrationOf(o.Driver))
	v.Capacities = cache.New(storage.CSIStorageCapacities(o.CapacityNamespace), ofDriver(names.CapacityDriver), model.CapacityOf)
	v.index()
	v.indexOldVolumes()
	return v
}

// Caches returns the caches that the view may fill.
func (v *View) Caches() cache.Set {
	set := cache.Set{v.Claims, v.Volumes, v.Classes, v.Nodes, v.Heartbeats, v.Registrations}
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
	if h == nil {
		return nil
	}
	switch last := v.Heartbeats.Get(cache.Key(h.Namespace, h.Name)); {
	case last == nil:
		h.Seen = time.Now().Add(-v.Age(h.Written, h.Renewed))
	case last.ResourceVersion == h.ResourceVersion:
		return last // Listing it again is no sign of life.
	default:
		h.Seen = time.Now()
	}
	return h
}

func (v *View) index() {
	v.AwaitingOn = v.Claims.IndexBy(v.Awaited)
	v.claimsColocated = v.Claims.IndexBy(colocationKey)
	v.claimsFrom = v.Claims.IndexBy((*model.Claim).CopiesFrom)
	v.unbound = v.Claims.IndexBy(func(c *model.Claim) string { return When(!c.Bound && !c.Terminating, Nowhere) })
	v.restless = v.Claims.IndexBy(func(c *model.Claim) string {
		return When(c.Bound && (c.Needs != 0 || c.Move() != model.Move{}), Nowhere)
	})
	v.targets = v.Claims.IndexBy(func(c *model.Claim) string { return When(c.Populated, string(c.UID)) })
	v.helpers = v.Claims.IndexBy(func(c *model.Claim) string { return string(c.HelperOf) })
	v.replacing = v.Claims.IndexBy(func(c *model.Claim) string { return When(c.Replacing && c.Bound, c.Volume) })
	v.untried = v.Pods.IndexBy(func(pod *model.Pod) string { return When(pod.Schedulable() && !pod.Unschedulable, pod.Namespace) })
	v.setAside = v.Pods.IndexBy(func(pod *model.Pod) string { return When(pod.Unschedulable, pod.Namespace) })
	v.VolumesAt = v.Volumes.IndexBy(v.Origin)
	v.withoutOrigin = v.Volumes.IndexBy(func(pv *model.Volume) string { return When(pv.Driver == v.Driver && v.Origin(pv) == "", Nowhere) })
	v.CapacitiesBy = v.Capacities.IndexBy(func(c *model.Capacity) string { return c.ManagedBy })
	v.nodesReady = v.Nodes.Index(func(node *model.Node) (drivers []string) {
		for key := range node.Labels {
			if driver, ready := strings.CutPrefix(key, names.ReadyLabelPrefix); ready {
				drivers = append(drivers, driver)
			}
		}
		return drivers
	})
	v.leaving = v.Nodes.IndexBy(func(node *model.Node) string { return When(node.Leaving(), Nowhere) })
	v.podsOf = v.Pods.Index((*model.Pod).ClaimKeys)
	v.heartbeatOf = v.Heartbeats.IndexBy(func(h *model.Heartbeat) string { return h.Node })
	v.inSegment = v.Heartbeats.IndexBy(func(h *model.Heartbeat) string { return h.Segment.String() })
	v.reporting = v.Heartbeats.Index(func(h *model.Heartbeat) []string { return h.CurrentIDs() })
	v.overflowing = v.Heartbeats.IndexBy(func(h *model.Heartbeat) string { return When(Overflows(h), Nowhere) })
	v.copying = v.Heartbeats.Index(func(h *model.Heartbeat) (terms []string) {
		for _, source := range h.Sources {
			terms = append(terms, source.String())
		}
		return terms
	})
}

// When returns an index term, or none unless condition holds.
func When(condition bool, term string) string {
	if condition {
		return term
	}
	return ""
}

// maxForeignBacklog is how many of another namespace's pods count, so that one tenant's stuck pods cannot delay the rest for long.
const maxForeignBacklog = 200

// Backlog counts, for a claim of this namespace, the pods with claims that the scheduler has not tried yet, and those that it will try again.
func (v *View) Backlog(namespace string) (untried, unschedulable int) {
	count := func(pods *cache.Index[model.Pod]) int {
		total := pods.Count(namespace)
		for _, other := range pods.Terms() {
			if other != namespace {
				total += min(pods.Count(other), maxForeignBacklog)
			}
		}
		return total
	}
	return count(v.untried), count(v.setAside)
}

// Unbound returns the claims, of any driver, that are not bound and not being deleted.
func (v *View) Unbound() []*model.Claim { return v.unbound.Get(Nowhere) }

// Restless returns the bound claims, of any driver, that need their node or have to do with a move.
func (v *View) Restless() []*model.Claim { return v.restless.Get(Nowhere) }

// Target returns the claim that a populator fills through c, or nil.
func (v *View) Target(c *model.Claim) *model.Claim { return v.targets.Any(string(c.HelperOf)) }

// Helper returns the claim through which a populator fills c, or nil.
func (v *View) Helper(c *model.Claim) *model.Claim { return v.helpers.Any(string(c.UID)) }

// Awaited returns a claim's term in AwaitingOn, or "" if it waits for nothing of ours.
// A populator's target waits for its node too, as the populator makes the volume there.
func (v *View) Awaited(c *model.Claim) string {
	switch {
	case c.Populated && c.Provisioner == v.Driver && c.Pending():
		return cmp.Or(When(c.BlankSelection, Blank), c.Selected)
	case !c.Awaits(v.Driver):
		return ""
	case c.BlankSelection:
		return Blank
	}
	return cmp.Or(c.Selected, Nowhere)
}

// Origin returns a PV's term in VolumesAt: its creator or, lacking one, its affinity.
// It only groups PVs. Owner says where a volume is.
func (v *View) Origin(pv *model.Volume) string {
	if pv.Driver != v.Driver || pv.EveryNode {
		return ""
	}
	return cmp.Or(pv.Creator, string(pv.Affinity))
}

// Class returns a claim's class, or nil if that is missing or another driver's.
func (v *View) Class(name string) *model.Class { return v.Classes.Get(name).Of(v.Driver) }

// OwnClasses returns the driver's classes.
func (v *View) OwnClasses() []*model.Class { return model.ClassesOf(v.Driver, v.Classes.List()) }

// PodsOf returns the pods that mount a claim and are the scheduler's to place, sorted by name.
func (v *View) PodsOf(c *model.Claim) []*model.Pod {
	return slices.DeleteFunc(v.PodsMounting(c.Key()), func(pod *model.Pod) bool { return !pod.Schedulable() })
}

// Users returns the pods that have to run where a claim's volume is: those that
// mount it, gated or not, and those that mount the claim that it is a helper of.
func (v *View) Users(c *model.Claim) []*model.Pod {
	pods := v.PodsMounting(c.Key())
	if target := v.Target(c); target != nil {
		pods = append(pods, v.PodsMounting(target.Key())...)
	}
	return pods
}

// PodsMounting returns the pending pods that mount a claim, which need not exist, sorted by name.
func (v *View) PodsMounting(key string) []*model.Pod {
	pods := v.podsOf.Get(key)
	slices.SortFunc(pods, func(a, b *model.Pod) int { return cmp.Compare(a.Name, b.Name) })
	return pods
}

// SourceInUse reports whether a claim waits to copy source, or a live node is still at it.
func (v *View) SourceInUse(source model.Source) bool {
	return v.claimsFrom.Count(source.String()) > 0 || v.BeingCopied(source)
}

// BeingCopied reports whether a live node is filling a volume from source.
func (v *View) BeingCopied(source model.Source) bool {
	return slices.ContainsFunc(v.copying.Get(source.String()), func(h *model.Heartbeat) bool { return v.LifeLeft(h) > 0 })
}

// LastHeard returns when a sidecar last showed that it lives.
func (v *View) LastHeard(h *model.Heartbeat) time.Time {
	if led := v.LastLed(h.Node); led.After(h.Seen) {
		return led
	}
	return h.Seen
}

// LifeLeft returns how much longer a sidecar counts as alive without another heartbeat.
func (v *View) LifeLeft(h *model.Heartbeat) time.Duration {
	return h.LeaseDuration - time.Since(v.LastHeard(h))
}
