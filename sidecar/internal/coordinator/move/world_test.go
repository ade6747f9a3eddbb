package move

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/coordinator/transfer"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/placement"
)

const (
	ownNamespace = "storage"
	testDriver   = "disk.example.com"
	// torn is the content of a disk whose copy is not of any one moment.
	torn = -1
)

var nodeNames = []string{"a", "b", "c"}

// A world is one workload on three nodes, with Kubernetes and the sidecars reduced to what bears on a move.
type world struct {
	t       *testing.T
	dice    *rand.Rand
	version int
	story   []string

	moves      *memory[v1alpha1.VolumeMove, *v1alpha1.VolumeMove]
	configMaps *memory[corev1.ConfigMap, *corev1.ConfigMap]
	pvs        *memory[corev1.PersistentVolume, *corev1.PersistentVolume]
	claims     *memory[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim]
	pods       *memory[corev1.Pod, *corev1.Pod]
	secrets    *memory[corev1.Secret, *corev1.Secret]

	// disks holds the number of the last write on each volume, by its ID. acked is that of each claim's last write.
	disks, acked map[string]int
	// mounts are the volumes that the workload's running pod has, by claim.
	mounts map[string]string
	// lastNode is where a scheduler that is behind would send the pod.
	lastNode     string
	policy       corev1.PersistentVolumeReclaimPolicy
	nodes        map[string]placement.NodeState
	heard        map[string]time.Time
	budgetBlocks bool
	maxDowntime  time.Duration
	// teams holds the label that each claim's owner last gave its PV.
	teams map[string]string
	// served holds the new volumes that a workload has had, and the names of their own PVs, as their nodes remember them.
	served map[string]string
	// ownPVs names the PV that each volume was made for.
	ownPVs map[string]string
	// No workload runs once etcd has been restored, and hung movers copy nothing.
	restored, hung bool
	// linger is the mean number of steps that the workload takes to stop.
	linger int

	// stormy worlds have faults. busy counts the coordinators that are in the middle of a step.
	stormy       bool
	busy         int
	killed       bool
	late         []func()
	coordinators [2]*machine
}

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{
		t: t, dice: rand.New(rand.NewPCG(seed, 0)), disks: map[string]int{}, acked: map[string]int{}, lastNode: "a",
		nodes: map[string]placement.NodeState{}, heard: map[string]time.Time{}, policy: corev1.PersistentVolumeReclaimDelete,
		teams: map[string]string{}, served: map[string]string{}, ownPVs: map[string]string{},
	}
	w.linger = 2 + 10*w.dice.IntN(2)
	w.maxDowntime = 20 * time.Second * time.Duration(w.dice.IntN(2))
	w.moves = newMemory[v1alpha1.VolumeMove](w, nil)
	w.configMaps = newMemory[corev1.ConfigMap](w, nil)
	w.secrets = newMemory[corev1.Secret](w, nil)
	w.pvs = newMemory(w, func(pv *corev1.PersistentVolume, _ metav1.DeleteOptions) bool {
		return pv.Status.Phase == corev1.VolumeBound
	})
	w.claims = newMemory(w, func(c *corev1.PersistentVolumeClaim, _ metav1.DeleteOptions) bool {
		return slices.ContainsFunc(w.pods.all(), func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" && model.Mounts(pod, c.Name) })
	})
	w.pods = newMemory(w, func(pod *corev1.Pod, o metav1.DeleteOptions) bool {
		return pod.Spec.NodeName != "" && o.GracePeriodSeconds == nil && !in(pod, corev1.PodSucceeded) && !in(pod, corev1.PodFailed)
	})
	for _, node := range nodeNames {
		w.nodes[node] = placement.Serving
	}
	if w.chance(4) {
		w.policy = corev1.PersistentVolumeReclaimRetain
	}
	for _, name := range []string{"data", "logs"}[:1+w.dice.IntN(2)] {
		claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, Annotations: map[string]string{}}}
		claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
		w.claims.put(claim)
		pv := w.provision(claim, "a", "pvc-"+name)
		pv.Spec.PersistentVolumeReclaimPolicy, w.disks[pv.Spec.CSI.VolumeHandle], w.acked[name] = w.policy, 1, 1
	}
	w.coordinators = [2]*machine{w.newMachine(), w.newMachine()}
	w.bindVolumes()
	w.bindClaims()
	return w
}

func (w *world) newMachine() *machine {
	return &machine{
		cluster: w, namespace: ownNamespace, driver: testDriver, grace: 30 * time.Second,
		pvs: w.pvs, staging: w.claims, configMaps: w.configMaps,
		copier: &transfer.Movers{Pods: podMemory{w.pods}, Secrets: w.secrets, ConfigMaps: w.configMaps, Log: w.moverLog},
	}
}

func in(pod *corev1.Pod, phase corev1.PodPhase) bool { return pod != nil && pod.Status.Phase == phase }

