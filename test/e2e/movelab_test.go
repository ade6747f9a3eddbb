package e2e

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/api/v1alpha1"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const (
	moveTo     = ours + "move-to"
	moveStatus = "status." + ours + "move"
	movedBy    = "status." + ours + "moved-by"
)

var (
	movable   = classNote("move", " Allowed")
	moverArgs = []string{"--mover-image=" + cluster.MoverImage, "--heartbeat-interval=3s"}
)

// A moveWorld has a coordinator that moves volumes, and nodes whose pods write all the time.
type moveWorld struct {
	*world
	leader *cluster.Sidecar
	proxy  *cluster.Proxy

	mu sync.Mutex
	// acked holds the lines that each claim's pods have written.
	acked map[string]string
}

// newMoveWorld gives args to the coordinator.
func newMoveWorld(t *testing.T, args ...string) *moveWorld {
	return withMoves(newWorld(t), args...)
}

func withMoves(plain *world, args ...string) *moveWorld {
	plain.args = []string{"--coordinator=false", "--heartbeat-interval=3s", "--retry-interval-max=2s"}
	w := &moveWorld{world: plain, acked: map[string]string{}}
	w.leader, w.proxy = w.startCoordinator(slices.Concat(moverArgs, args)...)
	w.Cleanup(func() {
		if w.Failed() {
			w.ctx = context.Background()
			for _, move := range w.volumeMoves() {
				w.Logf("VolumeMove %s is %s: %s %v", move.Name, move.Status.Phase, move.Status.Message, move.Status.Setbacks)
			}
		}
	})
	return w
}

func (w *moveWorld) node(name, size string, options ...nodeOption) *node {
	n := w.world.node(name, size, options...)
	n.awaitLabel(w.readyLabel(), true)
	w.eventually("a heartbeat with free space", func() bool { return strings.Contains(n.report(), `"free"`) })
	w.startKubelet(n)
	return n
}

func (w *moveWorld) startKubelet(n *node) {
	n.kubelet = must(w.control.StartKubelet(w.ctx, cluster.KubeletOptions{
		Node: n.name, Volumes: func() ([]driver.Volume, error) { return n.volumes(), nil }, Workload: w.write,
	}))(w.world)
	w.Cleanup(n.kubelet.Stop)
}

