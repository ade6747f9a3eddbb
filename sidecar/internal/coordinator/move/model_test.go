package move

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the model test")
	seeds     = flag.Uint64("seeds", 1000, "how many seeds the model test runs")

	// outcomes counts how the moves of all seeds have ended.
	outcomes = map[v1alpha1.Phase]int{}
)

func TestNoVolumeIsLeakedOrLostInAMove(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds && !t.Failed(); seed++ {
		synctest.Test(t, func(t *testing.T) {
			t.Cleanup(func() {
				if t.Failed() {
					t.Logf("repeat it with -seed %d -seeds 1", seed)
				}
			})
			w := newWorld(t, seed)
			w.request()
			w.stormy = true
			for range 50 + w.dice.IntN(250) {
				w.stir()
			}
			w.calm()
			w.checkTidy()
		})
	}
	t.Logf("the moves ended: %v", outcomes)
	for _, outcome := range []v1alpha1.Phase{v1alpha1.Done, v1alpha1.Failed, v1alpha1.Canceled, v1alpha1.Queued} {
		if *seeds >= 100 && !t.Failed() && outcomes[outcome] == 0 {
			t.Errorf("no move ended as %s, so the model misses that path", outcome)
		}
	}
}

// The model's disks outlive their nodes, so it would not miss a source that was given up too soon.
func TestSourceIsKeptIfTheTargetDiesAtTheCommit(t *testing.T) {
	for _, state := range []placement.NodeState{placement.Silent, placement.NoNode} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, 1)
			source := w.diskOf("data")
			w.requestMove("b")
			for range 1000 {
				if w.round(); w.reached(v1alpha1.Switching) {
					w.nodes["b"] = state
				}
			}
			if _, kept := w.disks[source]; !kept || w.up("b") || w.policy != corev1.PersistentVolumeReclaimDelete {
				w.fail("with the target %s and the policy %s, the volumes are %v", w.nodes["b"], w.policy, w.disks)
			}
		})
	}
}

func TestNoFaultKeepsAPodDownBesideAHealthySource(t *testing.T) {
	for name, fault := range map[string]func(*world){
		"the last pass hangs":     func(w *world) { w.hung = true },
		"the target falls silent": func(w *world) { w.nodes["b"] = placement.Silent },
		"the target is deleted":   func(w *world) { w.nodes["b"] = placement.NoNode },
		"the target's disk is empty": func(w *world) {
			maps.DeleteFunc(w.disks, func(disk string, _ int) bool { return nodeOf(disk) == "b" })
		},
		"moves are turned off": func(w *world) { w.coordinators[0].off = true },
	} {
		for _, phase := range []v1alpha1.Phase{v1alpha1.Fencing, v1alpha1.Syncing} {
			t.Run(fmt.Sprint(name, " in ", phase), func(t *testing.T) {
				synctest.Test(t, func(*testing.T) {
					w := newWorld(t, 1)
					w.runUntil("the pod runs", time.Minute, func() bool { return w.mounts != nil })
					w.requestMove("b")
					w.runUntil("the phase begins", time.Minute, func() bool { return w.reached(phase) })
					fault(w)
					w.runUntil("the pod is back", 90*time.Second, func() bool {
						pod := w.pods.objects["db"]
						undone := w.reached(v1alpha1.Reverting) || len(w.openMoves()) == 0
						return undone && in(pod, corev1.PodRunning) && pod.DeletionTimestamp == nil && pod.Spec.NodeName == "a"
					})
				})
			})
		}
	}
}

func (w *world) runUntil(what string, limit time.Duration, done func() bool) {
	for start := time.Now(); !done(); w.round() {
		if time.Since(start) > limit {
			w.fail("after %s, it is still not true that %s", limit, what)
		}
	}
}

