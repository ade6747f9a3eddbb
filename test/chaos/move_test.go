package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
)

const (
	moveTo     = domain + "/move-to"
	moveStatus = "status." + domain + "/move"
	movedBy    = "status." + domain + "/moved-by"
	standsFor  = "status." + domain + "/stands-for"
)

// move asks for a move, or for another, or calls one off.
func (w *world) move(c *claim) {
	to := pick(w.workDice, []string{`"*"`, `"*"`, strconv.Quote(pick(w.workDice, w.nodes).name), "null"})
	if slices.ContainsFunc(c.mates, func(mate *claim) bool { return !mate.class.movable() || len(mate.written) == 0 }) {
		return
	}
	for _, mate := range c.mates {
		mate.moved = true
	}
	w.patch(c, `{"metadata":{"annotations":{%q:%s}}}`, moveTo, to)
}

// followMoves stands in for the controllers of evicted pods, and notes where each moved claim's bytes must be now.
func (w *world) followMoves() {
	var pods *corev1.PodList
	w.insist("list pods", func(ctx context.Context) (err error) {
		pods, err = w.api.Pods(w.name).List(ctx, metav1.ListOptions{})
		return err
	})
	for _, l := range w.workloads {
		if l.pod != "" && l.claims[0].moved && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return pod.Name == l.pod }) {
			create(w, w.api.Pods(w.name).Create, w.pod(l))
		}
	}
	pvs := w.listPVs()
	for _, c := range w.claims {
		pv := pvs[c.volume]
		if !c.moved || pv == nil || len(c.written) == 0 {
			continue
		}
		was := maps.Clone(c.written)
		c.written = map[*node]string{w.lost: "lost"}
		for _, n := range w.homes(pv) {
			volume, _ := find(w.volumesOn(n), pv)
			if c.written = map[*node]string{n: volume.Path}; was[n] == "" {
				w.moves++
			}
		}
	}
}

// checkMoves wants every move ended, and nothing left of it but the sources that there is a reason to keep.
func (in *inspection) checkMoves() {
	marked := metav1.ListOptions{LabelSelector: movedBy}
	in.insist("list the objects of moves", func(ctx context.Context) error {
		records, err1 := in.api.ConfigMaps(in.name).List(ctx, marked)
		pods, err2 := in.api.Pods(in.name).List(ctx, marked)
		secrets, err3 := in.api.Secrets(in.name).List(ctx, marked)
		if len(records.Items)+len(pods.Items)+len(secrets.Items) > 0 {
			in.report(nil, "%d pods, %d secrets and these records of moves are left: %v", len(pods.Items), len(secrets.Items), records.Items)
		}
		return errors.Join(err1, err2, err3)
	})
	in.insist("list VolumeMoves", func(ctx context.Context) error {
		via, err := rest.HTTPClientFor(in.plane.Config)
		if err != nil {
			return err
		}
		client, err := v1alpha1.NewClient(in.plane.Config, via)
		if err != nil {
			return err
		}
		moves, err := client(in.name).List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, move := range moves.Items {
			if move.Status.Phase.UnderWay() {
				in.report(nil, "VolumeMove %s is still %s: %s", move.Name, move.Status.Phase, move.Status.Message)
			}
		}
		return nil
	})
	for name, pvc := range in.pvcs {
		var status struct{ Phase, Request string }
		_ = json.Unmarshal([]byte(pvc.Annotations[moveStatus]), &status) // Without a phase, it is reported below.
		answered := status.Request == pvc.Annotations[moveTo] && (status.Request == "" || slices.Contains([]string{"Done", "Failed", "Canceled", "Refused"}, status.Phase))
		if pvc.Labels[movedBy] != "" || (!answered && pvc.DeletionTimestamp == nil) {
			in.report(nil, "claim %s is still in a move: %v", name, pvc.Annotations)
		}
	}
	for name, pv := range in.pvs {
		c := in.claimOf(pv.Annotations[standsFor])
		kept := c != nil && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain && (c.class.retain || len(in.goneNames) > 0)
		if pv.Annotations[movedBy] != "" || (c != nil && !kept) {
			in.report(c, "has PV %s left from a move: %s, %v", name, pv.Status.Phase, pv.Annotations)
		}
	}
}
