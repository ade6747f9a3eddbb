package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/encoding/protojson"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-node-provisioner/csi-node-provisioner/test/cluster"
	"github.com/csi-node-provisioner/csi-node-provisioner/test/driver"
)

// An order is a class and a claim of it.
type order struct {
	class func(*class)
	claim func(*pvc)
}

// A result is all that a driver and a cluster see of one order, less what differs between any two runs.
type result struct {
	Create *csi.CreateVolumeRequest
	Delete *csi.DeleteVolumeRequest
	PV     *pv
}

func oneOf[T any](dice *rand.Rand, choices ...T) T { return choices[dice.IntN(len(choices))] }

func (w *world) generateOrder(dice *rand.Rand, n *node) order {
	const ours = "csi.storage.k8s.io/"
	values := map[string]string{}
	for range dice.IntN(4) {
		kind := oneOf(dice, "provisioner-", "node-stage-", "node-publish-", "controller-publish-", "controller-expand-", "node-expand-", "controller-modify-", "")
		secret := map[string]string{ours + kind + "secret-name": oneOf(dice, "key", "key", "${pvc.namespace}"), ours + kind + "secret-namespace": oneOf(dice, w.name, "${pvc.namespace}")}
		maps.Copy(values, oneOf(dice, secret, secret, secret,
			map[string]string{"Colour": " Deep blue "}, map[string]string{ours + "fstype": "xfs"}, map[string]string{oneOf(dice, "fstype", "fsType"): "ext3"},
			map[string]string{"csiNodeStageSecretName": "${pv.name}", "csiNodeStageSecretNamespace": w.name},
			map[string]string{ours + "node-publish-secret-name": "${pvc.annotations['team']}", ours + "node-publish-secret-namespace": "${pv.name}"},
			oneOf(dice, map[string]string{ours + "unknown": "x"}, map[string]string{ours + "provisioner-secret-name": "half"}, nil)))
	}
	term := func(key string, values ...string) corev1.TopologySelectorTerm {
		return corev1.TopologySelectorTerm{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: key, Values: values}}}
	}
	here := n.config.Topology[w.topologyKey()]
	topologies := oneOf(dice, nil, nil, []corev1.TopologySelectorTerm{term(w.topologyKey(), here)}, []corev1.TopologySelectorTerm{term(w.topologyKey(), "zulu", here, "alfa")})
	options, policy := oneOf(dice, nil, []string{"noatime", "discard"}), oneOf(dice, corev1.PersistentVolumeReclaimDelete, corev1.PersistentVolumeReclaimDelete, corev1.PersistentVolumeReclaimRetain)
	binding := oneOf(dice, storagev1.VolumeBindingImmediate, storagev1.VolumeBindingWaitForFirstConsumer)

	type modes = []corev1.PersistentVolumeAccessMode
	access := oneOf(dice, modes{corev1.ReadWriteOnce}, modes{corev1.ReadWriteOncePod}, modes{corev1.ReadOnlyMany}, modes{corev1.ReadWriteMany}, modes{corev1.ReadWriteOnce, corev1.ReadOnlyMany})
	mode, size := oneOf(dice, corev1.PersistentVolumeFilesystem, corev1.PersistentVolumeFilesystem, corev1.PersistentVolumeBlock), oneOf(dice, "1Gi", "1500M", "2147483649", "1.5Gi")
	source, limited := oneOf(dice, nil, nil, nil, cloneOf("origin"), restoreOf("snap")), dice.IntN(4) == 0
	attributes := dice.IntN(4) == 0 && cluster.AtLeast("1.34")
	return order{
		class: func(c *class) {
			c.Parameters, c.AllowedTopologies, c.MountOptions, c.ReclaimPolicy, c.VolumeBindingMode = values, topologies, options, &policy, &binding
		},
		claim: func(c *pvc) {
			c.Spec.AccessModes, c.Spec.VolumeMode, c.Spec.Resources.Requests = access, &mode, sized(size)
			if limited {
				c.Spec.Resources.Limits = sized("10Gi")
			}
			if attributes {
				c.Spec.VolumeAttributesClassName = new(w.name + "-fast")
			}
			if source != nil {
				source(c)
			}
		},
	}
}