// The claim may get its old volume back, but the one with its last write must stay as it is.
func TestNoVolumeIsLeakedOrLostWhenEtcdIsRestored(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds/4 && !t.Failed(); seed++ {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, seed)
			w.note("seed %d", seed)
			w.requestMove("b")
			for range w.dice.IntN(35) {
				w.round()
			}
			restores := []func(){w.moves.backUp(), w.configMaps.backUp(), w.pvs.backUp(), w.claims.backUp(), w.pods.backUp(), w.secrets.backUp()}
			for range w.dice.IntN(50) {
				w.round()
			}

			w.note("restore")
			for _, restore := range restores {
				restore()
			}
			w.coordinators[0] = w.newMachine()
			w.restored = true
			for _, pod := range w.pods.all() {
				if in(pod, corev1.PodRunning) {
					pod.Status.Phase = corev1.PodFailed // Kubelet does not start it again.
				}
			}
			w.runUntil("the move has ended", time.Hour, func() bool { return len(w.openMoves()) == 0 })
			for range 5 {
				w.round()
			}
			for claim, last := range w.acked {
				if !slices.Contains(slices.Collect(maps.Values(w.disks)), last) {
					w.fail("write %d of claim %s is on none of %v", last, claim, w.disks)
				}
			}
		})
	}
}

// stir has one thing happen.
func (w *world) stir() {
	if time.Sleep(time.Second); w.chance(25) {
		mishaps[w.dice.IntN(len(mishaps))](w)
	} else {
		actors[w.dice.IntN(len(actors))](w)
	}
	w.check()
}

// mishaps are what users, admins and machines do to a move.
var mishaps = []func(*world){
	(*world).request, (*world).request, (*world).landLate, (*world).landLate, (*world).landLate,
	func(w *world) {
		for _, move := range w.openMoves() {
			w.note("cancel %s", move.Name)
			move.Spec.Cancel = true
			w.moves.put(move)
		}
	},
	(*world).editPVs, (*world).editPVs,
	func(w *world) {
		w.editClaim("resize", func(c *corev1.PersistentVolumeClaim) {
			if pv := w.pvs.objects[c.Spec.VolumeName]; pv != nil && c.Status.Phase == corev1.ClaimBound && !model.VolumeOf(pv).BeingReplaced() {
				pv.Spec.Capacity = corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(int64(w.version), resource.BinarySI)}
				w.pvs.put(pv)
			}
		})
	},
	func(w *world) {
		if w.chance(4) {
			w.note("delete the namespace")
			for _, claim := range w.own() {
				w.claims.drop(claim, metav1.DeleteOptions{})
			}
		}
	},
	func(w *world) { w.budgetBlocks = !w.budgetBlocks },
	func(w *world) { time.Sleep(time.Duration(w.dice.IntN(400)) * time.Second) },
	func(w *world) { w.setNode(placement.Silent) },
	func(w *world) { w.setNode(placement.Serving) },
	func(w *world) { w.setNode(placement.Serving) },
	func(w *world) {
		if w.chance(3) {
			w.setNode(placement.NoNode)
		}
	},
	func(w *world) {
		dropAny(w, w.pods, func(pod *corev1.Pod) bool { return pod.Name != "db" })
	},
	func(w *world) { dropAny(w, w.moves, func(*v1alpha1.VolumeMove) bool { return true }) },
	func(w *world) {
		dropAny(w, w.claims, func(c *corev1.PersistentVolumeClaim) bool { return w.acked[c.Name] == 0 })
	},
	func(w *world) {
		dropAny(w, w.pvs, func(pv *corev1.PersistentVolume) bool {
			return model.VolumeOf(pv).Detached && pv.Status.Phase == corev1.VolumeReleased
		})
	},
}

func (w *world) editClaim(what string, edit func(*corev1.PersistentVolumeClaim)) {
	if claims := w.own(); len(claims) > 0 {
		claim := claims[w.dice.IntN(len(claims))]
		w.note("%s %s", what, claim.Name)
		edit(claim)
		w.claims.put(claim)
	}
}