// write appends to each volume's log, and counts a line as acknowledged once it is written.
func (w *moveWorld) write(ctx context.Context, paths map[string]string) {
	for tick := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-tick {
		for claim, path := range paths {
			line := time.Now().Format(time.StampMicro) + "\n"
			if log, err := os.OpenFile(filepath.Join(path, "log"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600); err == nil {
				w.mu.Lock()
				if _, err := log.WriteString(line); errors.Join(err, log.Close()) == nil {
					w.acked[claim] += line
				}
				w.mu.Unlock()
			}
		}
	}
}

// application starts a StatefulSet's one pod on a node, with new claims, and returns their PVs' names.
func (w *moveWorld) application(name string, n *node, claims string, options ...func(*pvc)) (volumes []string) {
	for claim := range strings.FieldsSeq(claims) {
		volumes = append(volumes, w.bind(claim, n, options...))
	}
	spec := w.podSpec(claims)
	spec.TerminationGracePeriodSeconds = nil
	w.statefulSet(name, 1, spec)
	for claim := range strings.FieldsSeq(claims) {
		w.awaitWriting(claim, n)
	}
	return volumes
}

// pathOf returns where the data of a claim's PV is, which must be on the node.
func (w *moveWorld) pathOf(claim string, n *node) string {
	w.Helper()
	id, volumes := w.awaitBoundOn(claim, n).Spec.CSI.VolumeHandle, n.volumes()
	return volumes[slices.IndexFunc(volumes, func(v driver.Volume) bool { return v.ID == id })].Path
}

// awaitWriting waits for a new write to a claim on a node, and checks that all earlier ones are there.
func (w *moveWorld) awaitWriting(claim string, n *node) {
	w.Helper()
	read := func() (acked, stored string) {
		path := w.pathOf(claim, n)
		w.mu.Lock()
		defer w.mu.Unlock()
		log, _ := os.ReadFile(filepath.Join(path, "log"))
		return w.acked[claim], string(log)
	}
	before, _ := read()
	w.eventually("a write to "+claim, func() bool { acked, _ := read(); return acked != before })
	acked, stored := read()
	equal(w.world, "the log of "+claim, stored, acked)
}

func (w *moveWorld) ask(claim, to string) { w.editClaim(claim, note(moveTo, to)) }

func (w *moveWorld) withdraw(claim string) {
	w.editClaim(claim, func(c *pvc) { delete(c.Annotations, moveTo) })
}

func (w *moveWorld) awaitPhase(claim, phase string, parts ...string) {
	w.Helper()
	var status string
	if !w.poll(2*patience, func() bool {
		status = w.getClaim(claim).Annotations[moveStatus]
		return !slices.ContainsFunc(append(parts, `"phase":"`+phase+`"`), func(part string) bool { return !strings.Contains(status, part) })
	}) {
		w.Fatalf("the move of %s never was %s with %q, but is %s", claim, phase, parts, status)
	}
}

func (w *moveWorld) move(args ...string) string {
	w.Helper()
	out, err := w.command(append([]string{"move"}, args...)...)
	if err != nil {
		w.Fatalf("move: %v\n%s", err, out)
	}
	return out
}

// awaitTidy waits until no object of a move is left, and each node has so many volumes.
func (w *moveWorld) awaitTidy(volumes map[*node]int) {
	w.Helper()
	marked, api, total := metav1.ListOptions{LabelSelector: movedBy}, w.api.CoreV1(), 0
	w.eventually("every move to end", func() bool {
		return !slices.ContainsFunc(w.volumeMoves(), func(move v1alpha1.VolumeMove) bool { return move.Status.Phase.UnderWay() })
	})
	for n, count := range volumes {
		n.awaitVolumes(count)
		n.awaitSettled()
		total += count
	}
	awaitEqual(w.world, "the records, claims, pods and secrets of moves, and the PVs", func() []int {
		return []int{
			len(must(api.ConfigMaps(w.name).List(w.ctx, marked))(w.world).Items), len(must(api.PersistentVolumeClaims(w.name).List(w.ctx, marked))(w.world).Items),
			len(must(api.Pods(w.name).List(w.ctx, marked))(w.world).Items), len(must(api.Secrets(w.name).List(w.ctx, marked))(w.world).Items), len(w.ownPVs()),
		}
	}, []int{0, 0, 0, 0, total})
}

// protect gives a StatefulSet a budget that allows no eviction, until lift is called.
func (w *moveWorld) protect(set string) (lift func()) {
	w.apply("---\n{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: %s, namespace: WORLD}, spec: {maxUnavailable: 0, selector: {matchLabels: {app: %[1]s}}}}", set)
	return func() {
		w.check(w.api.PolicyV1().PodDisruptionBudgets(w.name).Delete(w.ctx, set, metav1.DeleteOptions{}))
	}
}

// stopBefore keeps the coordinator from recording a phase, until goOn is called.
func (w *moveWorld) stopBefore(phase string) (awaitStop, goOn func()) {
	return w.stopWrite(cluster.Writes("volumemoves", http.MethodPut), `"phase":"`+phase+`"`)
}

// stopWrite fails the coordinator's writes that have some text, until goOn is called.
func (w *moveWorld) stopWrite(writes cluster.Matcher, text string) (awaitStop, goOn func()) {
	var stopped atomic.Bool
	hasText := func(r *http.Request) bool {
		if !writes(r) {
			return false
		}
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		return bytes.Contains(body, []byte(text))
	}
	goOn = w.proxy.Intercept(hasText, func(rw http.ResponseWriter, _ *http.Request, _ http.Handler) {
		stopped.Store(true)
		rw.WriteHeader(http.StatusBadGateway)
	})
	return func() { w.eventually("a write with "+text, stopped.Load) }, goOn
}

func (w *moveWorld) volumeMoves() []v1alpha1.VolumeMove {
	client := must(v1alpha1.NewClient(w.control.Config, must(rest.HTTPClientFor(w.control.Config))(w.world)))(w.world)
	return must(client(w.name).List(w.ctx, metav1.ListOptions{}))(w.world).Items
}

// createMove takes the spec's fields in YAML.
func (w *moveWorld) createMove(name, spec string) {
	w.Helper()
	w.apply("---\n{apiVersion: csi-node-provisioner.io/v1alpha1, kind: VolumeMove, metadata: {name: %s, namespace: WORLD}, spec: {%s}}", name, spec)
}

// awaitEnd returns a move's condition once it has ended.
func (w *moveWorld) awaitEnd(name string) (succeeded metav1.Condition) {
	w.Helper()
	w.eventually("move "+name+" to end", func() bool {
		return slices.ContainsFunc(w.volumeMoves(), func(move v1alpha1.VolumeMove) bool {
			ended := move.Name == name && move.Status.Phase.Ended()
			if ended {
				succeeded = move.Status.Conditions[0]
			}
			return ended
		})
	})
	return succeeded
}

func (w *moveWorld) podUID(name string) types.UID {
	return must(w.api.CoreV1().Pods(w.name).Get(w.ctx, name, metav1.GetOptions{}))(w.world).UID
}
