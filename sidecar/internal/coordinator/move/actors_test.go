package move

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/internal/mover"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/plan"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
	"github.com/csi-node-provisioner/csi-node-provisioner/topology"
)

// actors each take one step of their ordinary work.
var actors = []func(*world){
	(*world).bindVolumes, (*world).bindClaims, (*world).collect, (*world).serveNodes,
	(*world).runWorkload, (*world).runMovers, (*world).admit, (*world).coordinate,
}

func (w *world) bindVolumes() {
	for _, pv := range w.pvs.all() {
		ref, phase := pv.Spec.ClaimRef, corev1.VolumeReleased
		switch claim := w.claims.objects[ref.Name]; {
		case ref.UID == "" && claim == nil:
			phase = corev1.VolumeAvailable
		case ref.UID == "" || (claim != nil && claim.UID == ref.UID):
			ref.UID, claim.Spec.VolumeName, phase = claim.UID, pv.Name, corev1.VolumeBound
		}
		if pv.Status.Phase != phase {
			pv.Status.Phase = phase
			w.pvs.put(pv)
		}
	}
}

func (w *world) bindClaims() {
	for _, claim := range w.claims.all() {
		if w.diskOf(claim.Name) != "" {
			claim.Status.Phase = corev1.ClaimBound
		} else if claim.Status.Phase != "" {
			claim.Status.Phase = corev1.ClaimLost
		}
	}
}

// diskOf returns the volume that kubelet would mount for a claim, or "".
func (w *world) diskOf(name string) string {
	if claim := w.claims.objects[name]; claim != nil {
		if pv := w.pvs.objects[claim.Spec.VolumeName]; pv != nil && pv.Spec.ClaimRef.UID == claim.UID {
			return pv.Spec.CSI.VolumeHandle
		}
	}
	return ""
}

// collect is Kubernetes' garbage collectors and protection controllers.
func (w *world) collect() {
	w.moves.collect()
	w.configMaps.collect()
	collectOrphans(w, w.configMaps)
	w.claims.collect()
	w.pvs.collect()
	collectOrphans(w, w.claims)
	collectOrphans(w, w.pods)
	collectOrphans(w, w.secrets)
	for _, pod := range w.pods.all() {
		if w.nodes[pod.Spec.NodeName] == placement.NoNode {
			w.stop(pod)
		}
	}
}

func collectOrphans[T any, P object[T]](w *world, m *memory[T, P]) {
	for _, stored := range m.all() {
		if owner := metav1.GetControllerOf(P(stored)); owner != nil && owner.Kind == v1alpha1.Kind.Kind && w.moves.objects[owner.Name] == nil {
			m.drop(stored, metav1.DeleteOptions{})
		}
	}
}

func (w *world) provision(claim *corev1.PersistentVolumeClaim, node, name string) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{names.ProvisionedBy: testDriver}}}
	pv.Spec = corev1.PersistentVolumeSpec{
		Capacity: claim.Spec.Resources.Requests, ClaimRef: model.ClaimRef(claim.Namespace, claim.Name, claim.UID),
		PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
		NodeAffinity:                  topology.Affinity([]*csi.Topology{{Segments: map[string]string{"node": node}}}),
	}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		Driver: testDriver, VolumeHandle: fmt.Sprint(node, w.version), VolumeAttributes: map[string]string{names.ProvisionerIdentity: "1-1-" + testDriver + "-" + node},
	}
	w.disks[pv.Spec.CSI.VolumeHandle], claim.Spec.VolumeName = torn, name
	w.ownPVs[pv.Spec.CSI.VolumeHandle] = name
	w.pvs.put(pv)
	return pv
}

