package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

// webhookManifest takes the coordinator's address. The chart has a Service in its place.
const webhookManifest = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: evictions}
webhooks:
  - name: evictions.example.com
    admissionReviewVersions: [v1]
    clientConfig: {url: "https://%s"}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}]
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
`

var ledger = workload{"ledger-0", 2 * gib}

const ledgerManifests = `
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ledger-0}
spec:
  storageClassName: local
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 2Gi}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: ledger}
spec:
  selector: {matchLabels: {app: ledger}}
  template:
    metadata: {labels: {app: ledger}}
    spec:
      containers: [{name: main, image: never-pulled}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: ledger-0}}]
`

// startCoordinator runs one that may move volumes and hold drains.
func (d *demo) startCoordinator(ctx context.Context) (err error) {
	if d.program == "" {
		if d.program, err = cluster.Build(ctx, cluster.SidecarPackage); err != nil {
			return err
		}
	}
	address, err := d.cluster.FreeAddress()
	if err != nil {
		return err
	}
	if err := errors.Join(
		d.cluster.InstallMoveAPI(ctx),
		d.cluster.ApplyFile(ctx, "deploy/chart/files/keep-bound.yaml"),
		d.cluster.Apply(ctx, fmt.Sprintf(webhookManifest, address)),
	); err != nil {
		return err
	}
	_, err = d.cluster.StartProcess("coordinator", cluster.Command{Path: d.program, Env: []string{"NAMESPACE=" + namespace}, Args: []string{
		"coordinator", "--driver=" + driverName, "--kubeconfig=" + d.cluster.Kubeconfig,
		"--mover-image=" + cluster.MoverImage, "--blocker-image=blocker", "--webhook-configuration=evictions", "--webhook-address=" + address,
	}})
	return err
}

func (d *demo) drain(ctx context.Context) error {
	heading("Starting StatefulSet \"ledger\", whose pod appends a line to its volume ten times a second")
	say("From here on a stand-in for kubelet runs that writer, and the real mover.")
	var w writer
	from, err := d.startLedger(ctx, &w)
	if err != nil {
		return err
	}
	heading("kubectl drain %s --ignore-daemonsets", from.node)
	kubectl, err := cluster.KubernetesBinary(ctx, "kubectl")
	if err != nil {
		return err
	}
	out, err := exec.CommandContext(ctx, kubectl, "drain", from.node, "--ignore-daemonsets", "--timeout=2m",
		"--kubeconfig", d.cluster.Kubeconfig, "--cache-dir", filepath.Join(d.cluster.Dir, "kubectl")).CombinedOutput()
	for line := range strings.Lines(string(out)) {
		say("%s", shorten(strings.TrimSpace(line)))
	}
	if err != nil {
		return fmt.Errorf("kubectl drain: %w", err)
	}
	now, err := d.observe(ctx)
	if err != nil {
		return err
	}
	to, err := now.locate(ledger)
	if err != nil {
		return err
	}
	if _, err := os.Stat(from.volume.Path); err == nil {
		return fmt.Errorf("the drain has returned, but node %s still has the volume", from.node)
	}
	heading("The volume has followed its pod from node %s to node %s", from.node, to.node)
	showEvents(ledger, now)
	showNodes(now)
	return w.report(to.volume.Path)
}

// startLedger returns once its pod writes, and its node is held.
func (d *demo) startLedger(ctx context.Context, w *writer) (placed placement, err error) {
	for name, plugin := range d.drivers {
		if _, err := d.cluster.StartKubelet(ctx, cluster.KubeletOptions{Node: name, Mover: d.mover, Volumes: plugin.Volumes, Workload: w.run}); err != nil {
			return placed, err
		}
	}
	if err := d.cluster.Apply(ctx, ledgerManifests); err != nil {
		return placed, err
	}
	_, err = d.await(ctx, "the ledger to run beside a blocker", func(s state) (err error) {
		if placed, err = s.locate(ledger); err != nil {
			return err
		}
		running := slices.DeleteFunc(s.pods, func(pod corev1.Pod) bool {
			return pod.Spec.NodeName != placed.node || pod.Status.Phase != corev1.PodRunning
		})
		if len(running) < 2 {
			return fmt.Errorf("node %s runs %d pods", placed.node, len(running))
		}
		return nil
	})
	return placed, err
}

// A writer is the ledger's program, and remembers what it has written on any node.
type writer struct {
	mu         sync.Mutex
	written    string
	last       time.Time
	longestGap time.Duration
}

func (w *writer) run(ctx context.Context, paths map[string]string) {
	for tick := time.Tick(100 * time.Millisecond); paths["data"] != "" && ctx.Err() == nil; <-tick {
		w.append(paths["data"])
	}
}

func (w *writer) append(dir string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	file, err := os.OpenFile(filepath.Join(dir, "log"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return
	}
	line := time.Now().Format(time.StampMicro) + "\n"
	if _, err := file.WriteString(line); errors.Join(err, file.Close()) != nil {
		return
	}
	if !w.last.IsZero() {
		w.longestGap = max(w.longestGap, time.Since(w.last))
	}
	w.written += line
	w.last = time.Now()
}

func (w *writer) report(dir string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	stored, err := os.ReadFile(filepath.Join(dir, "log"))
	if err != nil {
		return err
	}
	if string(stored) != w.written {
		return errors.New("the new volume lacks some of the ledger's lines")
	}
	fmt.Println()
	say("All %d lines are there. The longest pause between two was %s.", strings.Count(w.written, "\n"), w.longestGap.Round(100*time.Millisecond))
	return nil
}
