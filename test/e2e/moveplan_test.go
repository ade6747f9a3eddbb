package e2e

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// randomPod has some of the rules that the scheduler requires.
func (w *world) randomPod(dice *rand.Rand, name, claim string) *corev1.Pod {
	app := func() map[string]string { return map[string]string{"app": []string{"x", "y"}[dice.IntN(2)]} }
	key := func() string { return []string{corev1.LabelHostname, w.driver + "/zone"}[dice.IntN(2)] }
	term := func() []corev1.PodAffinityTerm {
		return []corev1.PodAffinityTerm{{TopologyKey: key(), LabelSelector: &metav1.LabelSelector{MatchLabels: app()}}}
	}
	spec := w.podSpec(claim, cpus(fmt.Sprint(dice.IntN(8))))
	spec.Affinity = &corev1.Affinity{}
	if dice.IntN(4) == 0 {
		spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: 80, HostPort: 80}}
	}
	if dice.IntN(6) == 0 {
		spec.Affinity.PodAntiAffinity = &corev1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: term()}
	}
	if dice.IntN(4) == 0 {
		spec.Affinity.PodAffinity = &corev1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: term()}
	}
	if dice.IntN(2) == 0 {
		spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{
			TopologyKey: key(), MaxSkew: 1, WhenUnsatisfiable: corev1.DoNotSchedule, LabelSelector: &metav1.LabelSelector{MatchLabels: app()},
		}}
	}
	if dice.IntN(3) > 0 {
		spec.Tolerations = []corev1.Toleration{{Key: "special", Operator: corev1.TolerationOpExists}}
	}
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: app()}, Spec: spec}
}

func TestSchedulerPlacesWhateverAPlanAccepts(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	zone := func(name string) nodeOption { return labelled(w.driver+"/zone", name) }
	nodes := []*node{w.node("a", "10Gi", zone("east")), w.node("b", "10Gi", zone("east")), w.node("c", "10Gi", zone("west"), tainted("special"))}
	for _, n := range nodes {
		n.kubelet.Stop()
		w.bind(n.name, n)
	}
	pods := w.api.CoreV1().Pods(w.name)
	create := func(pod corev1.Pod, node string) {
		pod.Spec.NodeName = node
		must(pods.Create(w.ctx, &pod, metav1.CreateOptions{}))(w.world)
	}

	const seeds = 30
	accepted := 0
	for seed := range uint64(seeds) {
		dice := rand.New(rand.NewPCG(seed, 0))
		for i := range dice.IntN(5) {
			create(*w.randomPod(dice, fmt.Sprint("other", i), ""), nodes[dice.IntN(3)].name)
		}
		from, to, name := nodes[0], nodes[1+dice.IntN(2)], fmt.Sprint("seed", seed)
		pod := w.randomPod(dice, name, from.name)
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "example.com/v1", Kind: "App", Name: name, UID: "app", Controller: new(true)}}
		create(*pod, from.name)
		// Now nothing shows that its author, and not the scheduler, chose that node.
		must(pods.Patch(w.ctx, name, types.MergePatchType, []byte(`{"metadata": {"managedFields": [{}]}}`), metav1.PatchOptions{}))(w.world)

		if out, _ := w.command("move", "pvc/"+from.name, "--to", to.name, "--dry-run"); strings.Contains(out, "Planned") {
			accepted++
			w.deletePod(name)
			pod.Spec.Volumes[0].PersistentVolumeClaim.ClaimName = to.name // As if it had moved.
			create(*pod, "")
			w.awaitPodOn(name, to)
		}
		w.check(pods.DeleteCollection(w.ctx, *metav1.NewDeleteOptions(0), metav1.ListOptions{}))
	}
	if accepted < seeds/6 || accepted == seeds {
		t.Errorf("%d of %d plans were accepted, which shows little", accepted, seeds)
	}
}

func TestMovesOfANodeArePlannedTogether(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.pod("resident", "", cpus("6"), bypassing(b))
	for _, name := range []string{"first", "second"} {
		w.bind(name, a)
		w.statefulSet(name, 1, w.podSpec(name, cpus("7")))
		w.awaitWriting(name, a)
	}
	w.createMove("first", "namespace: WORLD, claims: [first]")
	w.createMove("second", "namespace: WORLD, claims: [second]")
	w.contains(w.awaitEnd("second").Message, "cpu")
	w.awaitWriting("second", a)
	equal(w.world, "the first move", w.awaitEnd("first").Reason, "Done")
	w.awaitWriting("first", b)
}

func TestMoveKeepsToANodesLimitOfVolumes(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	// An entry cannot be changed, so it is taken out and put back.
	csiNodes := w.api.StorageV1().CSINodes()
	csiNode := must(csiNodes.Get(w.ctx, b.name, metav1.GetOptions{}))(w.world)
	entries := csiNode.Spec.Drivers
	csiNode.Spec.Drivers = nil
	csiNode = must(csiNodes.Update(w.ctx, csiNode, metav1.UpdateOptions{}))(w.world)
	entries[0].Allocatable = &storagev1.VolumeNodeResources{Count: new(int32(1))}
	csiNode.Spec.Drivers = entries
	must(csiNodes.Update(w.ctx, csiNode, metav1.UpdateOptions{}))(w.world)
	w.application("first", a, "first")
	w.application("second", a, "second")

	w.createMove("first", "namespace: WORLD, claims: [first]")
	equal(w.world, "the first move", w.awaitEnd("first").Reason, "Done")
	w.awaitWriting("first", b)
	w.createMove("second", "namespace: WORLD, claims: [second]")
	w.contains(w.awaitEnd("second").Message, "the driver allows 1 volumes")
	w.awaitWriting("second", a)
}

