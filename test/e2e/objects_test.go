package e2e

import (
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

type (
	class = storagev1.StorageClass
	pvc   = corev1.PersistentVolumeClaim
	pv    = corev1.PersistentVolume
)

func immediate(c *class) { c.VolumeBindingMode = new(storagev1.VolumeBindingImmediate) }
func retained(c *class)  { c.ReclaimPolicy = new(corev1.PersistentVolumeReclaimRetain) }
func parameters(values map[string]string) func(*class) {
	return func(c *class) { c.Parameters = values }
}
func classNote(key, value string) func(*class) {
	return func(c *class) { metav1.SetMetaDataAnnotation(&c.ObjectMeta, ours+key, value) }
}

// allowing admits the nodes on which every one of the labels is "true".
func allowing(labels ...string) func(*class) {
	return func(c *class) {
		var term corev1.TopologySelectorTerm
		for _, key := range labels {
			term.MatchLabelExpressions = append(term.MatchLabelExpressions, corev1.TopologySelectorLabelRequirement{Key: key, Values: []string{"true"}})
		}
		c.AllowedTopologies = []corev1.TopologySelectorTerm{term}
	}
}

// class adds the world's usual class, which has the world's name.
func (w *world) class(options ...func(*class)) { w.namedClass(w.name, options...) }

func (w *world) namedClass(name string, options ...func(*class)) string {
	c := &class{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Provisioner: w.driver,
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer), AllowVolumeExpansion: new(true),
	}
	for _, option := range options {
		option(c)
	}
	return must(w.api.StorageV1().StorageClasses().Create(w.ctx, c, metav1.CreateOptions{}))(w).Name
}

func note(key, value string) func(*pvc) {
	return func(c *pvc) { metav1.SetMetaDataAnnotation(&c.ObjectMeta, key, value) }
}
func on(n *node) func(*pvc)          { return note(selectedNode, n.name) }
func inClass(name string) func(*pvc) { return func(c *pvc) { c.Spec.StorageClassName = &name } }
func cloneOf(name string) func(*pvc) {
	return func(c *pvc) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: name}
	}
}
func restoreOf(name string) func(*pvc) {
	return func(c *pvc) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new("snapshot.storage.k8s.io"), Kind: "VolumeSnapshot", Name: name}
	}
}
func sized(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
}

func (w *world) newClaim(name, size string, options ...func(*pvc)) *pvc {
	c := &pvc{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeClaimSpec{
		StorageClassName: new(w.name), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources: corev1.VolumeResourceRequirements{Requests: sized(size)},
	}}
	for _, option := range options {
		option(c)
	}
	return c
}

// claim creates a claim, and returns the name that its volume is to have.
func (w *world) claim(name, size string, options ...func(*pvc)) (volume string) {
	w.Helper()
	return "pvc-" + string(must(w.api.CoreV1().PersistentVolumeClaims(w.name).Create(w.ctx, w.newClaim(name, size, options...), metav1.CreateOptions{}))(w).UID)
}

// found returns a call's object, or nil if there is none.
func found[T any](w *world, object *T, err error) *T {
	w.Helper()
	if apierrors.IsNotFound(err) {
		return nil
	}
	w.check(err)
	return object
}

func (w *world) getClaim(name string) *pvc {
	object, err := w.api.CoreV1().PersistentVolumeClaims(w.name).Get(w.ctx, name, metav1.GetOptions{})
	return found(w, object, err)
}

func (w *world) getPV(name string) *pv {
	object, err := w.api.CoreV1().PersistentVolumes().Get(w.ctx, name, metav1.GetOptions{})
	return found(w, object, err)
}

// untilWritten outlasts Kubernetes' own run of writes to a new claim or PV.
var untilWritten = wait.Backoff{Duration: 20 * time.Millisecond, Jitter: 1, Steps: 200}

