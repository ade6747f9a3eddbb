package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	toolscache "k8s.io/client-go/tools/cache"
	storagevolume "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// MoverImage is the image that a [Kubelet] runs as the real mover.
const MoverImage = "mover"

// KubeletOptions says how to run a node's pods.
type KubeletOptions struct {
	Node string
	// Mover is the program of the mover pods. By default it is built from the checkout.
	Mover string
	// Volumes returns the node's volumes.
	Volumes func() ([]driver.Volume, error)
	// Workload, unless nil, runs for each other pod until ctx ends, with the paths of its claims' data.
	Workload func(ctx context.Context, paths map[string]string)
}

// A Kubelet runs one node's pods without containers: movers as processes on the driver's
// own files, each with a loopback address of its own, and other pods as a function.
type Kubelet struct {
	KubeletOptions
	cluster *Cluster
	// Stop ends all pods and tells nobody, as a power failure would.
	Stop func()

	mu     sync.Mutex
	pods   map[types.UID]context.CancelFunc
	movers map[string]*Process
	// latest holds each pod as last seen, and projected the directory of its downward API.
	latest    map[types.UID]*corev1.Pod
	projected map[types.UID]string
	running   sync.WaitGroup
}

// StartKubelet starts running a node's pods.
func (c *Cluster) StartKubelet(ctx context.Context, options KubeletOptions) (k *Kubelet, err error) {
	k = &Kubelet{KubeletOptions: options, cluster: c, pods: map[types.UID]context.CancelFunc{}, movers: map[string]*Process{}}
	k.latest, k.projected = map[types.UID]*corev1.Pod{}, map[types.UID]string{}
	if k.Mover == "" {
		if k.Mover, err = Build(ctx, MoverPackage); err != nil {
			return nil, err
		}
	}
	logs := httptest.NewTLSServer(http.HandlerFunc(k.serveLog))
	status := fmt.Appendf(nil, `{"status": {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}], "daemonEndpoints": {"kubeletEndpoint": {"Port": %d}}}}`,
		logs.Listener.Addr().(*net.TCPAddr).Port)
	if _, err := c.Client.CoreV1().Nodes().PatchStatus(ctx, k.Node, status); err != nil {
		logs.Close()
		return nil, err
	}

	alive, powerOff := context.WithCancel(context.WithoutCancel(ctx))
	onNode := informers.WithTweakListOptions(func(o *metav1.ListOptions) { o.FieldSelector = "spec.nodeName=" + k.Node })
	pods := informers.NewSharedInformerFactoryWithOptions(c.Client, 0, onNode).Core().V1().Pods().Informer()
	_, err = pods.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc: func(pod any) { k.sync(alive, pod, false) },
		UpdateFunc: func(old, pod any) {
			k.sync(alive, old, old.(*corev1.Pod).UID != pod.(*corev1.Pod).UID)
			k.sync(alive, pod, false)
		},
		DeleteFunc: func(pod any) { k.sync(alive, pod, true) },
	})
	k.running.Go(func() { pods.RunWithContext(alive) })
	k.Stop = sync.OnceFunc(func() {
		powerOff()
		k.running.Wait()
		logs.Close()
	})
	c.onStop(k.Stop)
	return k, err
}

func (k *Kubelet) sync(alive context.Context, object any, gone bool) {
	if missed, isMissed := object.(toolscache.DeletedFinalStateUnknown); isMissed {
		object = missed.Obj
	}
	pod := object.(*corev1.Pod)
	if pod.Spec.Containers[0].Image != MoverImage && k.Workload == nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.latest[pod.UID] = pod
	k.writeAnnotations(pod.UID)
	if k.pods[pod.UID] == nil {
		wanted, stop := context.WithCancel(alive)
		k.pods[pod.UID] = stop
		k.running.Go(func() {
			k.run(wanted, pod)
			<-wanted.Done()
			insist(alive, func() error {
				now := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
				return k.cluster.Client.CoreV1().Pods(pod.Namespace).Delete(alive, pod.Name, now)
			})
		})
	}
	if gone || pod.DeletionTimestamp != nil {
		k.pods[pod.UID]()
	}
}

// insist repeats a write until it lands, is of no use any more, or ctx ends.
func insist(ctx context.Context, write func() error) {
	_ = wait.PollUntilContextCancel(ctx, pollInterval, true, func(context.Context) (bool, error) {
		err := write()
		return err == nil || apierrors.IsNotFound(err) || apierrors.IsConflict(err) || apierrors.IsInvalid(err), nil
	})
}

