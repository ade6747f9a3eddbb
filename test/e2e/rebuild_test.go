package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	waitingForOld = "WaitingForOldVolume"
	giveData      = "To give the claim that data"
)

// ownPVs returns the PVs of the world's driver.
func (w *world) ownPVs() []pv {
	all := must(w.api.CoreV1().PersistentVolumes().List(w.ctx, metav1.ListOptions{}))(w).Items
	return slices.DeleteFunc(all, func(v pv) bool { return v.Spec.CSI == nil || v.Spec.CSI.Driver != w.driver })
}

// forget stops the nodes, and removes them and every claim and PV, as if the cluster were new.
func (w *world) forget(nodes ...*node) {
	w.Helper()
	began := time.Now().Unix()
	for _, n := range nodes {
		n.powerOff()
		n.remove()
	}
	for _, c := range must(w.api.CoreV1().PersistentVolumeClaims(w.name).List(w.ctx, metav1.ListOptions{}))(w).Items {
		w.deleteClaim(c.Name)
	}
	for _, volume := range w.ownPVs() {
		w.forcePV(volume.Name)
	}
	for _, n := range nodes {
		w.eventually("the heartbeat to go", func() bool { return n.report() == "" })
	}
	w.eventually("a later second, by which the new Nodes are known to be younger", func() bool { return time.Now().Unix() > began })
}

// rebuild leaves the nodes with their disks and state directories, in a cluster that knows nothing of them.
func (w *world) rebuild(nodes ...*node) {
	w.Helper()
	w.forget(nodes...)
	for _, n := range nodes {
		n.rejoin()
	}
	for _, n := range nodes {
		n.boot()
	}
}

// boot starts a node again after powerOff.
func (n *node) boot() {
	n.w.Helper()
	n.serve()
	n.restartSidecar()
	n.awaitLabel(n.w.readyLabel(), true)
	n.w.eventually("a heartbeat", func() bool { return n.report() != "" })
}

// filled makes a claim on a node, with data that the node remembers.
func (w *world) filled(claim string, n *node, data string, options ...func(*pvc)) (volume string) {
	w.Helper()
	volume = w.bind(claim, n, options...)
	n.write(volume, data)
	n.awaitRemembered(volume)
	return volume
}

// abandon deletes a claim and then its retained PV, as an owner does who has no more use for the data.
func (w *world) abandon(claim string, n *node) {
	w.Helper()
	volume := w.getClaim(claim).Spec.VolumeName
	w.deleteClaim(claim)
	w.eventually("the node to see the PV released", func() bool { return strings.Contains(n.recordOf(volume), "releasedOn") })
	w.deletePV(volume)
}

func TestClaimsAppliedBeforeAdoptionWaitForTheirData(t *testing.T) {
	w := newWorld(t)
	w.class(allowing(w.readyLabel()))
	now := inClass(w.namedClass(w.name+"-now", immediate))
	a, b := w.node("a", "100Gi"), w.node("b", "10Gi", follower, flags("--enable-resize"))
	data, grown := w.filled("data", b, "ledger"), w.filled("grown", b, "index", now)
	unwanted := w.filled("unwanted", b, "junk", now)
	w.rebuild(b)

	w.claim("data", "1Gi")
	w.claim("scratch", "1Gi")
	w.pod("db", "data scratch", prefers(a))
	w.claim("grown", "2Gi", now)
	w.claim("unwanted", "1Gi", now)
	w.bind("new", a)
	advice := w.awaitEvent("data", waitingForOld, "adopt node/"+b.name, "start-afresh")
	w.awaitExplained("pod/db", waitingForOld, b.name)

	w.follow(w.awaitEvent("unwanted", waitingForOld), "To start afresh with an empty volume")
	equal(w, "a claim that starts afresh has the old volume", w.awaitBound("unwanted").Name == unwanted, false)
	equal(w, "volumes made", len(a.creates()), 2)

	w.follow(advice, giveData)
	w.awaitPodOn("db", b)
	equal(w, "the PVs", []string{w.awaitBound("data").Name, w.awaitBound("grown").Name}, []string{data, grown})
	equal(w, "the data", []string{b.read(data), b.read(grown), b.read(unwanted)}, []string{"ledger", "index", "junk"})
	w.awaitSize("grown", "2Gi")
}

func TestClaimWaitsForANodeThatIsSlowToStartAfterARebuild(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class(immediate)
	w.startCoordinator()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.filled("other", a, "index")
	data := w.filled("data", b, "ledger")
	w.forget(a, b)
	a.rejoin()
	b.rejoin()
	a.boot()

	w.claim("data", "1Gi")
	w.awaitEvent("data", waitingForOld, "the sidecar on node "+b.name)
	b.boot()
	w.follow(w.awaitEvent("data", waitingForOld, "adopt node/"+b.name), giveData)
	equal(w, "the PV", w.awaitBound("data").Name, data)
}

