// Package idle makes the pods that do nothing: blockers, which hold a drain, and placeholders, which have an autoscaler add a node.
package idle

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/kubernetes"
	resourcehelpers "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

// Settings shape the pods.
type Settings struct {
	Driver, Namespace string
	// Image has /mover.
	Image string
	// ServiceAccount, unless empty, also owns the pods, so that they go when it is uninstalled.
	ServiceAccount string
	Pod            model.PodSettings
}

// Pods follows a driver's idle pods, and the blockers' budgets.
type Pods struct {
	Settings
	api     kubernetes.Interface
	All     *cache.Cache[model.IdlePod]
	Budgets *cache.Cache[Budget]
}

// A Budget is a blocker's PodDisruptionBudget.
type Budget struct {
	Name, Node string
	// AsOwner makes it its pod's controller, which kubectl drain insists on.
	AsOwner metav1.OwnerReference
}

// Selector selects a driver's idle pods, and their budgets.
func Selector(driver string) cache.Selector {
	return cache.Selector{Labels: labels.Set{names.DriverLabel: driver}.String() + "," + names.IdleLabel}
}

// New returns empty caches. api serves requests, and watch long-lived watches.
func New(s Settings, api, watch kubernetes.Interface) *Pods {
	return &Pods{
		Settings: s,
		api:      api,
		All:      cache.New(watch.CoreV1().Pods(s.Namespace), Selector(s.Driver), model.IdlePodOf),
		Budgets:  cache.New(watch.PolicyV1().PodDisruptionBudgets(s.Namespace), Selector(s.Driver), budgetOf),
	}
}

func budgetOf(budget *policyv1.PodDisruptionBudget) *Budget {
	kind := policyv1.SchemeGroupVersion.WithKind("PodDisruptionBudget")
	owner := metav1.NewControllerRef(budget, kind)
	owner.BlockOwnerDeletion = nil
	return &Budget{Name: budget.Name, Node: budget.Annotations[names.IdleFor], AsOwner: *owner}
}

// Blocker returns a node's, or nil.
func (p *Pods) Blocker(node string) *model.IdlePod { return p.get(names.Blocker, node) }

// Placeholder returns that of a claim's key, or nil.
func (p *Pods) Placeholder(claim string) *model.IdlePod { return p.get(names.Placeholder, claim) }

func (p *Pods) get(role, subject string) *model.IdlePod {
	return p.All.Get(cache.Key(p.Namespace, names.IdlePod(role, p.Driver, subject)))
}

// Budget returns that of a node's blocker, or nil.
func (p *Pods) Budget(node string) *Budget {
	return p.Budgets.Get(cache.Key(p.Namespace, names.IdlePod(names.Blocker, p.Driver, node)))
}

func (p *Pods) meta(role, subject string) metav1.ObjectMeta {
	name := names.IdlePod(role, p.Driver, subject)
	return metav1.ObjectMeta{
		Name:        name,
		Labels:      map[string]string{names.DriverLabel: p.Driver, names.IdleLabel: role, names.IdleName: name},
		Annotations: map[string]string{names.IdleFor: subject},
	}
}

// installation returns the owner whose deletion takes all of our idle pods along, if there is one.
func (p *Pods) installation(ctx context.Context) ([]metav1.OwnerReference, error) {
	if p.ServiceAccount == "" {
		return nil, nil
	}
	account, err := p.api.CoreV1().ServiceAccounts(p.Namespace).Get(ctx, p.ServiceAccount, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("read the blockers' service account: %w", err)
	}
	return []metav1.OwnerReference{{APIVersion: "v1", Kind: "ServiceAccount", Name: account.Name, UID: account.UID, Controller: new(true)}}, nil
}

// Block gives a node its budget and its blocker, as far as the caches lack them.
func (p *Pods) Block(ctx context.Context, node string) (err error) {
	budget := p.Budget(node)
	if budget == nil {
		if budget, err = p.createBudget(ctx, node); err != nil {
			return err
		}
	}
	if p.Blocker(node) != nil {
		return nil
	}
	pod := p.pod(names.Blocker, node)
	pod.OwnerReferences = []metav1.OwnerReference{budget.AsOwner}
	pod.Annotations[names.DoNotDisrupt] = "true"
	pod.Spec.NodeName = node
	pod.Spec.PriorityClassName = p.Pod.PriorityClassName
	// It needs no scheduler. A drainer would pass over a pod that tolerates its NoSchedule taint.
	pod.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute}}
	return client.Create(ctx, p.api.CoreV1().Pods(p.Namespace), pod)
}