// editPVs is an owner who labels the claims' PVs, and may have them retained.
func (w *world) editPVs() {
	gone := func(c *corev1.PersistentVolumeClaim) bool {
		pv := w.pvs.objects[c.Spec.VolumeName]
		return pv == nil || pv.DeletionTimestamp != nil || model.VolumeOf(pv).Detached
	}
	if slices.ContainsFunc(w.own(), gone) || len(w.own()) < len(w.acked) {
		return
	}
	if w.chance(3) {
		w.policy = corev1.PersistentVolumeReclaimRetain
	}
	w.note("label the PVs, under %s", w.policy)
	for _, claim := range w.own() {
		pv := w.pvs.objects[claim.Spec.VolumeName]
		w.teams[claim.Name] = fmt.Sprint(w.version)
		metav1.SetMetaDataLabel(&pv.ObjectMeta, "team", w.teams[claim.Name])
		pv.Spec.PersistentVolumeReclaimPolicy = w.policy
		w.pvs.put(pv)
	}
}

func (w *world) request() { w.requestMove(nodeNames[w.dice.IntN(len(nodeNames))]) }

func (w *world) requestMove(to string) {
	w.note("ask for %s", to)
	w.moves.put(&v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("wish", w.version)}, Spec: v1alpha1.VolumeMoveSpec{To: to}})
}

func (w *world) setNode(state placement.NodeState) {
	if node := nodeNames[w.dice.IntN(len(nodeNames))]; w.nodes[node] != placement.NoNode {
		w.note("node %s: %s", node, state)
		w.nodes[node] = state
	}
}

func (w *world) landLate() {
	if len(w.late) > 0 {
		i := w.dice.IntN(len(w.late))
		land := w.late[i]
		w.late = slices.Delete(w.late, i, i+1)
		land()
	}
}

func dropAny[T any, P object[T]](w *world, m *memory[T, P], match func(*T) bool) {
	if found := slices.DeleteFunc(m.all(), func(object *T) bool { return !match(object) }); len(found) > 0 {
		victim := P(found[w.dice.IntN(len(found))])
		w.note("someone deletes %s", victim.GetName())
		m.drop(victim, metav1.DeleteOptions{})
	}
}

// check asserts what holds at every instant: each claim has a complete copy, which nothing is about to delete or overwrite,
// and each move has a deadline or someone who is to act.
func (w *world) check() {
	for _, move := range w.moves.objects {
		if s := move.Status; s.Phase.UnderWay() && (s.Deadline == nil) == (s.Actor == "") {
			w.fail("move %s is %s, with deadline %v and actor %q", move.Name, s.Phase, s.Deadline, s.Actor)
		}
	}
	if w.restored {
		return // Nothing in etcd need lead to the last write any more.
	}
	for _, claim := range w.own() {
		safe := false
		for disk, content := range w.disks {
			safe = safe || (content == w.acked[claim.Name] && w.holdsDataOf(disk, claim) && !w.doomed(disk))
		}
		if !safe {
			w.fail("claim %s has no safe copy of write %d among %v", claim.Name, w.acked[claim.Name], w.disks)
		}
		if disk := w.diskOf(claim.Name); disk != "" && w.receivable(disk) {
			w.fail("a receiver could still mount %s, which claim %s has", disk, claim.Name)
		}
	}
}

// receivable reports whether a staging claim leads to a disk.
func (w *world) receivable(disk string) bool {
	return slices.ContainsFunc(w.claims.all(), func(c *corev1.PersistentVolumeClaim) bool {
		return c.Annotations[names.Staging] != "" && c.DeletionTimestamp == nil && w.diskOf(c.Name) == disk
	})
}

func (w *world) pvsOf(disk string) []*corev1.PersistentVolume {
	return slices.DeleteFunc(w.pvs.all(), func(pv *corev1.PersistentVolume) bool { return pv.Spec.CSI.VolumeHandle != disk })
}

// holdsDataOf reports whether a PV or a record leads from a claim to a disk.
func (w *world) holdsDataOf(disk string, claim *corev1.PersistentVolumeClaim) bool {
	return slices.ContainsFunc(w.pvsOf(disk), func(pv *corev1.PersistentVolume) bool { return model.VolumeOf(pv).Lineage() == claim.Spec.VolumeName }) ||
		slices.ContainsFunc(w.records(), func(r *corev1.ConfigMap) bool { return strings.Contains(r.Data[recordKey], `"`+disk+`"`) }) ||
		slices.ContainsFunc(w.moves.all(), func(move *v1alpha1.VolumeMove) bool { return leadsTo(move, disk) })
}

