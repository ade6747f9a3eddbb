package volume

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/model"
	"github.com/csi-node-provisioner/csi-node-provisioner/sidecar/internal/names"
)

func TestOnlySecretsThatTheClassWouldGiveAreExpected(t *testing.T) {
	const (
		perClaim  = "@node-stage-secret-name=${pvc.name} @node-stage-secret-namespace=${pvc.namespace}"
		perVolume = "@secret-name=${pv.name} @secret-namespace=storage"
		annotated = "@secret-name=${pvc.annotations['team']} @secret-namespace=${pvc.namespace}"
	)
	type pv = corev1.PersistentVolume
	stage := func(namespace, name string) func(*pv) {
		return func(pv *pv) {
			pv.Spec.CSI.NodeStageSecretRef = &corev1.SecretReference{Namespace: namespace, Name: name}
		}
	}
	for name, c := range map[string]struct {
		class  string
		change func(*pv)
		want   string
	}{
		"none":                           {},
		"as planned":                     {class: perClaim},
		"another claim's":                {perClaim, stage("shop", "other"), "shop/other"},
		"where the class has none":       {"", stage("shop", "data"), "shop/data"},
		"for another purpose":            {perClaim, func(pv *pv) { pv.Spec.CSI.NodeExpandSecretRef = pv.Spec.CSI.NodeStageSecretRef }, "shop/data"},
		"for deletion":                   {perVolume, func(pv *pv) { pv.Annotations[names.DeletionSecretName] = "root" }, "storage/root"},
		"with no claim to tell by":       {perClaim, func(pv *pv) { pv.Spec.ClaimRef = nil }, "shop/data"},
		"a name that the owner chose":    {annotated, stage("shop", "any"), ""},
		"but never the namespace":        {annotated, stage("kube-system", "any"), "kube-system/any"},
		"a move's PV has the original's": {perVolume, func(pv *pv) { pv.Annotations[names.StandsFor] = pv.Name; pv.Name = "move-1" }, ""},
	} {
		planned, err := plan(csiclient.Capabilities{}, pairs(c.class))
		if err != nil {
			t.Fatal(err)
		}
		if c.change != nil {
			c.change(planned.PV)
		}
		class := model.ClassOf(&storagev1.StorageClass{Parameters: pairs(c.class)})
		if got := UnexpectedSecret(planned.PV, class); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestSecretsAreListedOnceAndUnexpectedWithoutAClass(t *testing.T) {
	planned, err := plan(csiclient.Capabilities{}, pairs("@secret-name=b @secret-namespace=x @node-stage-secret-name=a @node-stage-secret-namespace=x"))
	if err != nil {
		t.Fatal(err)
	}
	if got := SecretsOf(planned.PV); !slices.Equal(got, []string{"x/a", "x/b"}) {
		t.Errorf("its secrets are %v", got)
	}
	if got := UnexpectedSecret(planned.PV, nil); got != "x/b" {
		t.Errorf("without a class, the first unexpected one is %q", got)
	}
}
