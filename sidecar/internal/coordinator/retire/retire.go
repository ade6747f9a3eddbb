// Package retire sees to the volumes that moves have given up. It has an old volume deleted once the claim's
// pods are Ready on the new one and no snapshot or clone needs it, and retains any that turns out to be the last copy.
package retire

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/datasource"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/events"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/owner"
)

// lookEvery is the pace for a volume that waits to be deleted, whose other copy may be lost meanwhile.
const lookEvery = 2 * time.Second

// Options are a Retirer's dependencies.
type Options struct {
	View    *state.View
	Sources datasource.Client
	Events  *events.Recorder
}

// A Retirer decides about moves' own PVs once they are Released. The node's gate holds their volumes until then.
type Retirer struct {
	Options
	// volumes has the names of moves' own PVs, and vouchers those of the PVs that they stand for.
	volumes, vouchers *loop.Loop[string]
	// looks paces the search for a volume's snapshots, which may stay for months.
	looks *loop.Damper
}

// New returns a retirer that follows o.View.
func New(o Options) *Retirer {
	r := &Retirer{Options: o, looks: loop.NewDamper(2, 10*time.Minute)}
	r.volumes = loop.New(r.sync, loop.Options{RetryStart: time.Second, RetryMax: time.Minute})
	r.vouchers = loop.New(r.askToVouch, loop.Options{RetryStart: time.Second, RetryMax: time.Minute})
	o.View.Volumes.OnChange(func(old, current *model.Volume) {
		pv := cmp.Or(current, old)
		if pv.Driver != o.View.Driver {
			return
		}
		if givenUp(current) {
			r.volumes.Add(pv.Name)
		}
		if pv.StandsFor() != "" || len(pv.VouchFor()) > 0 || len(o.View.StandIns(pv.Name)) > 0 {
			r.vouchers.Add(pv.Lineage())
		}
	})
	return r
}

// Run works until ctx ends.
func (r *Retirer) Run(ctx context.Context) { loop.All(ctx, r.volumes.Run, r.vouchers.Run) }

// givenUp reports whether a PV, which may be nil, is a move's own and on its way to deletion.
func givenUp(pv *model.Volume) bool {
	return pv != nil && pv.StandsIn() && (pv.NeedsDelete() || (pv.Released && !pv.Terminating && pv.RetiredFrom() != ""))
}

func (r *Retirer) sync(ctx context.Context, name string) (time.Duration, error) {
	pv := r.View.Volumes.Get(name)
	if !givenUp(pv) {
		return 0, nil
	}
	if own := r.View.Volumes.Get(pv.StandsFor()); own != nil && own.BeingReplaced() {
		return time.Second, nil
	}
	if why := r.whyKeep(pv); why != "" {
		return 0, r.keep(ctx, pv, why)
	}
	if pv.Deletable {
		return lookEvery, nil
	}
	if !r.vouchedFor(pv) {
		return time.Second, nil
	}
	namespace, claim, _ := strings.Cut(pv.RetiredFrom(), "/")
	if r.View.BeingCopied(model.Source{Kind: model.FromClaim, Namespace: namespace, Name: claim}) || r.looks.Check(pv.UID) != nil {
		return lookEvery, nil
	}
	needed, err := r.whyNeeded(ctx, pv)
	if err != nil {
		return 0, err
	}
	if needed != "" {
		r.warnStillNeeded(pv, needed)
		r.looks.Count(pv.UID)
		return lookEvery, nil
	}
	return 0, r.setPolicy(ctx, pv, corev1.PersistentVolumeReclaimDelete, client.Fields{names.Retired: nil})
}

// whyNeeded says, by live reads, why an old volume must stay for now, or returns "".
func (r *Retirer) whyNeeded(ctx context.Context, pv *model.Volume) (string, error) {
	snapshots, err := r.Sources.Dependents(ctx, pv, cmp.Or(r.View.Owner(pv).Node, pv.Creator))
	if err != nil {
		return "", err
	}
	if snapshots > 0 {
		return model.Count(snapshots, "snapshot") + " may depend on it", nil
	}
	pod, err := r.unreadyPod(ctx, pv)
	return state.When(pod != "", "pod "+pod+" is not Ready on the new volume"), err
}