func (w *world) editClaim(name string, edit func(*pvc)) {
	w.Helper()
	w.check(retry.RetryOnConflict(untilWritten, func() error {
		c := w.getClaim(name)
		edit(c)
		_, err := w.api.CoreV1().PersistentVolumeClaims(w.name).Update(w.ctx, c, metav1.UpdateOptions{})
		return err
	}))
}

func (w *world) editPV(name string, edit func(*pv)) {
	w.Helper()
	w.check(retry.RetryOnConflict(untilWritten, func() error {
		volume := w.getPV(name)
		edit(volume)
		_, err := w.api.CoreV1().PersistentVolumes().Update(w.ctx, volume, metav1.UpdateOptions{})
		return err
	}))
}

func retain(volume *pv) {
	volume.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
}

func (w *world) deleteClaim(name string) {
	w.Helper()
	w.check(w.api.CoreV1().PersistentVolumeClaims(w.name).Delete(w.ctx, name, metav1.DeleteOptions{}))
	w.eventually("claim "+name+" to go", func() bool { return w.getClaim(name) == nil })
}

func (w *world) deletePV(name string) {
	w.Helper()
	w.check(w.api.CoreV1().PersistentVolumes().Delete(w.ctx, name, metav1.DeleteOptions{}))
	w.awaitNoPV(name)
}

// forcePV deletes a PV that no node will take its finalizer off.
func (w *world) forcePV(name string) {
	w.Helper()
	w.editPV(name, func(v *pv) { v.Finalizers = nil })
	w.check(w.api.CoreV1().PersistentVolumes().Delete(w.ctx, name, metav1.DeleteOptions{}))
	// Kubernetes may have put its own back in between, and now cannot.
	stripped, err := w.api.CoreV1().PersistentVolumes().Patch(w.ctx, name, types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	found(w, stripped, err)
	w.awaitNoPV(name)
}

func (w *world) awaitNoPV(name string) {
	w.Helper()
	w.eventually("PV "+name+" to go", func() bool { return w.getPV(name) == nil })
}

func (w *world) selected(claim string) string { return w.getClaim(claim).Annotations[selectedNode] }
func (w *world) isBound(claim string) bool {
	return w.getClaim(claim).Status.Phase == corev1.ClaimBound
}

// awaitHandedOver waits for Kubernetes to ask for a volume. Its event would not
// do: a busy controller manager sends those minutes late, or drops them.
func (w *world) awaitHandedOver(claim string) {
	w.Helper()
	w.eventually("claim "+claim+" to be handed to the driver", func() bool {
		return w.getClaim(claim).Annotations["volume.kubernetes.io/storage-provisioner"] == w.driver
	})
}

func (w *world) awaitReleased(claim string) {
	w.Helper()
	w.eventually("claim "+claim+" to be released", func() bool {
		c := w.getClaim(claim)
		_, selected := c.Annotations[selectedNode]
		return !selected && c.Labels[routeLabel] == ""
	})
}

// awaitBound also outlasts the moment in which a bound claim's PV is being made again.
func (w *world) awaitBound(claim string) (volume *pv) {
	w.Helper()
	w.eventually("claim "+claim+" to be bound", func() bool {
		if c := w.getClaim(claim); c.Status.Phase == corev1.ClaimBound {
			volume = w.getPV(c.Spec.VolumeName)
		}
		return volume != nil
	})
	return volume
}

// awaitBoundOn also checks that the PV points to a volume that is on the node's disk.
func (w *world) awaitBoundOn(claim string, n *node) *pv {
	w.Helper()
	volume := w.awaitBound(claim)
	made := strings.HasSuffix(volume.Spec.CSI.VolumeAttributes["storage.kubernetes.io/csiProvisionerIdentity"], w.driver+"-"+n.name)
	if !made || !slices.ContainsFunc(n.volumes(), func(v driver.Volume) bool { return v.ID == volume.Spec.CSI.VolumeHandle }) {
		w.Fatalf("claim %s is not on %s, but has %+v", claim, n.name, volume.Spec.CSI)
	}
	return volume
}

// bind makes a claim on a node, and returns the name of its volume.
func (w *world) bind(claim string, n *node, options ...func(*pvc)) string {
	w.Helper()
	w.claim(claim, "1Gi", append(options, on(n))...)
	return w.awaitBoundOn(claim, n).Name
}

// legacy makes a bound claim and its volume as external-provisioner leaves them.
func (w *world) legacy(claim string, n *node, edits ...func(*pv)) string {
	w.Helper()
	name := "legacy-" + w.name + "-" + claim
	made := must(n.driver.AddVolume(driver.Volume{Name: name, Bytes: bytesOf("1Gi")}))(w)
	volume := &pv{
		ObjectMeta: metav1.ObjectMeta{Name: name, Finalizers: []string{volumeFinalizer}, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": w.driver}},
		Spec: corev1.PersistentVolumeSpec{
			StorageClassName: w.name, Capacity: sized("1Gi"), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete, NodeAffinity: affinityTo(n),
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: w.driver, VolumeHandle: made.ID,
				VolumeAttributes: map[string]string{"storage.kubernetes.io/csiProvisionerIdentity": "1700000000000-42-" + w.driver + "-" + n.name},
			}},
		},
	}
	for _, edit := range edits {
		edit(volume)
	}
	w.claim(claim, "1Gi")
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.name, Name: claim, UID: w.getClaim(claim).UID}
	must(w.api.CoreV1().PersistentVolumes().Create(w.ctx, volume, metav1.CreateOptions{FieldManager: "csi-provisioner"}))(w)
	return w.awaitBound(claim).Name
}

