package main

import (
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/restmapper"
)

// A kind is a kind of object that a command can be given.
type kind struct {
	schema.GroupVersionKind
	short string
	scope meta.RESTScope
}

var (
	podKind         = kind{corev1.SchemeGroupVersion.WithKind("Pod"), "po", meta.RESTScopeNamespace}
	claimKind       = kind{corev1.SchemeGroupVersion.WithKind("PersistentVolumeClaim"), "pvc", meta.RESTScopeNamespace}
	volumeKind      = kind{corev1.SchemeGroupVersion.WithKind("PersistentVolume"), "pv", meta.RESTScopeRoot}
	nodeKind        = kind{corev1.SchemeGroupVersion.WithKind("Node"), "no", meta.RESTScopeRoot}
	statefulSetKind = kind{appsv1.SchemeGroupVersion.WithKind("StatefulSet"), "sts", meta.RESTScopeNamespace}
	deploymentKind  = kind{appsv1.SchemeGroupVersion.WithKind("Deployment"), "deploy", meta.RESTScopeNamespace}
	snapshotKind    = kind{snapshotv1.SchemeGroupVersion.WithKind("VolumeSnapshot"), "vs", meta.RESTScopeNamespace}

	kinds = []kind{podKind, claimKind, volumeKind, nodeKind, statefulSetKind, deploymentKind, snapshotKind}
)

func (k kind) namespaced() bool { return k.scope == meta.RESTScopeNamespace }

func (k kind) resource() schema.GroupVersionResource {
	plural, _ := meta.UnsafeGuessKindToResource(k.GroupVersionKind) // It is right for all of ours.
	return plural
}

// findKind reads kubectl's RESOURCE[.VERSION][.GROUP].
func findKind(spelling string) (k kind, found bool) {
	partial := schema.ParseGroupResource(normalize(spelling))
	version, group, _ := strings.Cut(partial.Group, ".")
	mapper := newMapper()
	named, err := mapper.KindFor(schema.GroupVersionResource{Group: group, Version: version, Resource: partial.Resource})
	if err != nil {
		named, err = mapper.KindFor(partial.WithVersion(""))
	}
	if err != nil {
		return kind{}, false
	}
	return kinds[slices.IndexFunc(kinds, func(k kind) bool { return k.GroupVersionKind == named })], true
}

// newMapper knows our kinds alone, and asks no cluster. So a slip is caught before
// there is a connection, and no custom resource can take over a short name.
func newMapper() meta.RESTMapper {
	mapper := meta.NewDefaultRESTMapper(nil)
	var catalog shortNames
	for _, k := range kinds {
		mapper.Add(k.GroupVersionKind, k.scope)
		catalog.lists = append(catalog.lists, &metav1.APIResourceList{
			GroupVersion: k.GroupVersion().String(),
			APIResources: []metav1.APIResource{{Name: k.resource().Resource, ShortNames: []string{k.short, k.short + "s"}}},
		})
	}
	return restmapper.NewShortcutExpander(mapper, catalog, nil)
}

// shortNames answers the one question that the shortcut expander puts to discovery.
type shortNames struct {
	discovery.DiscoveryInterface
	lists []*metav1.APIResourceList
}

func (s shortNames) ServerGroupsAndResources() ([]*metav1.APIGroup, []*metav1.APIResourceList, error) {
	return nil, s.lists, nil
}
