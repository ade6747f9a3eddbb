// Package state is the cluster as one node's sidecar sees it: its own Node,
// claims and PVs, the classes, and its driver.
package state

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/driver"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// Options say whose view it is.
type Options struct {
	// API serves requests, and Watch the long-lived watches.
	API, Watch kubernetes.Interface
	NodeName   string
	Driver     *driver.Driver
	Planner    *volume.Planner
	Scope      Scope
}

// A Scope says which claims and PVs a node follows.
type Scope struct {
	// Labels selects what the server sends.
	Labels string
	// Claim may edit a claim, and reports whether to keep it even if the node has no work on it.
	Claim func(*Claim) bool
	// Volume reports whether to keep one of the driver's PVs.
	Volume func(*Volume) bool
}

// Routed is the scope of a node that has a coordinator: all that carries its route.
func Routed(node string) Scope {
	return Scope{
		Labels: fmt.Sprintf("%s in (%s,%s)", names.RouteLabel, names.Route(node), names.RouteToAll),
		Claim:  func(*Claim) bool { return false },
		Volume: func(*Volume) bool { return true },
	}
}

// A Claim is a claim, both read and whole.
type Claim struct {
	*model.Claim
	Object *corev1.PersistentVolumeClaim
}

// A Volume is a PV, both read and whole.
type Volume struct {
	*model.Volume
	Object *corev1.PersistentVolume
}

// A View holds one node's share of the cluster.
type View struct {
	Options
	Live    client.Live
	Claims  *cache.Cache[Claim]
	Volumes *cache.Cache[Volume]
	Classes *cache.Cache[model.Class]
	// Self holds at most the node's own Node.
	Self    *cache.Cache[model.Node]
	Backoff Backoff
	// Locks has one lock for each volume, by its PV's name. Whoever calls the driver about a volume holds it.
	Locks loop.Locks

	claimFor *cache.Index[Claim]
	byHandle *cache.Index[Volume]
}

// New returns an empty view. Run its Caches to fill it.
func New(o Options) *View {
	core := o.Watch.CoreV1()
	routed := cache.Selector{Labels: o.Scope.Labels}
	v := &View{Options: o, Live: client.Live{API: o.API.CoreV1()}}
	v.Claims = cache.New(core.PersistentVolumeClaims(metav1.NamespaceAll), routed, v.trimClaim)
	v.Volumes = cache.New(core.PersistentVolumes(), routed, v.trimVolume)
	v.Classes = cache.New(o.Watch.StorageV1().StorageClasses(), cache.Selector{}, model.ClassOf)
	v.Self = cache.New(core.Nodes(), cache.Named(o.NodeName), func(node *corev1.Node) *model.Node {
		self := model.NodeOf(node)
		self.ListRequest = node.Annotations[names.ListRequest(o.Driver.Name)]
		return self
	})
	v.claimFor = v.Claims.IndexBy(func(c *Claim) string { return o.Planner.Name(c.UID) })
	v.byHandle = v.Volumes.IndexBy(func(pv *Volume) string { return pv.Handle })
	return v
}

// Caches returns the view's caches.
func (v *View) Caches() cache.Set { return cache.Set{v.Claims, v.Volumes, v.Classes, v.Self} }

// ClaimOf reads a claim that was fetched outside the cache.
func ClaimOf(pvc *corev1.PersistentVolumeClaim) *Claim {
	return &Claim{Claim: model.ClaimOf(pvc), Object: cache.Whole(pvc)}
}

// VolumeOf reads a PV that was fetched outside the cache.
func VolumeOf(pv *corev1.PersistentVolume) *Volume {
	return &Volume{Volume: model.VolumeOf(pv), Object: cache.Whole(pv)}
}

func (v *View) trimClaim(pvc *corev1.PersistentVolumeClaim) *Claim {
	c := ClaimOf(pvc)
	inScope := v.Scope.Claim(c)
	forAnyNode := c.Pending() && (c.Selected == "" || c.EveryNode)
	ours := c.Provisioner == v.Driver.Name && (c.Selected == v.NodeName || forAnyNode)
	if inScope || ours || c.Needs != 0 {
		return c
	}
	return nil
}

func (v *View) trimVolume(object *corev1.PersistentVolume) *Volume {
	if pv := VolumeOf(object); pv.Driver == v.Driver.Name && v.Scope.Volume(pv) {
		return pv
	}
	return nil
}

// ClaimFor returns the claim whose volume has or would have this name, or nil.
func (v *View) ClaimFor(volumeName string) *Claim { return v.claimFor.Any(volumeName) }

// PVsOf returns the PVs that have a volume ID.
func (v *View) PVsOf(id string) (pvs []*model.Volume) {
	for _, pv := range v.byHandle.Get(id) {
		pvs = append(pvs, pv.Volume)
	}
	return pvs
}

// Assigned reports whether a claim waits for an ordinary volume from this node.
func (v *View) Assigned(c *Claim) bool {
	return c != nil && c.Selected == v.NodeName && c.Awaits(v.Driver.Name)
}

// Serving reports whether the driver answers, and the node is not backing off as a whole.
func (v *View) Serving() bool { return v.Driver.Up() && v.Backoff.Cause(AllClasses) == "" }

// Node returns the node's own Node, or nil while there is none.
func (v *View) Node() *model.Node { return v.Self.Get(v.NodeName) }

// Labels returns the Node's labels, with the driver's segment.
func (v *View) Labels() map[string]string {
	var labels map[string]string
	if node := v.Node(); node != nil {
		labels = node.Labels
	}
	return topology.Segment(v.Driver.Segment).Over(labels)
}

// Class returns one of the driver's classes, or nil.
func (v *View) Class(name string) *model.Class { return v.Classes.Get(name).Of(v.Driver.Name) }

// OwnClasses returns the driver's classes.
func (v *View) OwnClasses() []*model.Class { return model.ClassesOf(v.Driver.Name, v.Classes.List()) }

// OnOwnClass has handle called when one of the driver's classes comes, changes or goes.
func (v *View) OnOwnClass(handle func(name string)) {
	v.Classes.OnChange(func(old, current *model.Class) {
		if class := cmp.Or(current.Of(v.Driver.Name), old.Of(v.Driver.Name)); class != nil {
			handle(class.Name)
		}
	})
}

// OnNodeChange has handle called when the Node comes, goes, or changes in more than its status.
func (v *View) OnNodeChange(handle func()) {
	v.Self.OnChange(func(old, current *model.Node) {
		if !model.SameNode(old, current) {
			handle()
		}
	})
}
