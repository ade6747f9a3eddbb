package cache

import (
	"context"
	"slices"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// pages serves one object per page, as a server that cannot stream a list would.
type pages []string

func (p pages) List(_ context.Context, o metav1.ListOptions) (*corev1.NodeList, error) {
	i, _ := strconv.Atoi(o.Continue)
	list := &corev1.NodeList{Items: []corev1.Node{{ObjectMeta: metav1.ObjectMeta{Name: p[i]}}}}
	if i+1 < len(p) {
		list.Continue = strconv.Itoa(i + 1)
	}
	return list, nil
}

func (pages) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	return watch.NewEmptyWatch(), nil
}

func TestListIsPagedTrimmedAndReplaced(t *testing.T) {
	m := New(pages{"apple", "drop", "avocado", "banana"}, Selector{}, func(n *corev1.Node) *string {
		if n.Name == "drop" {
			return nil
		}
		return &n.Name
	})
	byInitial := m.IndexBy(func(name *string) string { return (*name)[:1] })
	var removed []string
	m.OnChange(func(old, current *string) {
		if current == nil {
			removed = append(removed, *old)
		}
	})
	if err := m.Load(t.Context()); err != nil || len(m.List()) != 3 || byInitial.Count("a") != 2 {
		t.Fatalf("loaded %d, %d under a, with error %v", len(m.List()), byInitial.Count("a"), err)
	}

	// What a fresh list lacks was deleted while the watch was down.
	err := m.storeAdapter.Replace([]any{&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "apple"}}}, "")
	slices.Sort(removed)
	if err != nil || !slices.Equal(removed, []string{"avocado", "banana"}) || !slices.Equal(byInitial.Terms(), []string{"a"}) || byInitial.Count("a") != 1 {
		t.Errorf("removed %v, with terms %v and error %v", removed, byInitial.Terms(), err)
	}
}
