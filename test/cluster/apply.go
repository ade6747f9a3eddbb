package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/restmapper"
)

// Apply applies YAML documents in order, on the server, as the administrator.
// Objects that need a namespace and name none go to "default".
func (c *Cluster) Apply(ctx context.Context, manifests string) error {
	client, err := dynamic.NewForConfig(c.Config)
	if err != nil {
		return err
	}
	mapper := c.freshMapper()
	decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(manifests))
	for {
		var object unstructured.Unstructured
		switch err := decoder.Decode(&object.Object); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf("parse manifests: %w", err)
		case len(object.Object) == 0:
			continue
		}
		if err := applyObject(ctx, client, mapper, &object); err != nil {
			return fmt.Errorf("apply %s %s: %w", object.GetKind(), object.GetName(), err)
		}
	}
}

func applyObject(ctx context.Context, client dynamic.Interface, mapper meta.RESTMapper, object *unstructured.Unstructured) error {
	kind := object.GroupVersionKind()
	mapping, err := mapper.RESTMapping(kind.GroupKind(), kind.Version)
	if err != nil {
		return err
	}
	var namespace string
	if mapping.Scope.Name() == meta.RESTScopeNameNamespace {
		namespace = cmp.Or(object.GetNamespace(), metav1.NamespaceDefault)
	}
	_, err = client.Resource(mapping.Resource).Namespace(namespace).
		Apply(ctx, object.GetName(), object, metav1.ApplyOptions{FieldManager: "test-cluster", Force: true})
	return err
}

// InstallSnapshotCRDs installs the VolumeSnapshot API at the version in go.mod,
// and returns once it is served. No snapshot controller runs.
func (c *Cluster) InstallSnapshotCRDs(ctx context.Context) error {
	const module, group = "github.com/kubernetes-csi/external-snapshotter/client/v8", "snapshot.storage.k8s.io"
	// A module has no directory until something needs its source.
	if _, err := output(exec.CommandContext(ctx, "go", "mod", "download", module)); err != nil {
		return err
	}
	dir, err := moduleDir(ctx, module)
	if err != nil {
		return err
	}
	for _, resource := range []string{"volumesnapshotclasses", "volumesnapshotcontents", "volumesnapshots"} {
		crd, err := os.ReadFile(filepath.Join(dir, "config", "crd", group+"_"+resource+".yaml"))
		if err != nil {
			return err
		}
		if err := c.Apply(ctx, string(crd)); err != nil {
			return err
		}
		if err := c.awaitResource(ctx, group, resource); err != nil {
			return err
		}
	}
	return nil
}

// InstallMoveAPI installs the VolumeMove CRD, and returns once it is served.
func (c *Cluster) InstallMoveAPI(ctx context.Context) error {
	if err := c.ApplyFile(ctx, "deploy/crds/csi-node-provisioner.io_volumemoves.yaml"); err != nil {
		return err
	}
	return c.awaitResource(ctx, "csi-node-provisioner.io", "volumemoves")
}

// ApplyFile applies a file of this repository.
func (c *Cluster) ApplyFile(ctx context.Context, path string) error {
	root, err := moduleDir(ctx, "")
	if err != nil {
		return err
	}
	manifests, err := os.ReadFile(filepath.Join(root, path))
	if err != nil {
		return err
	}
	return c.Apply(ctx, string(manifests))
}

// awaitResource waits for discovery to list a custom resource, which it does
// only once its definition is established.
func (c *Cluster) awaitResource(ctx context.Context, group, resource string) error {
	return c.APIServer.await(ctx, func(context.Context) error {
		_, err := c.freshMapper().KindFor(schema.GroupVersionResource{Group: group, Resource: resource})
		return err
	})
}

func (c *Cluster) freshMapper() meta.RESTMapper {
	return restmapper.NewDeferredDiscoveryRESTMapper(memory.NewMemCacheClient(c.Client.Discovery()))
}