func affinityTo(n *node) *corev1.VolumeNodeAffinity {
	if n.config.Topology == nil {
		return nil
	}
	key := n.w.topologyKey()
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{n.config.Topology[key]}}},
	}}}}
}

func prefers(n *node) func(*corev1.PodSpec) {
	return func(spec *corev1.PodSpec) {
		spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
			Weight:     100,
			Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "nick", Operator: corev1.NodeSelectorOpIn, Values: []string{n.labels["nick"]}}}},
		}}}}
	}
}

func requires(n *node) func(*corev1.PodSpec) {
	return func(spec *corev1.PodSpec) { spec.NodeSelector["nick"] = n.labels["nick"] }
}

func gated(spec *corev1.PodSpec) {
	spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/wait"}}
}

func cpus(count string) func(*corev1.PodSpec) {
	return func(spec *corev1.PodSpec) {
		spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(count)}
	}
}

func bypassing(n *node) func(*corev1.PodSpec) {
	return func(spec *corev1.PodSpec) { spec.NodeName = n.name }
}

// aloof keeps a pod from the world's other pods.
func aloof(spec *corev1.PodSpec) {
	spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{TopologyKey: corev1.LabelHostname, LabelSelector: &metav1.LabelSelector{}}},
	}}
}

// ownedBy gives a claim an owner of an unknown API, which is not looked up, and so not found missing.
func (w *world) ownedBy(kind string) func(*pvc) {
	owner := metav1.OwnerReference{APIVersion: "vm.example.com/v1", Kind: kind, Name: "vm", UID: types.UID(w.name + kind), Controller: new(true)}
	return func(c *pvc) { c.OwnerReferences = []metav1.OwnerReference{owner} }
}

func populated(c *pvc) {
	c.Spec.DataSourceRef = &corev1.TypedObjectReference{APIGroup: new("backup.example.com"), Kind: "Restore", Name: "x"}
}

func (w *world) helperOf(target string) func(*pvc) {
	owner := metav1.NewControllerRef(w.getClaim(target), corev1.SchemeGroupVersion.WithKind("PersistentVolumeClaim"))
	return func(c *pvc) { c.OwnerReferences = []metav1.OwnerReference{*owner} }
}

// run does what kubelet would for a pod that has a node.
func (w *world) run(name string) {
	running := []byte(`{"status":{"phase":"Running"}}`)
	must(w.api.CoreV1().Pods(w.name).Patch(w.ctx, name, types.MergePatchType, running, metav1.PatchOptions{}, "status"))(w)
}

