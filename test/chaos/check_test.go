package chaos

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// A problem is a broken promise. claim is nil if it concerns none.
type problem struct {
	claim *claim
	text  string
}

// converge waits until every promise holds.
func (w *world) converge(when string) {
	ticker, start := time.NewTicker(2*tick), time.Now()
	defer ticker.Stop()
	for ; ; <-ticker.C {
		w.tend()
		w.administer()
		problems := w.inspect()
		if len(problems) == 0 {
			w.note("converged %s", when)
			w.slowest = max(w.slowest, time.Since(start))
			return
		}
		if time.Since(start) > *patience {
			w.fail(when, problems)
		}
	}
}

// An inspection is one look at the API and the disks.
type inspection struct {
	*world
	pvcs     map[string]*corev1.PersistentVolumeClaim
	pvs      map[string]*corev1.PersistentVolume
	disks    map[*node][]driver.Volume
	problems []problem
}

func (w *world) inspect() []problem {
	in := &inspection{world: w, pvcs: w.listClaims(), pvs: w.listPVs(), disks: map[*node][]driver.Volume{}}
	for _, n := range w.nodes {
		in.disks[n] = w.volumesOn(n)
		in.checkVolumes(n)
		in.checkRecords(n)
		in.checkProcess(n)
	}
	for _, c := range w.claims {
		in.checkClaim(c)
		in.checkPV(c)
		in.checkBytes(c)
	}
	in.checkPods()
	in.checkMoves()
	if w.drain != nil {
		in.report(nil, "the drain of %s has not ended", w.drain.name)
	}
	if len(in.problems) == 0 {
		in.checkExplanations()
	}
	return in.problems
}

// checkPods wants every pod on a node, unless one of its claims rules that out.
func (in *inspection) checkPods() {
	var unscheduled *corev1.PodList
	in.insist("list pods", func(ctx context.Context) (err error) {
		unscheduled, err = in.api.Pods(in.name).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName="})
		return err
	})
	for _, l := range in.workloads {
		waiting := slices.ContainsFunc(unscheduled.Items, func(pod corev1.Pod) bool { return pod.Name == l.pod })
		if waiting && in.satisfiable(l.claims[0]) && !in.split(l) {
			in.report(l.claims[0], "has a pod that could be placed, and is not")
		}
	}
}

// split workloads have volumes on several nodes. That takes a node that dies between two of their PVs.
func (in *inspection) split(l workload) bool {
	homes := sets.New[*node]()
	for _, c := range l.claims {
		if pv := in.pvs[c.volume]; pv != nil {
			homes.Insert(in.homes(pv)...)
		}
	}
	return homes.Len() > 1
}

func (in *inspection) report(c *claim, format string, args ...any) {
	in.problems = append(in.problems, problem{c, fmt.Sprintf(format, args...)})
}

func (in *inspection) checkClaim(c *claim) {
	switch pvc := in.pvcs[c.name]; {
	case c.deleted:
		if pvc != nil && !in.awaitedByClone(c) {
			in.report(c, "was deleted, but is held by %v", pvc.Finalizers)
		}
	case pvc == nil || pvc.DeletionTimestamp != nil:
		if !in.forfeit(c) {
			in.report(c, "was removed, but neither by its owner nor with its node")
		}
	case pvc.Status.Phase != corev1.ClaimBound:
		if in.satisfiable(c) {
			in.report(c, "is %s", pvc.Status.Phase)
		}
	case in.pvs[c.volume] == nil:
		in.report(c, "is bound, but has no PV")
	case in.stranded(c):
	case len(c.written) == 0:
		in.report(c, "is bound, but could not be written to")
	case c.attributes != "" && (pvc.Status.ModifyVolumeStatus != nil || ptr.Deref(pvc.Status.CurrentVolumeAttributesClassName, "") != in.name+"-"+c.attributes):
		in.report(c, "has not become %s: %+v", c.attributes, pvc.Status)
	case in.config.NodeExpansionRequired && pvc.Status.AllocatedResourceStatuses["storage"] == corev1.PersistentVolumeClaimNodeResizePending:
	case !cluster.AtLeast("1.32") && awaitsKubelet(pvc):
	case pvc.Status.Capacity.Storage().Value() < c.bytes:
		in.report(c, "has not grown to %d bytes", c.bytes)
	}
}

func (in *inspection) checkPV(c *claim) {
	pv, pvc := in.pvs[c.volume], in.pvcs[c.name]
	switch {
	case pv == nil:
		if c.class.retain && len(c.written) > 0 {
			in.report(c, "has lost its retained PV")
		}
	case slices.ContainsFunc(in.nodes, func(n *node) bool { return n.displaces(pv) }):
		in.report(c, "has a PV that was not adopted")
	case in.stranded(c):
		if c.class.expendable && pv.Spec.NodeAffinity != nil && !in.awaitedByClone(c) {
			in.report(c, "still has a PV on the lost node")
		}
	case pvc == nil && !c.class.retain:
		in.report(c, "is gone, but its PV is not")
	case pvc == nil && c.class.everyNode: // Nodes do not copy a released volume.
	default:
		for _, n := range in.homes(pv) {
			if v, found := find(in.disks[n], pv); !found {
				in.report(c, "has a PV, but no volume on %s", n.name)
			} else if c.attributes != "" && !c.deleted && v.MutableParameters["iops"] != c.attributes {
				in.report(c, "has a volume on %s that is not %s", n.name, c.attributes)
			} else if v.Bytes < pv.Spec.Capacity.Storage().Value() && !in.config.NodeExpansionRequired && !in.config.WholeDisk {
				in.report(c, "has a PV that is larger than its volume on %s", n.name)
			}
		}
	}
}

