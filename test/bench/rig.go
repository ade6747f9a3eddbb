package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
)

const (
	namespace      = "default"
	account        = "sidecar"
	driverName     = "bench.csi.example.com"
	topologyKey    = driverName + "/node"
	lateClass      = "late"
	immediateClass = "immediate"
)

// The sidecars may do anything, so that no feature turns itself off. Their
// account is there to single them out in the audit log.
const manifests = `
{apiVersion: v1, kind: ServiceAccount, metadata: {name: ` + account + `}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: ` + account + `}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, namespace: ` + namespace + `, name: ` + account + `}]
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: ` + driverName + `}
spec: {attachRequired: false, storageCapacity: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: ` + lateClass + `}
provisioner: ` + driverName + `
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: ` + immediateClass + `}
provisioner: ` + driverName + `
volumeBindingMode: Immediate
`

// A rig is a control plane that is set up for the driver.
type rig struct {
	*cluster.Cluster
	bench *bench
	// api is the administrator's. It speaks protobuf, to leave the CPU to the subjects.
	api   kubernetes.Interface
	audit *auditLog
	// sidecarAPI and the file sidecarKubeconfig act as the sidecars' account.
	sidecarAPI        *rest.Config
	sidecarKubeconfig string

	nodes []*node
	// running are the sidecars and coordinators whose exit would be a failure.
	running []*cluster.Sidecar
	// seeded counts the volumes on other nodes, and named the generated names.
	seeded, named int
}

// withRig calls use with a fresh rig of so many nodes, and then removes it.
func (b *bench) withRig(ctx context.Context, nodes int, options cluster.Options, use func(*rig) error) (err error) {
	dir, err := os.MkdirTemp("", "bench-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()

	r := &rig{bench: b, audit: &auditLog{dir: dir}}
	if options.APIServerArgs, err = r.audit.configure(); err != nil {
		return err
	}
	if b.logs != "" {
		options.LogDir = filepath.Join(b.logs, b.stamp())
	}
	if r.Cluster, err = cluster.Start(ctx, options); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.stop()) }()
	if err := r.install(ctx); err != nil {
		return err
	}
	if err := r.addNodes(ctx, nodes); err != nil {
		return err
	}
	return use(r)
}

// stamp tells the files of one run from those of the next.
func (b *bench) stamp() string { return fmt.Sprintf("%s-%s", b.scenario, time.Now().Format("150405")) }

func (r *rig) install(ctx context.Context) (err error) {
	config := rest.CopyConfig(r.Config)
	config.ContentType = runtime.ContentTypeProtobuf
	if r.api, err = kubernetes.NewForConfig(config); err != nil {
		return err
	}
	if err := r.Apply(ctx, manifests); err != nil {
		return err
	}
	if r.sidecarAPI, err = r.ServiceAccountConfig(ctx, namespace, account, nil); err != nil {
		return err
	}
	r.sidecarKubeconfig, err = r.WriteKubeconfig(r.sidecarAPI)
	return err
}

func (r *rig) stop() error {
	err := r.Stop()
	for _, n := range r.nodes {
		if n != nil {
			n.driver.Stop()
		}
	}
	return err
}

// newName returns a name that the rig has not used yet.
func (r *rig) newName(prefix string) string {
	r.named++
	return fmt.Sprintf("%s%d", prefix, r.named)
}

// controllers are the API server's clients within the control plane.
func (r *rig) controllers() []*cluster.Process {
	if r.Scheduler == nil {
		return []*cluster.Process{r.ControllerManager}
	}
	return []*cluster.Process{r.ControllerManager, r.Scheduler}
}
