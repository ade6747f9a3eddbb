// Package readiness keeps our marks on the sidecar's own Node: the labels that
// say where volumes can be made, and the taint that holds pods back until then.
package readiness

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/client"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/cache"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/loop"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
)

// Options are a Marker's dependencies.
type Options struct {
	Local *state.View
	// Nodes must not share a rate limit with provisioning, which could delay a withdrawal.
	Nodes typedcorev1.NodeInterface
	// HasCapacity reports whether a class has capacity, and whether that is known yet.
	HasCapacity func(class string) (hasCapacity, known bool)
	// Advertised reports whether the node's capacity has been published.
	Advertised func() bool
}

// A Marker labels and untaints the Node.
type Marker struct {
	Options
	// Registration holds the node's CSINode while kubelet lists the driver.
	Registration *cache.Cache[model.Registration]
	task         loop.Task
	mu           sync.Mutex
	withdrawn    bool
	// last is the latest change, and repeats paces it if somebody keeps undoing it.
	last    string
	repeats *loop.Damper
}

// New returns a marker. The caller runs its Registration.
func New(o Options) *Marker {
	m := &Marker{Options: o, repeats: loop.NewDamper(4, 30*time.Second)}
	m.task = loop.NewTask(func(ctx context.Context) (time.Duration, error) { return loop.ResyncPeriod, m.Mark(ctx) }, loop.Options{})
	m.Registration = cache.New(o.Local.Watch.StorageV1().CSINodes(), cache.Named(o.Local.NodeName), model.RegistrationOf(o.Local.Driver.Name))
	m.Registration.OnEach(func(*model.Registration) { m.Changed() })
	o.Local.Self.OnEach(func(*model.Node) { m.Changed() })
	o.Local.OnOwnClass(func(string) { m.Changed() })
	o.Local.Driver.OnChange(m.Changed)
	o.Local.Backoff.OnChange(m.Changed)
	return m
}

// Changed has the marks checked soon.
func (m *Marker) Changed() { m.task.Kick() }

// Run keeps the marks until ctx ends, and then withdraws the labels.
func (m *Marker) Run(ctx context.Context) {
	m.task.Run(ctx)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	if err := m.withdraw(ctx); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot withdraw the node's labels; the coordinator will")
	}
}

// Mark brings the marks up to date before it returns.
func (m *Marker) Mark(ctx context.Context) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	node := m.Local.Node()
	if node == nil || m.withdrawn {
		return nil
	}
	if changes := m.labelChanges(node); len(changes) > 0 {
		if err := m.pace(string(client.Patch(changes))); err != nil {
			return err
		}
		klog.FromContext(ctx).V(2).Info("Changing the node's labels", "labels", changes)
		// The change comes back through the watch, with the version that the taint needs.
		return m.patch(ctx, client.Fields{"metadata": client.Fields{"labels": changes}})
	}
	return m.untaint(ctx, node)
}

// pace returns a loop.Later if we have been making the same change over and over.
func (m *Marker) pace(change string) error {
	if change != m.last {
		m.repeats.Forget(m.last)
		m.last = change
	}
	err := m.repeats.Check(change)
	if err == nil {
		m.repeats.Count(change)
	}
	return err
}

// labelChanges returns the labels to set, and with nil values those to remove.
func (m *Marker) labelChanges(node *model.Node) client.Fields {
	up := m.Local.Serving()
	want := map[string]bool{names.ReadyLabel(m.Local.Driver.Name): up}
	for key := range node.Labels {
		if strings.HasPrefix(key, names.ClassLabelPrefix) {
			want[key] = false // Unless a class accounts for it below.
		}
	}
	for _, class := range m.Local.Classes.List() {
		key := names.ClassLabel(class.Name)
		switch hasCapacity, known := m.HasCapacity(class.Name); {
		case class.Provisioner != m.Local.Driver.Name:
			delete(want, key)
		case class.NamesClassLabel() && up && !known:
			delete(want, key)
		case class.NamesClassLabel():
			want[key] = up && hasCapacity
		}
	}
	changes := client.Fields{}
	for key, wanted := range want {
		if value, set := node.Labels[key]; wanted && value != "true" {
			changes[key] = "true"
		} else if !wanted && set {
			changes[key] = nil
		}
	}
	return changes
}

// untaint removes the startup taint once pods could use the driver. Taints are
// one list, so the write depends on the version that it was read from.
func (m *Marker) untaint(ctx context.Context, node *model.Node) error {
	driver := m.Local.Driver.Name
	if !node.Starting(driver) || !m.usable() {
		return nil
	}
	if err := m.pace("untaint"); err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Removing the startup taint")
	rest := slices.DeleteFunc(slices.Clone(node.Taints), func(t corev1.Taint) bool { return names.IsStartupTaint(t.Key, driver) })
	return m.patch(ctx, client.Fields{
		"metadata": client.Fields{"resourceVersion": node.ResourceVersion},
		"spec":     client.Fields{"taints": rest},
	})
}

// usable reports whether a pod that is sent here now could get its volume, and mount it.
func (m *Marker) usable() bool {
	return m.Local.Serving() && m.Registration.Get(m.Local.NodeName) != nil && m.Advertised()
}

// withdraw does not go by the cache, which may not show our last write.
func (m *Marker) withdraw(ctx context.Context) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.withdrawn = true
	labels := client.Fields{names.ReadyLabel(m.Local.Driver.Name): nil}
	for _, class := range m.Local.OwnClasses() {
		labels[names.ClassLabel(class.Name)] = nil
	}
	return m.patch(ctx, client.Fields{"metadata": client.Fields{"labels": labels}})
}

func (m *Marker) patch(ctx context.Context, fields client.Fields) error {
	err := client.Merge(ctx, m.Nodes, m.Local.NodeName, fields)
	if apierrors.IsConflict(err) {
		m.task.KickAfter(100 * time.Millisecond)
	}
	return client.Failure(err, "patch node "+m.Local.NodeName)
}