func (k *Kubelet) run(ctx context.Context, pod *corev1.Pod) {
	isMover := pod.Spec.Containers[0].Image == MoverImage
	if isMover && pod.Status.Phase != corev1.PodPending {
		k.report(ctx, pod, corev1.PodStatus{Phase: corev1.PodFailed, Message: "the node was restarted"})
		return
	}
	k.report(ctx, pod, corev1.PodStatus{Phase: corev1.PodPending, ContainerStatuses: []corev1.ContainerStatus{{
		Name: pod.Spec.Containers[0].Name, State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ContainerCreating"}},
	}}})
	paths := map[string]string{}
	for _, volume := range pod.Spec.Volumes {
		if wait.PollUntilContextCancel(ctx, 4*pollInterval, true, func(context.Context) (bool, error) {
			paths[volume.Name] = k.mount(ctx, pod.Namespace, volume)
			return paths[volume.Name] != "", nil
		}) != nil {
			return
		}
	}
	k.startProjecting(pod, paths)
	if isMover {
		k.runMover(ctx, pod, paths)
		return
	}
	k.report(ctx, pod, corev1.PodStatus{Phase: corev1.PodRunning, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}})
	k.Workload(ctx, paths)
}

// mount returns where a volume's data is, or "" if kubelet would not mount it yet.
func (k *Kubelet) mount(ctx context.Context, namespace string, volume corev1.Volume) string {
	api := k.cluster.Client.CoreV1()
	switch {
	case volume.Secret != nil:
		secret := &corev1.SecretProjection{LocalObjectReference: corev1.LocalObjectReference{Name: volume.Secret.SecretName}}
		return k.project(ctx, namespace, corev1.VolumeProjection{Secret: secret})
	case volume.Projected != nil && volume.Projected.Sources[0].ServiceAccountToken == nil:
		return k.project(ctx, namespace, volume.Projected.Sources...)
	case volume.PersistentVolumeClaim == nil:
		return os.DevNull
	}
	claim, err := api.PersistentVolumeClaims(namespace).Get(ctx, volume.PersistentVolumeClaim.ClaimName, metav1.GetOptions{})
	if err != nil || claim.Status.Phase != corev1.ClaimBound || claim.DeletionTimestamp != nil {
		return ""
	}
	pv, err := api.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID ||
		!strings.HasSuffix(pv.Spec.CSI.VolumeAttributes["storage.kubernetes.io/csiProvisionerIdentity"], "-"+k.Node) {
		return ""
	}
	if !k.admits(ctx, pv) {
		return ""
	}
	volumes, _ := k.Volumes() // It is tried again.
	for _, v := range volumes {
		if v.ID == pv.Spec.CSI.VolumeHandle && v.Block {
			return filepath.Join(v.Path, driver.BlockFile)
		} else if v.ID == pv.Spec.CSI.VolumeHandle {
			return v.Path
		}
	}
	return ""
}

// admits checks a PV's node affinity against the node's labels, as kubelet does before it mounts.
func (k *Kubelet) admits(ctx context.Context, pv *corev1.PersistentVolume) bool {
	node, err := k.cluster.Client.CoreV1().Nodes().Get(ctx, k.Node, metav1.GetOptions{})
	return err == nil && storagevolume.CheckNodeAffinity(pv, node.Labels) == nil
}

// project returns a directory with whole Secrets and with the listed items of ConfigMaps' binary data, or "".
func (k *Kubelet) project(ctx context.Context, namespace string, sources ...corev1.VolumeProjection) string {
	api, files := k.cluster.Client.CoreV1(), map[string][]byte{}
	for _, source := range sources {
		if source.DownwardAPI != nil {
			continue
		}
		if source.Secret != nil {
			secret, err := api.Secrets(namespace).Get(ctx, source.Secret.Name, metav1.GetOptions{})
			if err != nil {
				return ""
			}
			maps.Copy(files, secret.Data)
			continue
		}
		configMap, err := api.ConfigMaps(namespace).Get(ctx, source.ConfigMap.Name, metav1.GetOptions{})
		if err != nil {
			return ""
		}
		for _, item := range source.ConfigMap.Items {
			if data, found := configMap.BinaryData[item.Key]; found {
				files[item.Path] = data
			} else if !ptr.Deref(source.ConfigMap.Optional, false) {
				return ""
			}
		}
	}
	dir, err := os.MkdirTemp(k.cluster.Dir, "projected-")
	if err != nil {
		return ""
	}
	for name, data := range files {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			return ""
		}
	}
	return dir
}

