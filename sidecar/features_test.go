package sidecar

import (
	"path"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/apiconn"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/kube/rbac"
)

// grantWithout allows all but one "VERB RESOURCE".
func grantWithout(t *testing.T, c Config, denied string) rbac.Grant {
	api := fake.NewSimpleClientset()
	api.PrependReactor("create", "selfsubjectaccessreviews", func(action clienttesting.Action) (bool, runtime.Object, error) {
		review := action.(clienttesting.CreateAction).GetObject().(*authorizationv1.SelfSubjectAccessReview)
		asked := review.Spec.ResourceAttributes
		review.Status.Allowed = asked.Verb+" "+path.Join(asked.Resource, asked.Subresource) != denied
		return true, review, nil
	})
	all := &clients{Connection: &apiconn.Connection{}, unthrottled: api}
	grant, err := all.reviewer(c, rbac.Provision, optionalRules(c)...).Await(t.Context(), func(string) {})
	if err != nil {
		t.Fatal(err)
	}
	return grant
}

func TestFlagsAndPermissionsChooseTheFeatures(t *testing.T) {
	always := []string{"inventory", "poller", "provision", "everynode", "audit"}
	defaults := func(*Config) {}
	extras := func(c *Config) { c.EnableCapacity, c.EnableResize, c.EnableModify = true, true, true }
	for name, tc := range map[string]struct {
		flags        func(*Config)
		denied, want string
	}{
		"defaults":            {defaults, "", "readiness heartbeat election"},
		"all extras":          {extras, "", "capacity readiness expand modify heartbeat election"},
		"no status":           {extras, "patch persistentvolumeclaims/status", "capacity readiness heartbeat election"},
		"no capacity":         {extras, "create csistoragecapacities", "readiness expand modify heartbeat election"},
		"no labels":           {defaults, "patch nodes", "heartbeat election"},
		"no Leases":           {defaults, "update leases", "readiness standalone retain"},
		"may not coordinate":  {defaults, "get csinodes", "readiness heartbeat standalone retain"},
		"need not coordinate": {func(c *Config) { c.Coordinator = false }, "get csinodes", "readiness heartbeat election"},
		"no routing":          {func(c *Config) { c.Routing = false }, "", "readiness heartbeat standalone retain"},
	} {
		c := DefaultConfig()
		tc.flags(&c)
		s := &connection{process: &process{config: c}, grant: grantWithout(t, c, tc.denied)}
		s.routed = s.wantsRouting()
		running := sets.New[string]()
		for _, f := range features {
			if f.runsOn(s) {
				running.Insert(f.name)
			}
		}
		if want := sets.New(strings.Fields(tc.want)...).Insert(always...); !running.Equal(want) {
			t.Errorf("%s: %v run, want %v", name, sets.List(running), sets.List(want))
		}
	}
}