// serveNodes is the sidecars. They delete whatever is Released under Delete, with only the real gate's veto for a restored etcd.
func (w *world) serveNodes() {
	for _, node := range nodeNames {
		if w.up(node) {
			w.heard[node] = time.Now()
		}
	}
	for _, claim := range w.claims.all() {
		var order model.Staging
		switch node := claim.Annotations[names.SelectedNode]; {
		case claim.Spec.VolumeName != "" || !w.up(node) || json.Unmarshal([]byte(claim.Annotations[names.Staging]), &order) != nil:
		case w.stormy && w.chance(12):
			delete(claim.Annotations, names.SelectedNode) // The node is full.
		default:
			w.provision(claim, node, "pvc-"+string(claim.UID)).Annotations[names.StandsFor] = "pvc-" + order.Name
		}
	}
	for _, pv := range w.pvs.all() {
		v := model.VolumeOf(pv)
		switch {
		case v.RetiredFrom() != "" && v.Released && !w.awaitsNewNode(v):
			delete(pv.Annotations, names.Retired)
			pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
			w.pvs.put(pv)
		case v.NeedsDelete() && v.StandsFor() != "" && w.served[v.Handle] == pv.Name:
			pv.Annotations[names.LastCopy] = "etcd was restored"
			pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
			w.pvs.put(pv)
		case v.NeedsDelete() && w.nodes[v.Creator] != placement.Silent:
			w.note("reclaim %s", v.Handle)
			delete(w.disks, v.Handle)
			delete(w.pvs.objects, pv.Name)
		}
	}
}

// awaitsNewNode reports whether the node that an old volume's claim has moved to is silent.
func (w *world) awaitsNewNode(old *model.Volume) bool {
	current := w.pvs.objects[old.StandsFor()]
	return current != nil && w.nodes[nodeOf(current.Spec.CSI.VolumeHandle)] == placement.Silent
}

func (w *world) stop(pod *corev1.Pod) {
	if delete(w.pods.objects, pod.Name); pod.Name == "db" {
		w.mounts = nil
	}
}

// runWorkload is a StatefulSet, the scheduler, kubelet and an application that writes all the time.
func (w *world) runWorkload() {
	pod, claims := w.pods.objects["db"], w.own()
	wanted := !w.restored && len(claims) > 0 && !slices.ContainsFunc(claims, func(c *corev1.PersistentVolumeClaim) bool { return c.DeletionTimestamp != nil })
	switch {
	case pod == nil && wanted:
		pod = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "db", OwnerReferences: []metav1.OwnerReference{{Controller: new(true)}}}}
		for _, claim := range claims {
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
			}})
		}
		w.pods.put(pod)
	case pod == nil:
	case pod.Spec.NodeName != "" && !w.up(pod.Spec.NodeName):
	case !wanted || (pod.DeletionTimestamp != nil && w.chance(w.linger)):
		w.stop(pod)
	case w.mounts != nil:
		for claim, disk := range w.mounts {
			w.acked[claim]++
			w.disks[disk] = w.acked[claim]
		}
	case !slices.ContainsFunc(claims, func(c *corev1.PersistentVolumeClaim) bool { return c.Status.Phase != corev1.ClaimBound }):
		w.startWorkload(pod, claims)
	}
}

func (w *world) startWorkload(pod *corev1.Pod, claims []*corev1.PersistentVolumeClaim) {
	fenced := slices.ContainsFunc(claims, func(c *corev1.PersistentVolumeClaim) bool {
		pv := w.pvs.objects[c.Spec.VolumeName]
		return pv == nil || model.VolumeOf(pv).Fenced
	})
	schedulerIsBehind := w.stormy && w.chance(4)
	if pod.Spec.NodeName == "" && (!fenced || schedulerIsBehind) {
		w.lastNode = nodeOf(cmp.Or(w.diskOf(claims[0].Name), w.lastNode))
		pod.Spec.NodeName = w.lastNode
		return
	}
	if fenced {
		return
	}
	mounts := map[string]string{}
	for _, claim := range claims {
		disk := w.diskOf(claim.Name)
		if disk == "" || nodeOf(disk) != pod.Spec.NodeName {
			return
		}
		if mounts[claim.Name] = disk; w.disks[disk] != w.acked[claim.Name] {
			w.fail("the workload finds write %d in %s, but was told that %d was stored", w.disks[disk], disk, w.acked[claim.Name])
		}
	}
	for _, disk := range mounts {
		w.served[disk] = w.ownPVs[disk]
	}
	w.note("run on %s", pod.Spec.NodeName)
	w.mounts, pod.Status.Phase = mounts, corev1.PodRunning
}