func (k *Kubelet) startProjecting(pod *corev1.Pod, paths map[string]string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if volume, _ := downwardItems(pod); volume != "" {
		k.projected[pod.UID] = paths[volume]
		k.writeAnnotations(pod.UID)
	}
}

// downwardItems returns the first projected volume that has the downward API and no token, and its files.
func downwardItems(pod *corev1.Pod) (volume string, items []corev1.DownwardAPIVolumeFile) {
	for _, v := range pod.Spec.Volumes {
		for _, source := range ptr.Deref(v.Projected, corev1.ProjectedVolumeSource{}).Sources {
			if source.DownwardAPI != nil && v.Projected.Sources[0].ServiceAccountToken == nil {
				return v.Name, source.DownwardAPI.Items
			}
		}
	}
	return "", nil
}

// writeAnnotations brings a pod's downward API up to date. k.mu must be held.
func (k *Kubelet) writeAnnotations(uid types.UID) {
	if k.projected[uid] == "" {
		return
	}
	_, items := downwardItems(k.latest[uid])
	for _, item := range items {
		key := strings.TrimSuffix(strings.TrimPrefix(item.FieldRef.FieldPath, "metadata.annotations['"), "']")
		_ = os.WriteFile(filepath.Join(k.projected[uid], item.Path), []byte(k.latest[uid].Annotations[key]), 0o600) // The test then times out.
	}
}

func (k *Kubelet) runMover(ctx context.Context, pod *corev1.Pod, paths map[string]string) {
	container, address := pod.Spec.Containers[0], fmt.Sprintf("127.%d.%d.%d", 1+rand.IntN(250), rand.IntN(250), 1+rand.IntN(250))
	outside := []string{"$(POD_IP)", address}
	for _, mount := range container.VolumeMounts {
		outside = append(outside, "="+mount.MountPath, "="+paths[mount.Name])
	}
	for _, device := range container.VolumeDevices {
		outside = append(outside, "="+device.DevicePath, "="+paths[device.Name])
	}
	command := Command{Path: k.Mover, Env: []string{"PATH=" + os.Getenv("PATH")}}
	for _, arg := range container.Args {
		command.Args = append(command.Args, strings.NewReplacer(outside...).Replace(arg))
	}
	process, err := k.cluster.StartProcess(pod.Name, command)
	if err != nil {
		k.report(ctx, pod, corev1.PodStatus{Phase: corev1.PodFailed, Message: err.Error()})
		return
	}
	defer process.Kill()
	k.mu.Lock()
	k.movers[pod.Name] = process
	k.mu.Unlock()
	k.report(ctx, pod, corev1.PodStatus{Phase: corev1.PodRunning, PodIP: address, PodIPs: []corev1.PodIP{{IP: address}}})

	select {
	case <-ctx.Done():
	case <-process.Exited():
		status := corev1.PodStatus{Phase: corev1.PodSucceeded}
		if code, _ := process.ExitCode(); code != 0 {
			status = corev1.PodStatus{Phase: corev1.PodFailed, Message: process.LogTail(3)}
		}
		k.report(ctx, pod, status)
	}
}

func (k *Kubelet) report(ctx context.Context, pod *corev1.Pod, status corev1.PodStatus) {
	patch, _ := json.Marshal([]map[string]any{{"op": "test", "path": "/metadata/uid", "value": pod.UID}, {"op": "replace", "path": "/status", "value": status}})
	insist(ctx, func() error {
		_, err := k.cluster.Client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.JSONPatchType, patch, metav1.PatchOptions{}, "status")
		return err
	})
}

// Movers returns the mover processes that are running.
func (k *Kubelet) Movers() (running []*Process) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, process := range k.movers {
		if _, exited := process.ExitCode(); !exited {
			running = append(running, process)
		}
	}
	return running
}

// serveLog answers /containerLogs/NAMESPACE/POD/CONTAINER.
func (k *Kubelet) serveLog(w http.ResponseWriter, r *http.Request) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if process := k.movers[filepath.Base(filepath.Dir(r.URL.Path))]; process != nil {
		_, _ = fmt.Fprintln(w, process.LogTail(5)) // The client has gone.
	}
}
