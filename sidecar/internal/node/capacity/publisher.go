package capacity

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	typed "k8s.io/client-go/kubernetes/typed/storage/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/metrics"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

type object = storagev1.CSIStorageCapacity

// watchLag is the longest that we trust our own last write over the cache.
const watchLag = 5 * time.Second

// PublisherOptions are a Publisher's dependencies.
type PublisherOptions struct {
	Local  *state.View
	Poller *Poller
	// API serves writes, and Watch the long-lived watch.
	API, Watch typed.CSIStorageCapacityInterface
	// Owners are set on each object, so that it goes when they do.
	Owners               []metav1.OwnerReference
	Workers              int
	RetryStart, RetryMax time.Duration
}

// A Publisher keeps one CSIStorageCapacity per class. It takes over the objects
// that external-provisioner or an earlier run left for this node, so there is never a gap.
type Publisher struct {
	PublisherOptions
	labels  labels.Set
	Objects *cache.Cache[object]
	byClass *cache.Index[object]
	classes *loop.Loop[string]

	locks   loop.Locks
	written loop.Map[string, written]
	// creates paces a class whose objects keep being deleted, or changed by admission.
	creates *loop.Damper
}

type written struct {
	*object
	at time.Time
}

// NewPublisher returns a publisher. The caller runs its Objects.
func NewPublisher(o PublisherOptions) *Publisher {
	p := &Publisher{PublisherOptions: o, creates: loop.NewDamper(4, 30*time.Second), labels: labels.Set{
		names.CapacityDriver:    o.Local.Driver.Name,
		names.CapacityManagedBy: names.ManagedBy(o.Local.NodeName),
	}}
	p.Objects = cache.New(o.Watch, cache.Selector{Labels: p.labels.String()}, cache.Whole[object])
	p.byClass = p.Objects.IndexBy(func(c *object) string { return c.StorageClassName })
	p.classes = loop.New(p.sync, loop.Options{Name: "csistoragecapacity", Workers: o.Workers, RetryStart: o.RetryStart, RetryMax: o.RetryMax})
	p.classes.Resync(func() []string { return o.Poller.states.Keys() })
	p.Objects.OnEach(func(c *object) { p.classes.Add(c.StorageClassName) })
	o.Poller.OnMeasured(func(class string, _ bool) { p.classes.Add(class) })
	o.Local.OnNodeChange(func() {
		for _, class := range o.Local.OwnClasses() {
			p.classes.Add(class.Name)
		}
	})
	return p
}

// Run publishes until ctx ends. The objects stay, for the next run to adopt.
func (p *Publisher) Run(ctx context.Context) { p.classes.Run(ctx) }

// Complete reports whether every class that should have an object has one.
func (p *Publisher) Complete() bool { return p.current() == p.goal() }

// Gauges returns the counts that external-provisioner exports.
func (p *Publisher) Gauges() metrics.Capacity {
	return metrics.Capacity{Goal: p.goal, Current: p.current, Obsolete: func() int { return p.Objects.Len() - p.current() }}
}

func (p *Publisher) wanted() []*model.Class {
	return slices.DeleteFunc(p.Local.OwnClasses(), func(c *model.Class) bool { return !p.Poller.Published(c) })
}

func (p *Publisher) goal() int { return len(p.wanted()) }

func (p *Publisher) current() int {
	return len(slices.DeleteFunc(p.wanted(), func(c *model.Class) bool { return p.byClass.Count(c.Name) == 0 }))
}

func (p *Publisher) sync(ctx context.Context, name string) (again time.Duration, err error) {
	defer p.locks.Lock(name)()
	existing, again := p.existing(name)
	class := p.Local.Class(name)
	node := p.Local.Node()
	if class == nil || node == nil || !p.Poller.Published(class) {
		return again, p.delete(ctx, existing)
	}
	space, _ := p.Poller.Space(name)
	if space.Free == nil {
		return again, nil // Until there is a figure, an inherited one is better than none.
	}

	// An object's topology cannot be changed, so one with another is replaced.
	want := &object{
		ObjectMeta:       metav1.ObjectMeta{GenerateName: "csisc-", Labels: p.labels},
		StorageClassName: name,
		NodeTopology:     p.selector(node),
	}
	var have *object
	sameTopology := func(c *object) bool { return equality.Semantic.DeepEqual(c.NodeTopology, want.NodeTopology) }
	if i := slices.IndexFunc(existing, sameTopology); i >= 0 {
		have = existing[i]
		want = have.DeepCopy()
		existing = slices.Delete(existing, i, i+1)
	}
	metav1.SetMetaDataAnnotation(&want.ObjectMeta, names.Publisher, node.Name)
	want.OwnerReferences = p.Owners
	want.Capacity = quantity(space.Free)
	want.MaximumVolumeSize = quantity(space.Largest)
	if !equality.Semantic.DeepEqual(have, want) {
		if err := p.save(ctx, want); err != nil {
			return 0, err
		}
	}
	return again, p.delete(ctx, existing)
}

// existing returns a class's objects, oldest first. While it has to stand in for
// the cache with our last write, it also says when to look again.
func (p *Publisher) existing(class string) (objects []*object, again time.Duration) {
	objects = p.byClass.Get(class)
	if last, found := p.written.Get(class); found {
		arrived := slices.ContainsFunc(objects, func(c *object) bool { return c.ResourceVersion == last.ResourceVersion })
		again = watchLag - time.Since(last.at)
		if arrived || again <= 0 {
			p.written.Delete(class)
			again = 0
		} else {
			objects = append(slices.DeleteFunc(objects, func(c *object) bool { return c.Name == last.Name }), last.object)
		}
	}
	slices.SortFunc(objects, func(a, b *object) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	return objects, again
}

// selector picks out this node. Without a topology, an empty one would offer our capacity on every node.
func (p *Publisher) selector(node *model.Node) *metav1.LabelSelector {
	hostname, labelled := node.Labels[corev1.LabelHostname]
	if len(p.Local.Driver.Segment) == 0 && labelled {
		return &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelHostname: hostname}}
	}
	return &metav1.LabelSelector{MatchLabels: p.Local.Driver.Segment}
}

func (p *Publisher) save(ctx context.Context, c *object) (err error) {
	class := c.StorageClassName
	p.written.Delete(class)
	if c.Name == "" {
		if err := p.creates.Check(class); err != nil {
			return err
		}
		c, err = p.API.Create(ctx, c, metav1.CreateOptions{})
		if err == nil {
			p.creates.Count(class)
		}
	} else {
		c, err = p.API.Update(ctx, c, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("publish the capacity of class %s: %w", class, err)
	}
	p.written.Set(class, written{cache.Whole(c), time.Now()})
	return nil
}

func (p *Publisher) delete(ctx context.Context, objects []*object) (errs error) {
	for _, c := range objects {
		err := p.API.Delete(ctx, c.Name, metav1.DeleteOptions{})
		errs = errors.Join(errs, client.Failure(err, "delete CSIStorageCapacity "+c.Name))
	}
	return errs
}

func quantity(bytes *int64) *resource.Quantity {
	if bytes == nil {
		return nil
	}
	return resource.NewQuantity(*bytes, resource.BinarySI)
}
