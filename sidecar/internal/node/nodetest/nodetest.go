// Package nodetest gives unit tests a node's view of a fake cluster.
package nodetest

import (
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/fakecluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/driver"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/node/state"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/volume"
)

// View returns the empty view of node "a", which keeps all of the driver's PVs. Its driver is up, and has no client.
func View(api kubernetes.Interface) *state.View {
	info := csiclient.Info{Name: fakecluster.Driver}
	scope := state.Routed("a")
	scope.Labels = ""
	return state.New(state.Options{
		API: api, Watch: api, NodeName: "a", Scope: scope,
		Driver:  &driver.Driver{Info: info},
		Planner: volume.NewPlanner(volume.Settings{NamePrefix: "pvc", NameUIDLength: -1}, info, "a"),
	})
}

// Loaded returns a View that has read these objects once.
func Loaded(t *testing.T, objects ...runtime.Object) *state.View {
	t.Helper()
	local := View(fake.NewSimpleClientset(objects...))
	if err := local.Caches().Load(t.Context()); err != nil {
		t.Fatal(err)
	}
	return local
}