// runMovers is kubelet and the movers. A mover's Message holds the volume that it has mounted, and its Reason the state that it logs.
func (w *world) runMovers() {
	for _, pod := range w.pods.all() {
		move := pod.Labels[names.MovedBy]
		switch {
		case move == "" || !w.up(pod.Spec.NodeName):
		case pod.DeletionTimestamp != nil && (!w.stormy || w.chance(2)):
			w.stop(pod)
		case pod.Status.Phase == "":
			name := pod.Spec.Volumes[0].PersistentVolumeClaim.ClaimName
			if disk := w.diskOf(name); disk != "" && w.claims.objects[name].DeletionTimestamp == nil && w.secrets.objects[move] != nil {
				pod.Status = corev1.PodStatus{Phase: corev1.PodRunning, PodIP: string(pod.UID), Message: disk}
			}
		case pod.Status.Reason == string(mover.Done) && (!w.stormy || w.chance(2)):
			pod.Status.Phase = corev1.PodSucceeded
		case pod.Status.Reason == string(mover.Done):
		case pod.Status.Reason == "" && strings.HasSuffix(pod.Name, "receive"):
			pod.Status.Reason = string(mover.Ready)
		case in(pod, corev1.PodRunning) && strings.HasSuffix(pod.Name, "send") && !w.hung:
			w.pass(pod, w.pods.objects[strings.TrimSuffix(pod.Name, "send")+"receive"])
		}
	}
}

func (w *world) pass(sender, receiver *corev1.Pod) {
	if !in(receiver, corev1.PodRunning) || !w.up(receiver.Spec.NodeName) || !slices.Contains(sender.Spec.Containers[0].Args, "--address="+receiver.Status.PodIP) {
		sender.Status.Phase = corev1.PodFailed
		return
	}
	last := sender.Annotations[names.MoverOrder] == mover.LastPass
	if resting := sender.Status.Reason == string(mover.Ready) && !last; resting && !w.chance(10) {
		return
	}
	from, to := sender.Status.Message, receiver.Status.Message
	content, exists := w.disks[from]
	if _, mounted := w.disks[to]; mounted {
		w.disks[to] = torn
	} else {
		exists = false
	}
	switch {
	case w.stormy && w.chance(3): // It is still at work.
	case !exists || (w.stormy && w.chance(8)):
		sender.Status.Phase, receiver.Status.Phase = corev1.PodFailed, corev1.PodFailed
	case w.stormy && w.chance(12): // The target could not sync.
		sender.Status.Phase, receiver.Status.Phase = corev1.PodSucceeded, corev1.PodFailed
	case last:
		w.note("copy %s to %s", from, to)
		w.disks[to], sender.Status.Reason, receiver.Status.Reason = content, string(mover.Done), string(mover.Done)
	default:
		w.disks[to], sender.Status.Reason = content, string(mover.Ready)
	}
}

func (w *world) moverLog(_ context.Context, name string) ([]byte, error) {
	lost := w.killed || (w.stormy && w.chance(20))
	if pod := w.pods.objects[name]; pod != nil && w.up(pod.Spec.NodeName) && !lost {
		return json.Marshal(mover.Status{State: mover.State(pod.Status.Reason), Estimate: time.Second})
	}
	return nil, errLost
}

// admit stands in for the queue. In a storm it may start a second move of the claims, as two coordinators can.
func (w *world) admit() {
	for _, move := range w.moves.all() {
		busy := slices.ContainsFunc(w.moves.all(), func(other *v1alpha1.VolumeMove) bool { return other.Status.Phase.UnderWay() })
		if !move.Status.Phase.Waiting() || (busy && (!w.stormy || !w.chance(30))) {
			continue
		}
		if volumes := w.plan(move.Spec.To); volumes == nil || calledOff(move) != "" {
			settle(move, v1alpha1.Refused, "")
		} else {
			move.Finalizers = []string{names.MoveFinalizer}
			w.coordinators[0].begin(move, fmt.Sprint("move-", w.version), plan.Plan{To: move.Spec.To, Volumes: volumes})
			w.note("start %s to %s", move.Status.Try.Name, move.Spec.To)
		}
		w.moves.put(move)
	}
}