func TestAbandonedVolumeIsNeverTakenForTheCurrentOne(t *testing.T) {
	t.Parallel()
	for name, reversed := range map[string]bool{"adopted first": false, "adopted last": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "--coordinator=false")
			w.class(retained)
			w.startCoordinator()
			a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
			abandoned := w.filled("data", a, "abandoned")
			w.abandon("data", a)
			current := w.filled("data", b, "current")
			equal(w, "times that the claim waited in the same cluster", len(w.events("data", waitingForOld)), 0)
			w.rebuild(a, b)

			w.claim("data", "1Gi")
			order := []*node{a, b}
			if reversed {
				slices.Reverse(order)
			}
			for _, n := range order {
				w.adopt(n, "--yes")
			}
			equal(w, "the claim's PV", w.awaitBound("data").Name, current)
			awaitEqual(w, "the abandoned PV's phase", func() corev1.PersistentVolumePhase { return w.getPV(abandoned).Status.Phase }, corev1.VolumeReleased)
			equal(w, "the abandoned data", a.read(abandoned), "abandoned")
		})
	}
}

func TestAdminChoosesBetweenTwoVolumesThatWereBothInUse(t *testing.T) {
	w := newWorld(t, "--coordinator=false")
	w.class(retained)
	w.startCoordinator()
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	first := w.filled("data", a, "first")
	a.sidecar.Kill() // So it never learns that the claim was deleted.
	w.deleteClaim("data")
	second := w.filled("data", b, "second")
	w.rebuild(a, b)

	w.claim("data", "1Gi")
	w.refusedAdoption(a, "a volume on node "+b.name, "--choose")
	w.refusedAdoption(b, "a volume on node "+a.name, "--choose")
	w.adopt(b, "--yes", "--choose", " PV/"+strings.ToUpper(second))
	equal(w, "the claim's PV", w.awaitBound("data").Name, second)
	equal(w, "the other data", a.read(first), "first")
}

func TestPVFromABackupDeletesNothingWithoutTheStateDirectory(t *testing.T) {
	w := newWorld(t)
	w.class()
	w.node("other", "10Gi")
	a := w.node("a", "10Gi", follower)
	wanted, unwanted := w.filled("wanted", a, "ledger"), w.filled("unwanted", a, "junk")
	backup := w.ownPVs()
	w.forget(a)
	w.check(os.RemoveAll(a.journalDir()))
	a.rejoin()
	a.boot()

	for _, saved := range backup {
		saved.ResourceVersion, saved.UID, saved.ManagedFields, saved.Status = "", "", nil, corev1.PersistentVolumeStatus{}
		must(w.api.CoreV1().PersistentVolumes().Create(w.ctx, &saved, metav1.CreateOptions{FieldManager: "kubectl-client-side-apply"}))(w)
	}
	w.awaitEvent(wanted, "VolumeFailedDelete", "restored from a backup")
	refusal := w.awaitEvent(unwanted, "VolumeFailedDelete", "restored from a backup")
	w.awaitExplained("pv/"+wanted, "DeleteFailed", "restored from a backup")
	equal(w, "deletes", len(a.deletes()), 0)

	w.claim("wanted", "1Gi", on(a))
	w.follow(w.awaitEvent("wanted", waitingForOld, wanted), giveData)
	equal(w, "the data", a.read(w.awaitBound("wanted").Name), "ledger")
	w.follow(refusal, "To delete the data")
	w.awaitNoPV(unwanted)
	a.awaitVolumes(1)
}

func TestAdoptionGivesANodeNoSecretThatItsClassDoesNot(t *testing.T) {
	w := newWorld(t)
	w.class(parameters(map[string]string{"csi.storage.k8s.io/node-publish-secret-name": "login", "csi.storage.k8s.io/node-publish-secret-namespace": "shop"}))
	w.node("other", "10Gi")
	a := w.node("a", "10Gi", follower)
	honest, greedy, foreign := w.filled("honest", a, "x"), w.filled("greedy", a, "x"), w.filled("foreign", a, "x")
	w.forget(a)
	a.setRecord(greedy, strings.Replace(a.recordOf(greedy), `"shop"`, `"kube-system"`, 1))
	a.setRecord(foreign, strings.Replace(a.recordOf(foreign), `"driver":"`+w.driver, `"driver":"other.example.com`, 1))
	a.rejoin()
	a.boot()

	out, err := w.command("adopt", "node/"+a.name, "--yes")
	equal(w, "the command fails", err != nil, true)
	w.contains(out, "refers to Secret shop/login", "Secret kube-system/login, which its class does not name", "is not a PV of driver "+w.driver)
	equal(w, "the PVs that exist", []bool{w.getPV(honest) != nil, w.getPV(greedy) != nil, w.getPV(foreign) != nil}, []bool{true, false, false})
}

func TestOneNodesPVCannotHaveAnothersVolumeDeleted(t *testing.T) {
	w := newWorld(t)
	w.class(retained)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	victim := w.getPV(w.filled("data", b, "ledger"))
	w.abandon("data", b)

	forged := &pv{Spec: victim.Spec, ObjectMeta: metav1.ObjectMeta{Name: "forged-" + w.name, Finalizers: []string{volumeFinalizer}, Annotations: map[string]string{
		"pv.kubernetes.io/provisioned-by": w.driver, "status." + ours + "stands-for": victim.Name,
	}}}
	forged.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	forged.Spec.CSI.VolumeAttributes["storage.kubernetes.io/csiProvisionerIdentity"] = "1700000000000-42-" + w.driver + "-" + a.name
	must(w.api.CoreV1().PersistentVolumes().Create(w.ctx, forged, metav1.CreateOptions{FieldManager: "csi-node-provisioner"}))(w)

	w.awaitEvent(forged.Name, "VolumeFailedDelete", "node "+a.name+" wrote this PV")
	equal(w, "the data", b.read(victim.Name), "ledger")
	b.awaitRemembered(victim.Name)
}