// unreadyPod names a pod of the claim that has left a volume, and that is not Ready. It returns "" if there is none.
func (r *Retirer) unreadyPod(ctx context.Context, pv *model.Volume) (string, error) {
	c, own := r.View.Claims.Get(pv.RetiredFrom()), r.View.Volumes.Get(pv.StandsFor())
	if c == nil || own == nil || !r.View.SeePods {
		return "", nil
	}
	for _, pending := range r.View.PodsMounting(c.Key()) {
		if pending.Schedulable() {
			return pending.Name, nil
		}
	}
	onNode := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", r.View.Owner(own).Node).String()}
	pods, err := r.Sources.Core.Pods(c.Namespace).List(ctx, onNode)
	if err != nil {
		return "", fmt.Errorf("list pods: %w", err)
	}
	for _, pod := range pods.Items {
		if model.Mounts(&pod, c.Name) && pod.DeletionTimestamp == nil && !model.PodReady(&pod) {
			return pod.Name, nil
		}
	}
	return "", nil
}

// askToVouch lists on a claim's PV the other copies that wait to be deleted.
func (r *Retirer) askToVouch(ctx context.Context, name string) (time.Duration, error) {
	pv := r.View.Volumes.Get(name)
	if pv == nil {
		return 0, nil
	}
	var uids []string
	for _, standIn := range r.View.StandIns(name) {
		if givenUp(standIn) {
			uids = append(uids, string(standIn.UID))
		}
	}
	slices.Sort(uids)
	if slices.Equal(uids, pv.VouchFor()) {
		return 0, nil
	}
	var list any
	if len(uids) > 0 {
		list = strings.Join(uids, " ")
	}
	patch := client.Patch(client.Fields{"metadata": client.Fields{"annotations": client.Fields{names.VouchFor: list}}})
	_, err := r.Sources.Core.PersistentVolumes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return 0, client.Failure(err, "ask the node of PV "+name+" to vouch for its volume")
}

// vouchedFor reports whether the claim's own volume is known to be on its node, or is no longer wanted.
func (r *Retirer) vouchedFor(pv *model.Volume) bool {
	own := r.View.Volumes.Get(pv.StandsFor())
	if own == nil || own.NeedsDelete() {
		return true
	}
	h := r.View.Heartbeat(r.View.Owner(own).Node)
	return h != nil && h.VouchesFor(pv)
}

// whyKeep says why a volume is the last or the latest copy of a claim's data, or returns "".
func (r *Retirer) whyKeep(pv *model.Volume) string {
	own := r.View.Volumes.Get(pv.StandsFor())
	if r.View.InService(r.View.Owner(pv).Node, pv.Name) {
		return "it was the claim's own volume until etcd was restored from a backup, and has the latest data"
	}
	if own == nil || own.NeedsDelete() {
		return ""
	}
	held, class := r.View.Owner(own), r.View.Class(own.Class)
	expendable := class != nil && class.DeletesOnNodeLoss && own.Deletable
	if held.Status == owner.Lost && !expendable {
		return fmt.Sprintf("node %s, which had the volume of PV %s, no longer exists", own.Creator, own.Name)
	}
	if h := r.View.Heartbeat(held.Node); h != nil && h.Misses(own.Name) {
		return fmt.Sprintf("node %s has lost the volume of PV %s", held.Node, own.Name)
	}
	return ""
}

// keep retains a volume, once. If an admin then sets Delete again, that is between them and the gate.
func (r *Retirer) keep(ctx context.Context, pv *model.Volume, why string) error {
	live, err := client.Live{API: r.Sources.Core}.PV(ctx, pv.Name)
	if live == nil || live.Annotations[names.LastCopy] != "" {
		return err
	}
	note := "It is kept, as " + why + "."
	switch at := live.Annotations[names.CopiedAt]; {
	case r.View.InService(r.View.Owner(pv).Node, pv.Name):
	case at == "":
		note += " Its copy was never completed."
	case pv.MoveSource():
		note += " It lacks what was written after " + at + "."
	default:
		note += " It was copied while the pod ran, until " + at + ", and lacks what was written since."
	}
	if err := r.setPolicy(ctx, pv, corev1.PersistentVolumeReclaimRetain, client.Fields{names.Retired: nil, names.LastCopy: note}); err != nil {
		return err
	}
	r.warnLastCopy(pv, note)
	return nil
}

func (r *Retirer) setPolicy(ctx context.Context, pv *model.Volume, policy corev1.PersistentVolumeReclaimPolicy, annotations client.Fields) error {
	patch := client.Patch(client.Fields{
		"metadata": client.Fields{"resourceVersion": pv.ResourceVersion, "annotations": annotations},
		"spec":     client.Fields{"persistentVolumeReclaimPolicy": policy},
	})
	_, err := r.Sources.Core.PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return client.Failure(err, "set the reclaim policy of PV "+pv.Name)
}