func (p *Pods) createBudget(ctx context.Context, node string) (_ *Budget, err error) {
	budget := &policyv1.PodDisruptionBudget{ObjectMeta: p.meta(names.Blocker, node)}
	budget.Spec.MinAvailable = new(intstr.FromInt32(1))
	budget.Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{names.IdleName: budget.Name}}
	if budget.OwnerReferences, err = p.installation(ctx); err != nil {
		return nil, err
	}
	if budget, err = p.api.PolicyV1().PodDisruptionBudgets(p.Namespace).Create(ctx, budget, metav1.CreateOptions{}); err != nil {
		return nil, err
	}
	return budgetOf(budget), nil
}

// Unblock removes a node's blocker and its budget.
func (p *Pods) Unblock(ctx context.Context, node string) error {
	if err := p.Remove(ctx, p.Blocker(node)); err != nil || p.Budget(node) == nil {
		return err
	}
	return client.Delete(ctx, p.api.PolicyV1().PodDisruptionBudgets(p.Namespace), names.IdlePod(names.Blocker, p.Driver, node))
}

// Remove deletes a pod, which may be nil. It has no work to finish, so a dead node need not confirm that.
func (p *Pods) Remove(ctx context.Context, pod *model.IdlePod) error {
	if pod == nil {
		return nil
	}
	now := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}
	return client.Failure(p.api.CoreV1().Pods(p.Namespace).Delete(ctx, pod.Name, now), "delete pod "+pod.Name)
}

// Reserve makes a placeholder that needs what a claim's pod does, which may be nil, and a node with the driver and no held data.
func (p *Pods) Reserve(ctx context.Context, claim string, like *corev1.Pod) (err error) {
	pod := p.pod(names.Placeholder, claim)
	if pod.OwnerReferences, err = p.installation(ctx); err != nil {
		return err
	}
	pod.Spec.NodeSelector = map[string]string{names.ReadyLabel(p.Driver): "true"}
	blockers := &metav1.LabelSelector{MatchLabels: map[string]string{names.DriverLabel: p.Driver, names.IdleLabel: names.Blocker}}
	pod.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{TopologyKey: corev1.LabelHostname, LabelSelector: blockers}},
	}}
	if like != nil {
		imitate(&pod.Spec, like)
	}
	return client.Create(ctx, p.api.CoreV1().Pods(p.Namespace), pod)
}

func imitate(spec *corev1.PodSpec, like *corev1.Pod) {
	maps.Copy(spec.NodeSelector, like.Spec.NodeSelector)
	spec.Affinity.NodeAffinity = ptr.Deref(like.Spec.Affinity, corev1.Affinity{}).NodeAffinity
	spec.Tolerations = slices.Clone(like.Spec.Tolerations)
	// Extended resources must have limits, and any other may.
	needs := resourcehelpers.PodRequests(like, resourcehelpers.PodResourcesOptions{})
	for name, least := range leastRequests() {
		if amount := needs[name]; amount.Cmp(least) < 0 {
			needs[name] = least
		}
	}
	spec.Containers[0].Resources = corev1.ResourceRequirements{Requests: needs, Limits: needs}
}

func leastRequests() corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1m"), corev1.ResourceMemory: resource.MustParse("16Mi")}
}

// pod passes the restricted Pod Security level.
func (p *Pods) pod(role, subject string) *corev1.Pod {
	meta := p.meta(role, subject)
	meta.Labels = labels.Merge(p.Pod.Labels, meta.Labels)
	meta.Annotations = labels.Merge(p.Pod.Annotations, meta.Annotations)
	return &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{
		ServiceAccountName:            p.ServiceAccount,
		AutomountServiceAccountToken:  new(false),
		EnableServiceLinks:            new(false),
		TerminationGracePeriodSeconds: new(int64(1)),
		Containers: []corev1.Container{{
			Name:      role,
			Image:     p.Image,
			Command:   []string{"/mover", "idle"},
			Resources: p.Pod.ResourcesOr(leastRequests()),
			SecurityContext: &corev1.SecurityContext{
				RunAsNonRoot: new(true), RunAsUser: new(int64(65532)), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
				Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
				SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
			},
		}},
	}}
}
