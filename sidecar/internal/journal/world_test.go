package journal

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

const volumeName = "pvc-1234"

var secret = map[string]string{"password": "open-sesame"}

// A habit is how a driver answers a repeated create.
type habit string

const (
	// strict drivers look for the name first, and compare the source.
	strict habit = "strict"
	// lax drivers return whatever has the name.
	lax habit = "lax"
	// sourceFirst drivers are lax, but fail if the source is gone.
	sourceFirst habit = "source first"
	// roomFirst drivers are lax, but fail if the pool is full.
	roomFirst habit = "room first"
)

type setup struct {
	retain, clone, stableIDs bool
	habit                    habit
}

type failer interface {
	Fatalf(format string, args ...any)
}

// A world is one claim, its PV, and two nodes that may both try to serve it.
type world struct {
	setup
	t    failer
	a, b *fakeNode
	luck func(*fakeNode, step) mishap

	claim      *model.Claim
	pv         *corev1.PersistentVolume
	late       []func() error
	sourceGone bool
}

// newWorld returns a world whose claim has selected node a.
func newWorld(t failer, s setup) *world {
	w := &world{setup: s, t: t, claim: &model.Claim{UID: "1234", Selected: "a"}}
	w.a, w.b = &fakeNode{world: w, name: "a"}, &fakeNode{world: w, name: "b"}
	for _, n := range w.nodes() {
		n.plan = planOn(t, n.name, s)
		n.restart()
	}
	w.befall(nil)
	return w
}

func (w *world) nodes() []*fakeNode { return []*fakeNode{w.a, w.b} }

func segmentOf(node string) map[string]string { return map[string]string{"example.com/node": node} }

func planOn(t failer, node string, s setup) volume.Plan {
	order := volume.Order{
		Claim: &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "1234"},
			Spec: corev1.PersistentVolumeClaimSpec{
				AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
				Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{"storage": resource.MustParse("1Gi")}},
			},
		},
		Class: &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "fast"}, Parameters: map[string]string{
			"csi.storage.k8s.io/provisioner-secret-name":      "login",
			"csi.storage.k8s.io/provisioner-secret-namespace": "storage",
		}},
	}
	if s.retain {
		order.Class.ReclaimPolicy = new(corev1.PersistentVolumeReclaimRetain)
	}
	if s.clone {
		order.Content = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: "origin"}}}
	}
	info := csiclient.Info{Name: "example.com", Segment: segmentOf(node), Can: csiclient.Capabilities{Topology: true, Clone: true}}
	plan, err := volume.NewPlanner(volume.Settings{NamePrefix: "pvc", NameUIDLength: -1}, info, node).Plan(order)
	if err != nil {
		t.Fatalf("plan: %v", err)
	}
	return plan
}

// home returns the node that made the PV.
func (w *world) home() *fakeNode {
	if model.VolumeOf(w.pv).Creator == w.a.name {
		return w.a
	}
	return w.b
}

// target returns the volume that the PV points to, if both exist.
func (w *world) target() *fakeVolume {
	if w.pv == nil {
		return nil
	}
	if v := w.home().volume; v != nil && v.id == w.pv.Spec.CSI.VolumeHandle {
		return v
	}
	return nil
}

// inUse reports whether the PV points to this node's volume.
func (n *fakeNode) inUse() bool {
	return n.pv != nil && n.volume != nil && n.volume.id == n.pv.Spec.CSI.VolumeHandle && (model.IsEveryNode(n.pv) || n.home() == n)
}

func (w *world) retains() bool {
	return w.pv != nil && w.pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
}

// switchPolicy is an admin's edit of a PV in use.
func (w *world) switchPolicy() {
	if w.pv == nil || w.claim == nil || w.claim.Volume == "" {
		return
	}
	next := corev1.PersistentVolumeReclaimRetain
	if w.retains() {
		next = corev1.PersistentVolumeReclaimDelete
	}
	w.pv = w.pv.DeepCopy()
	w.pv.Spec.PersistentVolumeReclaimPolicy = next
	w.check()
}

// check asserts what must hold after every step.
func (w *world) check() {
	for _, n := range w.nodes() {
		if n.inUse() {
			n.volume.retained = w.retains()
		}
	}
	switch v := w.target(); {
	case w.pv == nil || model.IsEveryNode(w.pv) || (w.claim == nil && !w.retains()):
	case v == nil:
		w.t.Fatalf("the PV of a live or retained claim points to %s, which does not exist", w.pv.Spec.CSI.VolumeHandle)
	case v.cloned != w.clone:
		w.t.Fatalf("a clone's PV points to an empty volume")
	}
}

func (w *world) move(to string) {
	if w.claim != nil && w.claim.Volume == "" {
		w.claim.Selected = to
	}
}

func (w *world) bind() {
	if w.claim != nil && w.pv != nil {
		w.claim.Volume = volumeName
	}
}

func (w *world) landWrite() {
	if len(w.late) > 0 {
		_ = w.late[0]() // Nobody is left to hear that it lost.
		w.late = w.late[1:]
		w.check()
	}
}

// reclaim ends a released PV: by the admin's hand under Retain, and otherwise by its
// node. One that was ever under Delete has a finalizer, which stays until the record is closed.
func (w *world) reclaim() {
	if w.pv == nil || w.claim != nil {
		return
	}
	if _, open := w.home().journal.Get(volumeName); open && (!w.retain || !w.retains()) {
		return
	}
	if w.retains() {
		w.late = nil // No write takes as long as an admin.
	} else if w.target() != nil {
		w.home().volume = nil
		_ = w.home().journal.Inventory.Forget(volumeName) // In memory, it cannot fail.
	}
	w.pv = nil
}

// calm ends all faults, lets the nodes finish, and asserts that nothing is left over.
func (w *world) calm() {
	w.befall(nil)
	for round := range 4 {
		for _, n := range w.nodes() {
			n.diskFull, n.noRoom, n.readOnly, n.shrinks = false, false, false, false
			if round == 2 || n.volatile {
				n.restart() // A write that seemed to fail may have left a record.
			}
			_, _ = n.reconcile()
			_, _ = n.provision()
		}
		for len(w.late) > 0 {
			w.landWrite()
		}
		w.bind()
		w.reclaim()
	}
	if w.claim != nil && w.claim.Volume == "" {
		if w.claim.Selected != "" && !w.sourceGone {
			w.t.Fatalf("the claim is still pending on %s", w.claim.Selected)
		}
		w.claim = nil
		w.calm()
	}
	for _, n := range w.nodes() {
		n.checkTidy()
	}
}

func (n *fakeNode) checkTidy() {
	if n.record != nil || len(n.journal.Entries()) > 0 {
		n.t.Fatalf("%s still has a record: %s", n.name, n.record)
	}
	if v := n.volume; v != nil && v != n.target() && !v.retained && !n.forgot && (!n.kept || !n.retain) {
		n.t.Fatalf("%s has leaked volume %s", n.name, v.id)
	}
}
