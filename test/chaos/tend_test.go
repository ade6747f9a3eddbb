package chaos

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// tend stands in for the applications, which write to their volumes, and for the
// pod garbage collector, which takes a minute to notice a lost node.
func (w *world) tend() {
	for _, name := range w.goneNames {
		w.insist("delete the pods of "+name, func(ctx context.Context) error {
			return w.api.Pods(w.name).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{FieldSelector: "spec.nodeName=" + name})
		})
	}
	w.followMoves()
	w.tendDrain()
	pvcs := w.listClaims()
	for _, c := range w.claims {
		done := len(c.written) > 0 && (!c.class.everyNode || !slices.ContainsFunc(w.nodes, func(n *node) bool { return c.written[n] == "" }))
		if pvc := pvcs[c.name]; !c.deleted && !done && pvc != nil && pvc.Status.Phase == corev1.ClaimBound {
			w.fill(c)
		}
	}
}

// fill writes a bound claim's payload wherever its PV points.
func (w *world) fill(c *claim) {
	pv, err := w.api.PersistentVolumes().Get(w.t.Context(), c.volume, metav1.GetOptions{})
	if err != nil {
		return // The next tick tries again, and the final check sees a PV that is gone.
	}
	if pv.Annotations[movedBy] != "" {
		return // Only a pod may write during a move, as only a pod is stopped for the last pass.
	}
	for _, n := range w.homes(pv) {
		volume, found := find(w.volumesOn(n), pv)
		switch {
		case c.written[n] != "", !found && c.class.everyNode:
		case !found:
			w.fail("while bound", []problem{{c, fmt.Sprintf("is bound, but %s has no volume %s", n.name, pv.Spec.CSI.VolumeHandle)}})
		default:
			must(w.t, os.WriteFile(filepath.Join(volume.Path, c.name), c.payload(n), 0o600))
			c.written[n] = volume.Path
			if err := c.intact(n); err != nil {
				w.fail("while bound", []problem{{c, err.Error()}})
			}
		}
	}
}

func (c *claim) payload(n *node) []byte {
	if c.class.everyNode {
		return []byte(c.volume + " on " + n.stateDir)
	}
	return []byte(c.volume)
}

// intact checks a claim's own payload, and those of the claims that it descends from.
func (c *claim) intact(n *node) error {
	for from := c; from != nil; from = from.source {
		got, err := os.ReadFile(filepath.Join(c.written[n], from.name))
		if err != nil {
			return fmt.Errorf("has lost the bytes of %s on %s: %w", from.name, n.name, err)
		}
		if string(got) != string(from.payload(n)) {
			return fmt.Errorf("holds %q in place of the bytes of %s on %s", got, from.name, n.name)
		}
	}
	return nil
}

// homes returns the live nodes on which a PV says that its volume is.
func (w *world) homes(pv *corev1.PersistentVolume) []*node {
	if pv.Annotations[domain+"/every-node"] == "true" {
		return w.nodes
	}
	return slices.DeleteFunc(slices.Clone(w.nodes), func(n *node) bool { return !pointsTo(pv, n.name) && !n.displaces(pv) })
}

// displaces reports whether the node has a PV's volume, although that points to a name which it no longer has.
func (n *node) displaces(pv *corev1.PersistentVolume) bool {
	if pv.Annotations[domain+"/every-node"] == "true" || !slices.ContainsFunc(n.formerNames, func(name string) bool { return pointsTo(pv, name) }) {
		return false
	}
	volumes, err := n.driver.Volumes()
	_, found := find(volumes, pv)
	return found || err != nil
}
func pointsTo(pv *corev1.PersistentVolume, node string) bool {
	// A fence names no node.
	if affinity := pv.Spec.NodeAffinity; affinity != nil && pv.Annotations["status."+domain+"/fenced"] == "" {
		return node == affinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0]
	}
	return strings.HasSuffix(pv.Spec.CSI.VolumeAttributes["storage.kubernetes.io/csiProvisionerIdentity"], node)
}

// administer stands in for the admin after a rename, who adopts the volumes. Those that
// were Released come back as Retain, and the admin has them deleted after all, but for a last copy.
func (w *world) administer() {
	pvs := slices.Collect(maps.Values(w.listPVs()))
	for _, n := range w.nodes {
		if slices.ContainsFunc(pvs, n.displaces) || n.adopting {
			err := w.adopt(w.t.Context(), n)
			w.note("adopt %s: %v", n.name, err)
			n.adopting = err != nil
		}
	}
	for _, pv := range pvs {
		adopted := pv.Annotations["status."+domain+"/replaces"] != ""
		lastCopy := pv.Annotations["status."+domain+"/last-copy"] != ""
		if adopted && !lastCopy && pv.Status.Phase == corev1.VolumeReleased && !strings.HasSuffix(pv.Spec.StorageClassName, retainClass.name) {
			pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
			_, _ = w.api.PersistentVolumes().Update(w.t.Context(), pv, metav1.UpdateOptions{}) // The next round tries again.
		}
	}
}

func (w *world) volumesOn(n *node) []driver.Volume {
	volumes, err := n.driver.Volumes()
	must(w.t, err)
	return volumes
}

func find(volumes []driver.Volume, pv *corev1.PersistentVolume) (driver.Volume, bool) {
	for _, v := range volumes {
		if v.ID == pv.Spec.CSI.VolumeHandle {
			return v, true
		}
	}
	return driver.Volume{}, false
}

func (w *world) listClaims() map[string]*corev1.PersistentVolumeClaim {
	pvcs := map[string]*corev1.PersistentVolumeClaim{}
	w.insist("list claims", func(ctx context.Context) error {
		list, err := w.api.PersistentVolumeClaims(w.name).List(ctx, metav1.ListOptions{})
		for i := 0; err == nil && i < len(list.Items); i++ {
			pvcs[list.Items[i].Name] = &list.Items[i]
		}
		return err
	})
	return pvcs
}

func (w *world) listPVs() map[string]*corev1.PersistentVolume {
	pvs := map[string]*corev1.PersistentVolume{}
	w.insist("list PVs", func(ctx context.Context) error {
		list, err := w.api.PersistentVolumes().List(ctx, metav1.ListOptions{})
		for i := 0; err == nil && i < len(list.Items); i++ {
			if pv := &list.Items[i]; pv.Spec.CSI.Driver == w.driver {
				pvs[pv.Name] = pv
			}
		}
		return err
	})
	return pvs
}
