package volume

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-node-provisioner/csi-node-provisioner/csiclient"
)

func plan(can csiclient.Capabilities, parameters map[string]string, modes ...corev1.PersistentVolumeAccessMode) (Plan, error) {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "u-1", Annotations: map[string]string{"team": "blue", "sly": "${pvc.name}"}},
		Spec:       corev1.PersistentVolumeClaimSpec{AccessModes: modes},
	}
	planner := NewPlanner(Settings{NamePrefix: "pvc", NameUIDLength: -1, DefaultFSType: "ext4"}, csiclient.Info{Name: "d", Can: can}, "node")
	return planner.Plan(Order{Claim: claim, Class: &storagev1.StorageClass{Parameters: parameters}})
}

// pairs parses "key=value key=value", in which @ stands for the reserved prefix.
func pairs(spec string) map[string]string {
	parameters := map[string]string{}
	for pair := range strings.FieldsSeq(strings.ReplaceAll(spec, "@", prefix)) {
		key, value, _ := strings.Cut(pair, "=")
		parameters[key] = value
	}
	return parameters
}

func TestProvisionerSecret(t *testing.T) {
	for spec, want := range map[string]string{
		"@provisioner-secret-name=${pv.name}.${pvc.name} @provisioner-secret-namespace=${pvc.namespace}":    "shop/pvc-u-1.data",
		"@secret-name=${pvc.annotations['team']} @secret-namespace=${pv.name}":                              "pvc-u-1/blue",
		"@secret-name=all @secret-namespace=x csiProvisionerSecretName=old csiProvisionerSecretNamespace=y": "y/old",

		"@provisioner-secret-name=a":                                     "must give both",
		"@secret-name= @secret-namespace=x":                              "neither may be empty",
		"@secret-name=a @secret-namespace=${pvc.name}":                   "no value for ${pvc.name}",
		"@secret-name=a @secret-namespace=${pvc.annotations['team']}":    "no value for",
		"@secret-name=${pvc.annotations['absent']} @secret-namespace=x":  "no value for",
		"@secret-name=${pvc.annotations['sly']} @secret-namespace=x":     "not a valid name",
		"@node-stage-secret-name=a csiNodeStageSecretNamespace=x":        "keep one",
		"@node-expand-secret-name=UPPER @node-expand-secret-namespace=x": "node-expand-secret-name",
		"@pvc/name=forged":       "unknown parameter",
		"FSType=xfs @fstype=xfs": "more than once",
	} {
		got := ""
		if p, err := plan(csiclient.Capabilities{}, pairs(spec)); err != nil {
			got = err.Error()
		} else {
			got = p.Secret.Namespace + "/" + p.Secret.Name
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", spec, got, want)
		}
	}
}

func TestLegacyParametersAreHonouredAndForwarded(t *testing.T) {
	p, err := plan(csiclient.Capabilities{}, pairs("fsType=xfs csiNodeStageSecretName=a csiNodeStageSecretNamespace=b"))
	if err != nil || p.PV.Spec.CSI.FSType != "xfs" || p.PV.Spec.CSI.NodeStageSecretRef.Name != "a" || len(p.Request.GetParameters()) != 3 {
		t.Errorf("got %+v, %v", p, err)
	}
	if p, _ := plan(csiclient.Capabilities{}, nil); p.PV.Spec.CSI.FSType != "ext4" {
		t.Errorf("the default file system is %q", p.PV.Spec.CSI.FSType)
	}
}

func TestAccessModes(t *testing.T) {
	type mode = csi.VolumeCapability_AccessMode_Mode
	modes := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce, corev1.ReadWriteOncePod, corev1.ReadOnlyMany, corev1.ReadWriteMany}
	for multiWriter, want := range map[bool]string{
		false: "SINGLE_NODE_WRITER SINGLE_NODE_WRITER MULTI_NODE_READER_ONLY MULTI_NODE_MULTI_WRITER",
		true:  "SINGLE_NODE_MULTI_WRITER SINGLE_NODE_SINGLE_WRITER MULTI_NODE_READER_ONLY MULTI_NODE_MULTI_WRITER",
	} {
		p, err := plan(csiclient.Capabilities{SingleNodeMultiWriter: multiWriter}, nil, modes...)
		var got []string
		for _, capability := range p.Request.GetVolumeCapabilities() {
			got = append(got, mode.String(capability.GetAccessMode().GetMode()))
		}
		if err != nil || strings.Join(got, " ") != want {
			t.Errorf("got %v and %v, want %s", got, err, want)
		}
	}
}

func TestTopologyCapabilityNeedsASegment(t *testing.T) {
	if _, err := plan(csiclient.Capabilities{Topology: true}, nil); err == nil || !strings.Contains(err.Error(), "NodeGetInfo") {
		t.Errorf("got %v", err)
	}
}

func FuzzSecretTemplates(f *testing.F) {
	f.Add("${pvc.annotations['k']}-${pv.name}", "${pvc.namespace}", "v")
	f.Add("$$${", "${}", "../x")
	f.Fuzz(func(t *testing.T, name, namespace, annotation string) {
		resolve := func(annotation string) (*corev1.SecretReference, error) {
			claim := &metav1.ObjectMeta{Namespace: "shop", Name: annotation, Annotations: map[string]string{"k": annotation}}
			return provisionerSecret.resolve(map[string]string{fallbackKeys.name: name, fallbackKeys.namespace: namespace}, "pvc-1", claim)
		}
		ref, err := resolve(annotation)
		if err != nil {
			return
		}
		if len(validation.IsDNS1123Subdomain(ref.Name))+len(validation.IsDNS1123Label(ref.Namespace)) > 0 {
			t.Errorf("resolved to %v", ref)
		}
		if other, err := resolve("other"); err == nil && other.Namespace != ref.Namespace {
			t.Errorf("a claim's owner chose the namespace: %q or %q", ref.Namespace, other.Namespace)
		}
	})
}
