package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

const (
	driverName  = "demo.example.com"
	topologyKey = driverName + "/node"
	readyLabel  = "ready.csi-node-provisioner.io/" + driverName
	namespace   = metav1.NamespaceDefault
	gib         = 1 << 30
)

type node struct {
	name string
	disk int64 // Zero for a node without a driver.
}

// workload is a pod and its claim, which share a name.
type workload struct {
	name  string
	bytes int64
}

// The sizes leave each workload, in its turn, exactly one node with room.
var (
	nodes     = []node{{"large", 20 * gib}, {"medium", 10 * gib}, {"small", 3 * gib}, {"no-driver", 0}}
	workloads = []workload{{"database", 15 * gib}, {"queue", 8 * gib}, {"logs", 4 * gib}, {"cache", 3 * gib}}
)

const storageManifests = `
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: ` + driverName + `}
spec: {attachRequired: false, storageCapacity: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local
  annotations: {csi-node-provisioner.io/move: allowed, csi-node-provisioner.io/on-drain: move}
provisioner: ` + driverName + `
volumeBindingMode: WaitForFirstConsumer
allowedTopologies:
- matchLabelExpressions:
  - {key: ` + readyLabel + `, values: ["true"]}
`

// workloadManifests takes a name and a size. With no kubelet to confirm that a
// pod has stopped, only one without a grace period can be deleted.
const workloadManifests = `
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: %[1]s}
spec:
  storageClassName: local
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: %[2]s}}
---
apiVersion: v1
kind: Pod
metadata: {name: %[1]s}
spec:
  terminationGracePeriodSeconds: 0
  containers: [{name: main, image: never-pulled}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: %[1]s}}]
`

type demo struct {
	cluster *cluster.Cluster
	// program and mover are built from the checkout if they are empty.
	program, mover string
	// Both are keyed by node name.
	drivers  map[string]*cluster.Driver
	sidecars map[string]*cluster.Sidecar
}

func (d *demo) startNodes(ctx context.Context) error {
	heading("Starting %d nodes; each with a disk runs a CSI driver and a sidecar", len(nodes))
	say("These nodes have no kubelet: pods are scheduled and volumes are real, but no container runs.")
	if err := d.cluster.Apply(ctx, storageManifests); err != nil {
		return err
	}
	d.drivers, d.sidecars = map[string]*cluster.Driver{}, map[string]*cluster.Sidecar{}
	for _, n := range nodes {
		if err := d.startNode(ctx, n); err != nil {
			return fmt.Errorf("start node %s: %w", n.name, err)
		}
	}
	now, err := d.await(ctx, "the sidecars to publish their nodes", state.checkPublished)
	if err != nil {
		return err
	}
	say("Class \"local\" waits for a pod, and allows only nodes labelled %s=true.", readyLabel)
	showNodes(now)
	return nil
}

func (d *demo) startNode(ctx context.Context, n node) error {
	if err := d.cluster.AddNode(ctx, n.name, nil); err != nil || n.disk == 0 {
		return err
	}
	config := driver.Config{
		Name:     driverName,
		NodeID:   n.name,
		Topology: map[string]string{topologyKey: n.name},
		Pools:    map[string]int64{driver.DefaultPool: n.disk},
	}
	plugin, err := d.cluster.StartDriver(ctx, config)
	if err != nil {
		return err
	}
	if err := d.cluster.Register(ctx, n.name, driverName, config.NodeID, config.Topology); err != nil {
		return err
	}
	sidecar, err := d.cluster.StartSidecar(ctx, cluster.SidecarOptions{Binary: d.program, Node: n.name, Socket: plugin.Socket, Args: []string{"--coordinator=false"}})
	if err != nil {
		return err
	}
	d.drivers[n.name], d.sidecars[n.name] = plugin, sidecar
	return nil
}

func (d *demo) placeWorkloads(ctx context.Context) error {
	for _, w := range workloads {
		if err := d.place(ctx, w); err != nil {
			return err
		}
	}
	now, err := d.await(ctx, "the free space to be published", state.checkPublished)
	if err != nil {
		return err
	}
	heading("Each volume is a directory on its pod's node")
	showVolumes(now)
	showNodes(now)
	return nil
}

func (d *demo) place(ctx context.Context, w workload) error {
	before, err := d.await(ctx, "the free space to be published", state.checkPublished)
	if err != nil {
		return err
	}
	heading("Creating pod %q with a claim for %s", w.name, size(w.bytes))
	if err := d.cluster.Apply(ctx, fmt.Sprintf(workloadManifests, w.name, size(w.bytes))); err != nil {
		return err
	}
	after, err := d.await(ctx, "pod "+w.name+" to get its volume", func(s state) error { return s.checkPlaced(w) })
	if err != nil {
		return err
	}
	showChoice(w, before, after)
	showEvents(w, after)
	return nil
}

func (d *demo) deleteWorkloads(ctx context.Context) error {
	heading("Deleting the pods and their claims")
	api, all := d.cluster.Client.CoreV1(), metav1.ListOptions{}
	if err := errors.Join(
		api.Pods(namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, all),
		api.PersistentVolumeClaims(namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, all),
	); err != nil {
		return err
	}
	now, err := d.await(ctx, "the volumes to be deleted", func(s state) error {
		return errors.Join(s.checkEmpty(), s.checkPublished())
	})
	if err != nil {
		return err
	}
	say("No PersistentVolume or directory is left, and the space is on offer again.")
	showNodes(now)
	return nil
}

// await returns the first state that passes check, or says what was still wrong.
func (d *demo) await(ctx context.Context, what string, check func(state) error) (now state, err error) {
	var notYet error
	err = wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		if now, err = d.observe(ctx); err != nil {
			return false, err
		}
		notYet = check(now)
		return notYet == nil, nil
	})
	if err != nil {
		return state{}, fmt.Errorf("wait for %s: %w", what, errors.Join(err, notYet))
	}
	return now, nil
}