// plan returns nil if the claims cannot move now.
func (w *world) plan(to string) (volumes []v1alpha1.Volume) {
	for _, pvc := range w.own() {
		c, disk := model.ClaimOf(pvc), w.diskOf(pvc.Name)
		if disk == "" || nodeOf(disk) == to || !w.up(nodeOf(disk)) || !w.up(to) || c.Terminating {
			return nil
		}
		pv := w.pvs.objects[c.Volume].DeepCopy()
		if pv.Annotations[names.MovedBy] != "" {
			return nil
		}
		original := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: pv.Name, UID: pv.UID, Labels: pv.Labels, Annotations: pv.Annotations}, Spec: pv.Spec}
		volumes = append(volumes, v1alpha1.Volume{Claim: c.Subject(), From: nodeOf(disk), Bytes: model.Bytes(pv.Spec.Capacity.Storage()), Original: original})
	}
	return volumes
}

// coordinate has a coordinator look at every move. The other one may be frozen in the middle of a step meanwhile.
func (w *world) coordinate() {
	if w.busy == len(w.coordinators) || (w.busy > 0 && !w.chance(3)) {
		return
	}
	m := w.coordinators[w.busy]
	w.busy++
	for _, seen := range w.moves.all() {
		w.look(m, objects{w.moves}, seen.Name)
	}
	for _, seen := range w.records() {
		w.look(m, records{w.configMaps, testDriver}, seen.Name)
	}
	for _, seen := range w.pvs.all() {
		pv, _ := client.Get(w.t.Context(), w.pvs, seen.Name)
		if pv != nil && pv.Annotations[names.MovedBy] != "" && !w.hasTry(pv.Annotations[names.MovedBy]) {
			_ = m.sweep(w.t.Context(), pv) // The next round tries again.
		}
	}
	if w.busy--; w.killed {
		w.note("kill")
		w.killed, w.coordinators[w.busy] = false, w.newMachine()
	}
}

func (w *world) look(m *machine, l ledger, name string) {
	move, _ := l.get(w.t.Context(), name)
	switch {
	case move == nil || move.Status.Phase.Waiting():
	case move.Status.Phase.Ended():
		_ = l.close(w.t.Context(), move) // The next round tries again.
	case m.advance(w.t.Context(), l, move) == nil:
		w.note("%s ended: %s %s", name, move.Status.Phase, move.Status.Message)
		outcomes[move.Status.Phase]++
	case !w.stormy && move.Status.Deadline != nil && move.Status.Deadline.Time.Before(time.Now()):
		w.fail("move %s goes on waiting past its deadline: %s", name, move.Status.Message)
	}
}

// records returns the ConfigMaps that hold a move.
func (w *world) records() []*corev1.ConfigMap {
	return slices.DeleteFunc(w.configMaps.all(), func(c *corev1.ConfigMap) bool { return c.Data[recordKey] == "" })
}

func (w *world) hasTry(name string) bool {
	return w.configMaps.objects[name] != nil || slices.ContainsFunc(w.moves.all(), func(move *v1alpha1.VolumeMove) bool { return tryName(move) == name })
}

func (w *world) openMoves() []*v1alpha1.VolumeMove {
	return slices.DeleteFunc(w.moves.all(), func(move *v1alpha1.VolumeMove) bool { return move.Status.Phase.Ended() })
}

// reached reports whether a move is in a phase.
func (w *world) reached(phase v1alpha1.Phase) bool {
	return slices.ContainsFunc(w.moves.all(), func(move *v1alpha1.VolumeMove) bool { return move.Status.Phase == phase })
}

// round has every actor take a step, in a second in all.
func (w *world) round() {
	time.Sleep(time.Second)
	for _, act := range actors {
		act(w)
	}
}