func leadsTo(move *v1alpha1.VolumeMove, disk string) bool {
	return slices.ContainsFunc(volumesOf(move), func(v v1alpha1.Volume) bool {
		return v.Original.Spec.CSI.VolumeHandle == disk || (v.Next != nil && v.Next.Spec.CSI.VolumeHandle == disk)
	})
}

func (w *world) doomed(disk string) bool {
	return slices.ContainsFunc(w.pvsOf(disk), func(pv *corev1.PersistentVolume) bool {
		v := model.VolumeOf(pv)
		return v.RetiredFrom() != "" || v.NeedsDelete()
	})
}

// calm ends all faults, and lets everything finish.
func (w *world) calm() {
	w.note("calm")
	w.stormy, w.budgetBlocks = false, false
	for node, state := range w.nodes {
		if state == placement.Silent {
			w.nodes[node] = placement.Serving
		}
	}
	for quiet := 0; quiet < 8; quiet++ {
		for _, act := range actors {
			time.Sleep(2 * time.Second)
			act(w)
			w.check()
		}
		if w.chance(2) {
			w.landLate()
		}
		if len(w.openMoves())+len(w.records())+len(w.late) > 0 {
			quiet = 0
		}
		if len(w.story) > 5000 || time.Now().Day() > 1 {
			w.fail("a move never ends: %.2000s %.2000s", client.Patch(w.openMoves()), client.Patch(w.records()))
		}
	}
}

// checkTidy asserts that each claim has exactly one volume, and that nothing else is left without a reason.
func (w *world) checkTidy() {
	clear(w.moves.objects) // A day passes.
	for range 8 {
		w.round()
	}
	if left := len(w.secrets.objects) + len(w.configMaps.objects) + len(w.claims.objects) - len(w.own()); left > 0 || len(w.pods.objects) > 1 {
		w.fail("objects are left: %v %v %v", w.secrets.objects, w.claims.objects, w.pods.objects)
	}
	homes := sets.New[string]()
	for _, claim := range w.own() {
		disk := w.diskOf(claim.Name)
		if disk == "" || w.disks[disk] != w.acked[claim.Name] || len(w.pvsOf(disk)) != 1 {
			w.fail("claim %s has %q, of %v", claim.Name, disk, w.disks)
		}
		if homes.Insert(nodeOf(disk)); w.pvsOf(disk)[0].Spec.PersistentVolumeReclaimPolicy != w.policy {
			w.fail("claim %s has lost its reclaim policy", claim.Name)
		}
		if w.pvsOf(disk)[0].Labels["team"] != w.teams[claim.Name] {
			w.fail("the PV of claim %s has lost its label", claim.Name)
		}
	}
	if homes.Len() > 1 {
		w.fail("the pod's claims are split between %v", sets.List(homes))
	}
	for _, pv := range w.pvs.all() {
		if _, exists := w.disks[pv.Spec.CSI.VolumeHandle]; !exists {
			w.fail("PV %s is left over, and its volume is gone", pv.Name)
		}
	}
	nodeLost := slices.Contains(slices.Collect(maps.Values(w.nodes)), placement.NoNode)
	for disk, content := range w.disks {
		pvs := w.pvsOf(disk)
		if len(pvs) != 1 {
			w.fail("volume %s has %d PVs", disk, len(pvs))
		}
		pv := model.VolumeOf(pvs[0])
		mayStay := content != torn && (w.policy == corev1.PersistentVolumeReclaimRetain || nodeLost)
		if pv.MovedBy() != "" || pvs[0].Annotations[names.Fenced] != "" || (!pv.Bound && !mayStay) {
			w.fail("volume %s is left over, with PV %v", disk, pvs[0])
		}
	}
}