func (w *world) chance(oneIn int) bool { return w.dice.IntN(oneIn) == 0 }

func (w *world) note(format string, args ...any) {
	w.story = append(w.story, fmt.Sprintf(format, args...))
}

func (w *world) fail(format string, args ...any) {
	w.t.Fatalf("%s\nafter: %s", fmt.Sprintf(format, args...), strings.Join(w.story[max(len(w.story)-120, 0):], "; "))
}

var errLost = errors.New("the connection was lost")

// read lets the world go on before a call, which may then fail.
func (w *world) read() error {
	if w.stormy && !w.killed {
		for w.chance(6) {
			w.stir()
		}
		w.killed = w.chance(300)
	}
	if w.killed {
		return errLost
	}
	return nil
}

// write may also lose its reply, or land long after its caller has given up.
func (w *world) write(what string, do func() error) error {
	if err := w.read(); err != nil {
		return err
	}
	land := func() error {
		defer w.check()
		w.note("%s", what)
		return do()
	}
	switch {
	case w.stormy && w.chance(25):
		w.late = append(w.late, func() { w.note("late"); _ = land() })
		return errLost
	case w.stormy && w.chance(25):
		w.killed = w.chance(2)
		return errors.Join(errLost, errors.New(fmt.Sprint(land())))
	}
	return land()
}

// own returns the workload's claims that exist.
func (w *world) own() []*corev1.PersistentVolumeClaim {
	return slices.DeleteFunc(w.claims.all(), func(c *corev1.PersistentVolumeClaim) bool { return w.acked[c.Name] == 0 })
}

func nodeOf(disk string) string { return disk[:1] }

func (w *world) up(node string) bool { return w.nodes[node] == placement.Serving }

// What follows is the machine's cluster.

func (w *world) PVC(ctx context.Context, ref *corev1.ObjectReference) (*corev1.PersistentVolumeClaim, error) {
	return client.Get(ctx, w.claims, ref.Name)
}

func (w *world) Annotate(_ context.Context, ref *corev1.ObjectReference, annotations client.Fields) error {
	return w.write("annotate "+ref.Name, func() error {
		if claim := w.claims.objects[ref.Name]; claim != nil {
			for key, value := range annotations {
				claim.Annotations[key], _ = value.(string)
			}
			w.claims.put(claim)
		}
		return nil
	})
}

func (w *world) EditStatus(_ context.Context, ref *corev1.ObjectReference, edit func(*corev1.PersistentVolumeClaim)) error {
	return w.write("edit the status of "+ref.Name, func() error {
		if claim := w.claims.objects[ref.Name]; claim != nil {
			edit(claim)
			w.claims.put(claim)
		}
		return nil
	})
}

func (w *world) listPods(match func(*corev1.Pod) bool) (pods []*corev1.Pod, err error) {
	if err := w.read(); err != nil {
		return nil, err
	}
	for _, pod := range w.pods.all() {
		if match(pod) {
			pods = append(pods, pod.DeepCopy())
		}
	}
	return pods, nil
}

func (w *world) Users(_ context.Context, v *v1alpha1.Volume) ([]*corev1.Pod, error) {
	return w.listPods(func(pod *corev1.Pod) bool { return pod.Spec.NodeName == v.From && model.Mounts(pod, v.Claim.Name) })
}

func (w *world) Successors(_ context.Context, _ *corev1.ObjectReference, node string) (ready int, unready string, err error) {
	pod := w.pods.objects["db"]
	switch {
	case pod == nil:
		return 0, "", nil
	case in(pod, corev1.PodRunning) && pod.Spec.NodeName == node:
		return 1, "", nil
	}
	return 0, pod.Name, nil
}

func (w *world) Evict(_ context.Context, sent *corev1.Pod, dryRun bool) error {
	return w.write("evict", func() error {
		switch pod := w.pods.objects[sent.Name]; {
		case pod == nil || pod.UID != sent.UID:
		case w.budgetBlocks && in(pod, corev1.PodRunning):
			return apierrors.NewTooManyRequests("the budget does not allow it", 0)
		case !dryRun:
			w.pods.drop(pod, metav1.DeleteOptions{})
		}
		return nil
	})
}

func (*world) WhyNotEvict(context.Context, *corev1.Pod) (string, error) { return "", nil }

func (*world) Obstacle(context.Context, string, []v1alpha1.Volume) (string, error) { return "", nil }

func (*world) SourceNode(context.Context, *model.Claim) string { return "" }

func (w *world) Node(name string) nodeStatus {
	status := nodeStatus{state: w.nodes[name], heard: w.heard[name]}
	for disk, pv := range w.served {
		if nodeOf(disk) == name {
			status.InService = append(status.InService, pv)
		}
	}
	return status
}

func (w *world) Class(string) *model.Class { return &model.Class{MaxDowntime: w.maxDowntime} }
