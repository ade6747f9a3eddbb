package move

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// An object is a pointer to an API type.
type object[T any] interface {
	*T
	metav1.Object
	DeepCopy() *T
}

// A memory is the API of one kind, with versions, preconditions and finalizers. Each call may go wrong as the world sees fit.
type memory[T any, P object[T]] struct {
	w       *world
	objects map[string]*T
	// held reports whether a deleted object must stay, besides for its finalizers.
	held func(*T, metav1.DeleteOptions) bool
}

func newMemory[T any, P object[T]](w *world, held func(*T, metav1.DeleteOptions) bool) *memory[T, P] {
	return &memory[T, P]{w: w, objects: map[string]*T{}, held: held}
}

var anyResource = schema.GroupResource{Resource: "objects"}

// all returns the stored objects themselves, in order.
func (m *memory[T, P]) all() (all []*T) {
	for _, name := range slices.Sorted(maps.Keys(m.objects)) {
		all = append(all, m.objects[name])
	}
	return all
}

// put stores an object under a new version.
func (m *memory[T, P]) put(stored P) {
	m.w.version++
	stored.SetResourceVersion(fmt.Sprint(m.w.version))
	stored.SetUID(cmp.Or(stored.GetUID(), types.UID(fmt.Sprint("uid-", m.w.version))))
	if created := stored.GetCreationTimestamp(); created.IsZero() {
		stored.SetCreationTimestamp(metav1.Now())
	}
	m.objects[stored.GetName()] = stored
}

// drop deletes an object as far as it can be now.
func (m *memory[T, P]) drop(stored P, options metav1.DeleteOptions) {
	if len(stored.GetFinalizers()) == 0 && (m.held == nil || !m.held(stored, options)) {
		delete(m.objects, stored.GetName())
	} else if stored.GetDeletionTimestamp() == nil {
		stored.SetDeletionTimestamp(new(metav1.Now()))
		m.put(stored)
	}
}

// collect removes the deleted objects that nothing holds any longer.
func (m *memory[T, P]) collect() {
	for _, stored := range m.all() {
		if P(stored).GetDeletionTimestamp() != nil {
			m.drop(stored, metav1.DeleteOptions{})
		}
	}
}

func (m *memory[T, P]) Get(_ context.Context, name string, _ metav1.GetOptions) (found *T, err error) {
	if err := m.w.read(); err != nil {
		return nil, err
	}
	if m.objects[name] == nil {
		return nil, apierrors.NewNotFound(anyResource, name)
	}
	return P(m.objects[name]).DeepCopy(), nil
}

func (m *memory[T, P]) Create(_ context.Context, sent *T, options metav1.CreateOptions) (*T, error) {
	next := P(P(sent).DeepCopy())
	if len(options.DryRun) > 0 {
		return next, m.w.read()
	}
	err := m.w.write("create "+next.GetName(), func() error {
		if m.objects[next.GetName()] != nil {
			return apierrors.NewAlreadyExists(anyResource, next.GetName())
		}
		m.put(next)
		return nil
	})
	return next.DeepCopy(), err
}

func (m *memory[T, P]) Update(_ context.Context, sent *T, _ metav1.UpdateOptions) (*T, error) {
	next := P(P(sent).DeepCopy())
	err := m.w.write("update "+next.GetName(), func() error {
		switch stored := m.objects[next.GetName()]; {
		case stored == nil:
			return apierrors.NewNotFound(anyResource, next.GetName())
		case P(stored).GetResourceVersion() != next.GetResourceVersion():
			return apierrors.NewConflict(anyResource, next.GetName(), errors.New("it has changed"))
		}
		m.put(next)
		return nil
	})
	return next.DeepCopy(), err
}

func (m *memory[T, P]) Delete(_ context.Context, name string, options metav1.DeleteOptions) error {
	return m.w.write("delete "+name, func() error {
		switch stored := m.objects[name]; {
		case stored == nil:
			return apierrors.NewNotFound(anyResource, name)
		case options.Preconditions != nil && P(stored).GetResourceVersion() != *options.Preconditions.ResourceVersion:
			return apierrors.NewConflict(anyResource, name, errors.New("it has changed"))
		default:
			m.drop(stored, options)
			return nil
		}
	})
}

func (m *memory[T, P]) UpdateStatus(ctx context.Context, sent *T, options metav1.UpdateOptions) (*T, error) {
	return m.Update(ctx, sent, options)
}

// backUp returns a function that takes the objects back to what they are now.
func (m *memory[T, P]) backUp() (restore func()) {
	saved := map[string]*T{}
	for name, stored := range m.objects {
		saved[name] = P(stored).DeepCopy()
	}
	return func() { m.objects = saved }
}

// podMemory can also list.
type podMemory struct {
	*memory[corev1.Pod, *corev1.Pod]
}

func (m podMemory) List(_ context.Context, options metav1.ListOptions) (*corev1.PodList, error) {
	if err := m.w.read(); err != nil {
		return nil, err
	}
	selector, err := labels.Parse(options.LabelSelector)
	if err != nil {
		return nil, err
	}
	list := &corev1.PodList{}
	for _, pod := range m.all() {
		if selector.Matches(labels.Set(pod.Labels)) {
			list.Items = append(list.Items, *pod.DeepCopy())
		}
	}
	return list, nil
}

// Patch takes the one patch that a pod gets.
func (m podMemory) Patch(_ context.Context, name string, _ types.PatchType, patch []byte, options metav1.PatchOptions, _ ...string) (*corev1.Pod, error) {
	return nil, m.w.write("patch "+name, func() error {
		pod := m.objects[name]
		if pod == nil {
			return apierrors.NewNotFound(anyResource, name)
		}
		if len(options.DryRun) > 0 {
			return nil
		}
		return json.Unmarshal(patch, pod)
	})
}
