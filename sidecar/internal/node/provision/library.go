package provision

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v10/controller"
	librarymetrics "sigs.k8s.io/sig-storage-lib-external-provisioner/v10/controller/metrics"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

var (
	_ controller.Qualifier        = (*Provisioner)(nil)
	_ controller.DeletionGuard    = (*Provisioner)(nil)
	_ controller.BlockProvisioner = (*Provisioner)(nil)
)

// The library's constructor adds the core types to client-go's global scheme,
// which has them already. Any request that is being encoded meanwhile reads the
// same maps, and that ends the process.
func init() {
	add := corev1.AddToScheme
	corev1.AddToScheme = func(s *runtime.Scheme) error {
		if s == scheme.Scheme {
			return nil
		}
		return add(s)
	}
}

// A library is the provisioner library's controller behind its fence.
type library struct {
	*controller.ProvisionController
	claims, volumes *window
}

func newLibrary(logger klog.Logger, p *Provisioner) *library {
	byUID := p.Local.Claims.IndexBy(func(c *state.Claim) string { return string(c.UID) })
	l := &library{
		claims: newWindow(func(uid string) (any, bool) {
			c := byUID.Any(uid)
			if c == nil || c.Selected != p.Local.NodeName {
				return nil, false
			}
			return withSelectedNode(c), true
		}),
		volumes: newWindow(p.admittedVolume),
	}
	classes := newWindow(func(name string) (any, bool) {
		if class := p.Local.Class(name); class != nil {
			return class.StorageClass, true
		}
		return nil, false
	})

	m := librarymetrics.New("controller")
	p.Registry.MustRegister(
		m.PersistentVolumeClaimProvisionTotal, m.PersistentVolumeClaimProvisionFailedTotal, m.PersistentVolumeClaimProvisionDurationSeconds,
		m.PersistentVolumeDeleteTotal, m.PersistentVolumeDeleteFailedTotal, m.PersistentVolumeDeleteDurationSeconds,
	)
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[any](p.RetryStart, p.RetryMax)
	client := fencedClient{p.Local.API, fencedCore{p.Local.API.CoreV1(), p}}
	l.ProvisionController = controller.NewProvisionController(logger, client, p.Local.Driver.Name, p,
		controller.ClaimsInformer(l.claims), controller.VolumesInformer(l.volumes), controller.ClassesInformer(classes),
		controller.NodesLister(anyNode{}),
		controller.LeaderElection(false),
		controller.AddFinalizer(true),                                               // Its default strips the finalizer.
		controller.FailedProvisionThreshold(0), controller.FailedDeleteThreshold(0), // Never give up.
		controller.CreateProvisionedPVLimiter(backoff), // Its other store deletes volumes on its own.
		controller.RateLimiter(backoff),
		controller.Threadiness(p.Workers),
		controller.MetricsInstance(m),
	)
	return l
}

// withSelectedNode spells the annotation the one way that the library always reads.
func withSelectedNode(c *state.Claim) *corev1.PersistentVolumeClaim {
	if c.Object.Annotations[names.SelectedNode] == c.Selected {
		return c.Object
	}
	pvc := c.Object.DeepCopy()
	pvc.Annotations[names.SelectedNode] = c.Selected
	return pvc
}

// A window poses as an informer. The library looks objects up through it, and
// hears of one only when we offer it, so that unrelated updates do not defeat its
// backoff. Its own writes to the cache, which can be stale or invented, go nowhere.
type window struct {
	toolscache.SharedIndexInformer // Never started; it backs the methods that are not used.
	store                          lookup
	handler                        toolscache.ResourceEventHandler
}

func newWindow(find func(key string) (any, bool)) *window {
	idle := toolscache.NewSharedIndexInformer(&toolscache.ListWatch{}, nil, 0, toolscache.Indexers{})
	return &window{SharedIndexInformer: idle, store: lookup{idle.GetIndexer(), find}}
}

func (w *window) offer(object metav1.Object) { w.handler.OnAdd(object, false) }

func (w *window) GetStore() toolscache.Store     { return w.store }
func (w *window) GetIndexer() toolscache.Indexer { return w.store }
func (*window) HasSynced() bool                  { return true }

func (w *window) AddEventHandlerWithResyncPeriod(h toolscache.ResourceEventHandler, _ time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	w.handler = h
	return nil, nil
}

type lookup struct {
	toolscache.Indexer
	find func(key string) (any, bool)
}

func (lookup) Add(any) error    { return nil }
func (lookup) Update(any) error { return nil }

func (l lookup) GetByKey(key string) (any, bool, error) {
	object, found := l.find(key)
	return object, found, nil
}

func (l lookup) ByIndex(_, key string) ([]any, error) {
	if object, found := l.find(key); found {
		return []any{object}, nil
	}
	return nil, nil
}

// anyNode finds every node. Told NotFound, the library would release the claim.
type anyNode struct{}

func (anyNode) List(labels.Selector) ([]*corev1.Node, error) { return nil, nil }
func (anyNode) Get(name string) (*corev1.Node, error) {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}, nil
}

type fencedClient struct {
	kubernetes.Interface
	core fencedCore
}

func (c fencedClient) CoreV1() typedcorev1.CoreV1Interface { return c.core }

type fencedCore struct {
	typedcorev1.CoreV1Interface
	p *Provisioner
}

func (c fencedCore) PersistentVolumes() typedcorev1.PersistentVolumeInterface {
	return fencedVolumes{c.CoreV1Interface.PersistentVolumes(), c.p}
}

func (c fencedCore) Events(namespace string) typedcorev1.EventInterface {
	return yieldingEvents{c.p.EventAPI.Events(namespace), c.p.rush}
}

type fencedVolumes struct {
	typedcorev1.PersistentVolumeInterface
	p *Provisioner
}

// Create has nothing left to do. The library would take any PV of the same name
// for its own, so Provision has had the journal write it.
func (fencedVolumes) Create(_ context.Context, pv *corev1.PersistentVolume, _ metav1.CreateOptions) (*corev1.PersistentVolume, error) {
	return pv, nil
}

// Delete adds the precondition that the library leaves out.
func (v fencedVolumes) Delete(ctx context.Context, name string, _ metav1.DeleteOptions) error {
	defer v.p.begin()()
	uid, admitted := v.p.admitted.Get(name)
	if !admitted {
		return nil
	}
	err := v.PersistentVolumeInterface.Delete(ctx, name, *metav1.NewPreconditionDeleteOptions(string(uid)))
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func (v fencedVolumes) Patch(
	ctx context.Context, name string, kind types.PatchType, data []byte, o metav1.PatchOptions, subresources ...string,
) (*corev1.PersistentVolume, error) {
	defer v.p.begin()()
	return v.PersistentVolumeInterface.Patch(ctx, name, kind, data, o, subresources...)
}
