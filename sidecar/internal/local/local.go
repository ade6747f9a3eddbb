// Package local is the cluster as one node's sidecar sees it: its own Node,
// claims and PVs, the classes, and its driver.
package local

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/mirror"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// Options say whose view it is.
type Options struct {
	// API serves requests, and Watch the long-lived watches.
	API, Watch kubernetes.Interface
	NodeName   string
	Driver     *Driver
	Planner    *volume.Planner
	// Routed has the server send only what carries this node's route. Otherwise
	// everything is sent, and what is not ours is dropped here.
	Routed bool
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
	Claims  *mirror.Mirror[Claim]
	Volumes *mirror.Mirror[Volume]
	Classes *mirror.Mirror[model.Class]
	// Self holds at most the node's own Node.
	Self    *mirror.Mirror[model.Node]
	Backoff Backoff

	claimFor *mirror.Index[Claim]
}

// New returns an empty view. Run its Mirrors to fill it.
func New(o Options) *View {
	var routed mirror.Selector
	if o.Routed {
		routed.Labels = fmt.Sprintf("%s in (%s,%s)", names.RouteLabel, names.Route(o.NodeName), names.RouteToAll)
	}
	core := o.Watch.CoreV1()
	v := &View{Options: o}
	v.Claims = mirror.New(core.PersistentVolumeClaims(metav1.NamespaceAll), routed, v.trimClaim)
	v.Volumes = mirror.New(core.PersistentVolumes(), routed, v.trimVolume)
	v.Classes = mirror.New(o.Watch.StorageV1().StorageClasses(), mirror.Selector{}, model.ClassOf)
	v.Self = mirror.New(core.Nodes(), mirror.Named(o.NodeName), model.NodeOf)
	v.claimFor = v.Claims.IndexBy(func(c *Claim) string { return o.Planner.Name(c.UID) })
	return v
}

// Mirrors returns the view's mirrors.
func (v *View) Mirrors() mirror.Set { return mirror.Set{v.Claims, v.Volumes, v.Classes, v.Self} }

// ClaimOf reads a claim that was fetched outside the mirror.
func ClaimOf(pvc *corev1.PersistentVolumeClaim) *Claim {
	return &Claim{Claim: model.ClaimOf(pvc), Object: mirror.Whole(pvc)}
}

// VolumeOf reads a PV that was fetched outside the mirror.
func VolumeOf(pv *corev1.PersistentVolume) *Volume {
	return &Volume{Volume: model.VolumeOf(pv), Object: mirror.Whole(pv)}
}

func (v *View) trimClaim(pvc *corev1.PersistentVolumeClaim) *Claim {
	c := ClaimOf(pvc)
	ours := c.Provisioner == v.Driver.Name && (c.Selected == v.NodeName || (c.Pending() && (c.Selected == "" || c.EveryNode)))
	// Without a coordinator, each sidecar also looks after the finalizers of sources.
	guarded := !v.Routed && (c.CopiesFrom() != "" || (c.Protected && c.Terminating))
	if ours || guarded || c.Growing {
		return c
	}
	return nil
}

func (v *View) trimVolume(pv *corev1.PersistentVolume) *Volume {
	if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != v.Driver.Name || (!model.IsEveryNode(pv) && !v.mayHold(pv)) {
		return nil
	}
	return VolumeOf(pv)
}

// mayHold reports whether a PV's own, immutable fields allow that its volume is here.
func (v *View) mayHold(pv *corev1.PersistentVolume) bool {
	affinity, segment := pv.Spec.NodeAffinity, topology.Segment(v.Driver.Segment)
	if model.Creator(pv) == v.NodeName {
		return !topology.Excludes(affinity, segment)
	}
	return affinity != nil && len(segment) > 0 && topology.Admits(affinity, v.NodeName, segment)
}

// Holds reports whether an ordinary PV's volume is on this node, whatever its
// route says. Where this node did not create it, a live read must show that no
// other node could be meant.
func (v *View) Holds(ctx context.Context, pv *Volume) (bool, error) {
	if pv.EveryNode || !v.mayHold(pv.Object) {
		return false, nil
	}
	if pv.Creator == v.NodeName {
		return true, nil
	}
	inSegment := metav1.ListOptions{LabelSelector: topology.Segment(v.Driver.Segment).String(), Limit: 2}
	nodes, err := v.API.CoreV1().Nodes().List(ctx, inSegment)
	if err != nil {
		return false, fmt.Errorf("list the nodes in this node's topology: %w", err)
	}
	return !slices.ContainsFunc(nodes.Items, func(n corev1.Node) bool { return n.Name != v.NodeName }), nil
}

// ClaimFor returns the claim whose volume has or would have this name, or nil.
func (v *View) ClaimFor(volumeName string) *Claim { return v.claimFor.Any(volumeName) }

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