func TestClaimsOfAPodThatIsGoneForNowStayTogether(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b, _ := w.node("a", "10Gi"), w.node("b", "10Gi"), w.node("c", "9500Mi")
	w.bind("data-db-0", a)
	w.bind("logs-db-0", a)
	w.statefulSet("db", 0, w.podSpec(""), w.newClaim("data", "1Gi"), w.newClaim("logs", "1Gi"))
	w.move("node/" + a.name)
	w.awaitTidy(map[*node]int{a: 0, b: 2})
}

func TestImmediateEphemeralVolumeFollowsAMove(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	now := w.namedClass(w.name+"-now", immediate)
	a, b, roomiest := w.node("a", "10Gi"), w.node("b", "10Gi"), w.node("c", "100Gi")
	w.bind("data", a)
	spec := w.podSpec("data")
	scratch := &corev1.PersistentVolumeClaimTemplate{Spec: w.newClaim("", "1Gi", inClass(now)).Spec}
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: "scratch", VolumeSource: corev1.VolumeSource{
		Ephemeral: &corev1.EphemeralVolumeSource{VolumeClaimTemplate: scratch},
	}})
	w.statefulSet("db", 1, spec)
	w.awaitWriting("data", a)

	w.move("pvc/data", "--to", b.name)
	w.awaitWriting("data", b)
	w.awaitTidy(map[*node]int{a: 0, b: 2, roomiest: 0})
}

func TestMoveWaitsForAPodWhoseJobWouldFail(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b := w.node("a", "10Gi"), w.node("b", "10Gi")
	w.bind("data", a)
	w.apply(`---
{apiVersion: batch/v1, kind: Job, metadata: {name: once, namespace: WORLD}, spec: {
  backoffLimit: 0, template: {spec: {restartPolicy: Never, containers: [{name: main, image: none}]}}}}`)
	job := must(w.api.BatchV1().Jobs(w.name).Get(w.ctx, "once", metav1.GetOptions{}))(w.world)
	owner := metav1.OwnerReference{APIVersion: "batch/v1", Kind: "Job", Name: job.Name, UID: job.UID, Controller: new(true)}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "once", OwnerReferences: []metav1.OwnerReference{owner}}, Spec: w.podSpec("data")}
	must(w.api.CoreV1().Pods(w.name).Create(w.ctx, pod, metav1.CreateOptions{}))(w.world)
	w.awaitWriting("data", a)

	w.ask("data", "*")
	w.awaitEvent("data", "MoveWaiting", "its Job would fail")
	w.awaitWriting("data", a)
	w.deletePod("once")
	w.awaitPhase("data", "Done")
	w.awaitBoundOn("data", b)
}

func TestDataThatHasOutgrownItsClaimGoesWhereItFits(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	noQuotas := configured(func(c *driver.Config) { c.NoQuotas = true })
	a, b := w.node("a", "100Mi", noQuotas), w.node("b", "5Mi", noQuotas)
	w.claim("data", "1Mi", on(a))
	a.write(w.awaitBound("data").Name, strings.Repeat("x", 8<<20))
	out, _ := w.command("move", "pvc/data", "--to", b.name)
	w.contains(out, "Failed", "holds 8", "has room for")
	w.awaitTidy(map[*node]int{a: 1, b: 0})

	c := w.node("c", "100Mi", noQuotas)
	w.move("pvc/data")
	w.awaitTidy(map[*node]int{a: 0, b: 0, c: 1})
}

func TestMovesUnderDriversDepartures(t *testing.T) {
	t.Parallel()
	for name, departure := range map[string]func(*driver.Config){
		"every volume has its disk's size": func(c *driver.Config) { c.WholeDisk, c.NamesAsIDs = true, true },
		"IDs come from claims' names":      func(c *driver.Config) { c.IDsFromClaims = true },
		"any ID is confirmed":              func(c *driver.Config) { c.ConfirmAnyID = true },
	} {
		t.Run(name, func(t *testing.T) {
			w := newMoveWorld(t)
			w.class(movable)
			options := []nodeOption{configured(departure), flags("--extra-create-metadata")}
			a, b := w.node("a", "10Gi", options...), w.node("b", "5Gi", options...)
			w.application("db", a, "data")
			w.move("pvc/data")
			w.awaitWriting("data", b)
			w.awaitTidy(map[*node]int{a: 0, b: 1})
		})
	}
}

func TestSecondCloneGoesToANodeThatHasRoom(t *testing.T) {
	w := newMoveWorld(t)
	w.class(movable)
	a, b, c := w.node("a", "10Gi", tainted("source")), w.node("b", "1500Mi"), w.node("c", "10Gi")
	w.filled("golden", a, "image")
	for _, name := range []string{"first", "second"} {
		w.claim(name, "1Gi", cloneOf("golden"))
		w.pod(name, name, prefers(b))
	}
	equal(w.world, "the pods' nodes", w.awaitScheduled("first", "second"), []string{b.name, c.name})
}