func (in *inspection) checkBytes(c *claim) {
	for n := range c.written {
		if n == in.lost || (c.deleted && !c.class.retain) {
			continue
		}
		if err := c.intact(n); err != nil {
			in.report(c, "%v", err)
		}
	}
}

func (in *inspection) checkVolumes(n *node) {
	for _, v := range in.disks[n] {
		c, pv := in.claimOf(v.Name), in.pvs[v.Name]
		switch {
		case slices.ContainsFunc(slices.Collect(maps.Values(in.pvs)), func(pv *corev1.PersistentVolume) bool {
			return pv.Spec.CSI.VolumeHandle == v.ID && slices.Contains(in.homes(pv), n)
		}):
		case in.waiting(c):
		// A renamed node has no heartbeat to show that its records are current.
		case pv == nil && c != nil && c.deleted && (c.class.retain || len(n.formerNames) > 0) && saidKept(n, v.Name):
		default:
			in.report(c, "has leaked volume %s on %s", v.ID, n.name)
		}
	}
}

func saidKept(n *node, volume string) bool {
	for line := range strings.Lines(n.formerLogs + n.sidecar.Log()) {
		if strings.Contains(line, "VolumeKept") && strings.Contains(line, volume) {
			return true
		}
	}
	return false
}

func (in *inspection) checkRecords(n *node) {
	paths, err := filepath.Glob(filepath.Join(n.stateDir, in.driver, "pvc-*"))
	must(in.t, err)
	for _, path := range paths {
		var file struct{ Record struct{ State string } }
		if data, err := os.ReadFile(path); err == nil {
			_ = json.Unmarshal(data, &file) // Without a state, it is reported below.
		}
		name := strings.TrimSuffix(filepath.Base(path), ".json")
		if c := in.claimOf(name); !in.waiting(c) && (file.Record.State != "copy" || in.pvs[name] == nil) {
			in.report(c, "has record %s open on %s, in state %q", filepath.Base(path), n.name, file.Record.State)
		}
	}
}

func (in *inspection) checkProcess(n *node) {
	if code, exited := n.sidecar.ExitCode(); exited {
		in.report(nil, "the sidecar on %s has exited with code %d:\n%s", n.name, code, n.sidecar.LogTail(10))
	}
}

var panicked = regexp.MustCompile(`(?m)^(panic: |fatal error: |.*Observed a panic).*`)

func (w *world) checkNoPanic() {
	for _, n := range append(slices.Clone(w.nodes), w.lost) {
		if n == nil {
			continue
		}
		if line := panicked.FindString(n.sidecar.Log()); line != "" {
			w.t.Errorf("seed %d: the sidecar on %s panicked: %s", w.seed, n.name, line)
		}
	}
}

func (in *inspection) claimOf(volume string) *claim {
	if i := slices.IndexFunc(in.claims, func(c *claim) bool { return c.volume == volume }); i >= 0 {
		return in.claims[i]
	}
	return nil
}

// waiting claims may have a volume under way. Whether they may wait is checkClaim's concern.
func (in *inspection) waiting(c *claim) bool {
	return c != nil && !c.deleted && in.pvcs[c.name] != nil && in.pvs[c.volume] == nil
}

// stranded claims have their PV on the lost node.
func (in *inspection) stranded(c *claim) bool {
	pv := in.pvs[c.volume]
	return pv != nil && len(in.homes(pv)) == 0
}

// forfeit claims were on the lost node, in a class that lets them go with it.
func (in *inspection) forfeit(c *claim) bool {
	return c.class.expendable && in.lost != nil && (len(c.written) == 0 || c.written[in.lost] != "") &&
		slices.ContainsFunc(in.volumesOn(in.lost), func(v driver.Volume) bool { return v.Name == c.volume })
}

// satisfiable claims have their source, and a pod that can still run somewhere.
func (in *inspection) satisfiable(c *claim) bool {
	unusable := func(other *claim) bool { return other.deleted || in.pvcs[other.name] == nil || in.stranded(other) }
	return !slices.ContainsFunc(c.mates, unusable) && (c.source == nil || !unusable(c.source))
}

// awaitedByClone claims may be held by a finalizer until that clone goes.
func (in *inspection) awaitedByClone(c *claim) bool {
	return slices.ContainsFunc(in.claims, func(clone *claim) bool { return clone.source == c && in.waiting(clone) })
}

const (
	idleTime = 3 * time.Second
	// A claim that cannot be satisfied is still tried now and then.
	idleRequestsPerClaim = 2
)

// awaitIdle waits until the sidecars ask for no more than their Leases, and fails if that never comes.
func (w *world) awaitIdle() {
	ticker := time.NewTicker(2 * tick)
	defer ticker.Stop()
	for start := time.Now(); ; <-ticker.C {
		var recent []string
		for _, n := range w.nodes {
			for _, r := range n.proxy.Requests() {
				if time.Since(r.Time) < idleTime && !r.Watch && r.Resource != "leases" {
					recent = append(recent, fmt.Sprintf("%s: %s %s %d", n.name, r.Method, r.Path, r.Status))
				}
			}
		}
		pending := 0
		for _, pvc := range w.listClaims() {
			if pvc.Status.Phase != corev1.ClaimBound {
				pending++
			}
		}
		if len(recent) <= pending*idleRequestsPerClaim {
			return
		}
		if time.Since(start) > *patience {
			w.fail("after the faults", []problem{{text: fmt.Sprintf("the sidecars are not idle; in the last %s:\n%s", idleTime, strings.Join(recent, "\n"))}})
		}
	}
}