// fulfil sends the orders through whichever sidecar runs on the node.
func (w *world) fulfil(orders []order, n *node) []result {
	results, volumes := make([]result, len(orders)), make([]string, len(orders))
	for i, o := range orders {
		volumes[i] = w.claim(fmt.Sprint("order-", i), "1Gi", on(n), inClass(fmt.Sprint(w.name, "-", i)), note("team", "shop"), o.claim)
	}
	for i, volume := range volumes {
		name := fmt.Sprint("order-", i)
		w.eventually(name+" to be bound or refused", func() bool {
			return w.isBound(name) || slices.ContainsFunc(w.events(name, "ProvisioningFailed"), func(e corev1.Event) bool {
				return "pvc-"+string(e.InvolvedObject.UID) == volume && !strings.Contains(e.Message, "has been modified")
			})
		})
		if w.isBound(name) {
			results[i].PV = w.getPV(volume)
		}
		w.deleteClaim(name)
	}
	for i, volume := range volumes {
		if r := &results[i]; r.PV != nil {
			if r.PV.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
				w.awaitNoPV(volume)
			}
			r.collect(w, n, volume)
		}
	}
	return results
}

// collect adds the driver's requests, and takes out what is particular to the run.
func (r *result) collect(w *world, n *node, volume string) {
	handle := r.PV.Spec.CSI.VolumeHandle
	for _, request := range n.creates() {
		if request.GetName() == volume {
			r.Create = request
		}
	}
	for _, request := range n.deletes() {
		if request.GetVolumeId() == handle {
			r.Delete = &csi.DeleteVolumeRequest{Secrets: request.GetSecrets()}
		}
	}
	create := strings.ReplaceAll(string(must(protojson.Marshal(r.Create))(w)), volume, "VOLUME")
	r.Create = &csi.CreateVolumeRequest{}
	w.check(protojson.Unmarshal([]byte(create), r.Create))

	delete(r.PV.Labels, routeLabel)
	delete(r.PV.Spec.CSI.VolumeAttributes, "storage.kubernetes.io/csiProvisionerIdentity")
	r.PV.Spec.ClaimRef.UID, r.PV.Spec.ClaimRef.ResourceVersion = "", ""
	kept := pv{ObjectMeta: metav1.ObjectMeta{Labels: r.PV.Labels, Annotations: r.PV.Annotations, Finalizers: slices.Sorted(slices.Values(r.PV.Finalizers))}, Spec: r.PV.Spec}
	r.PV = &pv{}
	w.check(json.Unmarshal([]byte(strings.NewReplacer(volume, "VOLUME", handle, "ID").Replace(string(must(json.Marshal(kept))(w)))), r.PV))
}

// This needs external-provisioner, given by path in PEER_SIDECAR.
func TestBothSidecarsMakeTheSameRequestsAndPVs(t *testing.T) {
	peer := os.Getenv("PEER_SIDECAR")
	if peer == "" {
		t.Skip("PEER_SIDECAR is not set")
	}
	t.Parallel()
	for seed, args := range [][]string{nil, {"--strict-topology", "--extra-create-metadata", "--default-fstype=ext4", "--controller-publish-readonly"}} {
		t.Run(fmt.Sprint(args), func(t *testing.T) {
			w := newWorld(t, append(args, "--kube-api-qps=100", "--kube-api-burst=200")...)
			w.class()
			w.secret("key", "open sesame")
			w.secret(w.name, "another")
			if cluster.AtLeast("1.34") {
				w.attributes("fast", "iops")
			}
			n := w.node("a", "1Ti", configured(func(c *driver.Config) { c.NoSingleNodeMultiWriter = seed == 0 }))
			w.bind("origin", n)
			w.snapshot("snap", "origin", n)

			dice, orders := rand.New(rand.NewPCG(uint64(seed), 0)), make([]order, 40)
			for i := range orders {
				orders[i] = w.generateOrder(dice, n)
				w.namedClass(fmt.Sprint(w.name, "-", i), orders[i].class)
			}
			mine := w.fulfil(orders, n)
			w.check(n.sidecar.Stop(w.ctx))
			n.startSidecar(peer)
			theirs := w.fulfil(orders, n)

			made := 0
			for i := range orders {
				if equal(w, fmt.Sprint("order ", i), mine[i], theirs[i]); mine[i].PV != nil {
					made++
				}
			}
			if made < len(orders)/2 || made == len(orders) {
				t.Errorf("%d of %d orders got a volume, which is no fair mix", made, len(orders))
			}
		})
	}
}