func (w *world) awaitUnschedulable(name string) {
	w.Helper()
	w.eventually("pod "+name+" to be unschedulable", func() bool {
		pod, err := w.api.CoreV1().Pods(w.name).Get(w.ctx, name, metav1.GetOptions{})
		return found(w, pod, err) != nil && slices.ContainsFunc(pod.Status.Conditions,
			func(c corev1.PodCondition) bool { return c.Reason == corev1.PodReasonUnschedulable })
	})
}

// awaitScheduled returns the nodes of the pods, sorted.
func (w *world) awaitScheduled(pods ...string) (nodes []string) {
	w.Helper()
	for _, name := range pods {
		w.eventually("pod "+name+" to be scheduled", func() bool { return w.nodeOfPod(name) != "" })
		nodes = append(nodes, w.nodeOfPod(name))
	}
	slices.Sort(nodes)
	return nodes
}

func (w *world) podSpec(claims string, options ...func(*corev1.PodSpec)) corev1.PodSpec {
	spec := corev1.PodSpec{
		NodeSelector: map[string]string{"world": w.name}, TerminationGracePeriodSeconds: new(int64(0)),
		Containers: []corev1.Container{{Name: "main", Image: "none"}},
	}
	for claim := range strings.FieldsSeq(claims) {
		spec.Volumes = append(spec.Volumes, corev1.Volume{Name: claim, VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
	}
	for _, option := range options {
		option(&spec)
	}
	return spec
}

// pod creates a pod that mounts the claims, which are separated by spaces.
func (w *world) pod(name, claims string, options ...func(*corev1.PodSpec)) {
	w.Helper()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: w.podSpec(claims, options...)}
	must(w.api.CoreV1().Pods(w.name).Create(w.ctx, pod, metav1.CreateOptions{}))(w)
}

// statefulSet creates or scales a StatefulSet whose replicas all start at once.
func (w *world) statefulSet(name string, replicas int, spec corev1.PodSpec, claims ...*pvc) {
	labels := map[string]string{"app": name}
	set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: appsv1.StatefulSetSpec{
		Replicas: new(int32(replicas)), PodManagementPolicy: appsv1.ParallelPodManagement, Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: spec},
	}}
	for _, c := range claims {
		set.Spec.VolumeClaimTemplates = append(set.Spec.VolumeClaimTemplates, *c)
	}
	_, err := w.api.AppsV1().StatefulSets(w.name).Create(w.ctx, set, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		_, err = w.api.AppsV1().StatefulSets(w.name).Update(w.ctx, set, metav1.UpdateOptions{})
	}
	w.check(err)
}

func (w *world) deletePod(name string) {
	w.check(w.api.CoreV1().Pods(w.name).Delete(w.ctx, name, *metav1.NewDeleteOptions(0)))
}

func (w *world) nodeOfPod(name string) string {
	object, err := w.api.CoreV1().Pods(w.name).Get(w.ctx, name, metav1.GetOptions{})
	if pod := found(w, object, err); pod != nil {
		return pod.Spec.NodeName
	}
	return ""
}

func (w *world) awaitPodOn(name string, n *node) {
	w.Helper()
	equal(w, "node of pod "+name, w.awaitScheduled(name)[0], n.name)
}

func (w *world) secret(name, password string) {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, StringData: map[string]string{"password": password}}
	must(w.api.CoreV1().Secrets(w.name).Create(w.ctx, secret, metav1.CreateOptions{}))(w)
}

func needsPassword(password string) nodeOption {
	return configured(func(c *driver.Config) { c.RequiredSecret = map[string]string{"password": password} })
}

func (w *world) apply(format string, args ...any) {
	w.Helper()
	w.check(w.control.Apply(w.ctx, strings.NewReplacer("WORLD", w.name, "DRIVER", w.driver).Replace(fmt.Sprintf(format, args...))))
}
