package deploy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/yaml"
)

// An attempt is one write by a sidecar. It is never stored.
type attempt struct {
	// verb is create, update, patch, status (a patch of it), delete or evict.
	verb string
	// object is the whole object for a create. Otherwise it only says which one.
	object, patch string
	// refusal is part of the error, or empty if the write is allowed.
	refusal string
}

const allowed = ""

func (a attempt) try(s *site, client dynamic.Interface) error {
	object := decode[unstructured.Unstructured](s.t, s.expand(a.object))
	resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
	api, ctx := client.Resource(resource).Namespace(object.GetNamespace()), s.t.Context()
	patch, err := yaml.YAMLToJSON([]byte(s.expand(a.patch)))
	must(s.t, err)
	switch a.verb {
	case "create":
		_, err = api.Create(ctx, object, metav1.CreateOptions{DryRun: dryRun})
	case "update":
		// The administrator's dry run works out the patched object.
		object, err = dynamic.NewForConfigOrDie(s.Config).Resource(resource).Namespace(object.GetNamespace()).
			Patch(ctx, object.GetName(), types.MergePatchType, patch, metav1.PatchOptions{DryRun: dryRun})
		must(s.t, err)
		_, err = api.Update(ctx, object, metav1.UpdateOptions{DryRun: dryRun})
	case "patch":
		_, err = api.Patch(ctx, object.GetName(), types.MergePatchType, patch, metav1.PatchOptions{DryRun: dryRun})
	case "status":
		_, err = api.Patch(ctx, object.GetName(), types.MergePatchType, patch, metav1.PatchOptions{DryRun: dryRun}, "status")
	case "evict":
		eviction := decode[unstructured.Unstructured](s.t, "apiVersion: policy/v1\nkind: Eviction\n"+a.patch)
		eviction.SetName(object.GetName())
		_, err = api.Create(ctx, eviction, metav1.CreateOptions{DryRun: dryRun}, "eviction")
	case "delete":
		err = api.Delete(ctx, object.GetName(), metav1.DeleteOptions{DryRun: dryRun})
	}
	return err
}

// check returns an error unless the attempt ends as it should.
func (a attempt) check(s *site, client dynamic.Interface) error {
	err := a.try(s, client)
	if (err == nil) != (a.refusal == allowed) || !strings.Contains(fmt.Sprint(err), a.refusal) {
		return fmt.Errorf("%s %s %s\n got: %v\nwant: %s", a.verb, a.object, a.patch, fmt.Sprint(err), cmp.Or(a.refusal, "success"))
	}
	return nil
}

func (s *site) tryAll(client dynamic.Interface, attempts []attempt) {
	for _, a := range attempts {
		if err := a.check(s, client); err != nil {
			s.t.Error(err)
		}
	}
}

// await is for a policy that has yet to see a new parameter.
func (s *site) await(client dynamic.Interface, a attempt) {
	s.t.Helper()
	eventually(s.t, func() error { return a.check(s, client) })
}

func TestNoSidecarTakesThePVThatAdoptReplaces(t *testing.T) {
	t.Parallel()
	s := newSite(t, "replaced")
	install := []string{"install", s.name, chart, "--set", s.expand("driver.name=$driver,driver.container.image=driver,daemonSet.nodeSelector.example\\.com/site=$site")}
	s.helm(install...)
	s.helm("uninstall", s.name, "--no-hooks") // No kubelet would run the Job.
	// Without these, the API server might never show the next installation's policy a record.
	kubectl(t, "", "get", "validatingadmissionpolicy,validatingadmissionpolicybinding", s.name+"-sidecar-replacements")
	s.helm(install...)
	client := dynamic.NewForConfigOrDie(s.credentials(s.sidecarPod(s.addNode("replaced-c").name)))
	pv := volume("replaced-data", "$driver", "replaced-c", "replaced-c")
	next, err := json.Marshal(decode[corev1.PersistentVolume](t, pv))
	must(t, err)
	s.apply(fmt.Sprintf(`
apiVersion: v1
kind: ConfigMap
metadata: {name: replace-replaced-data, namespace: $site, labels: {csi-node-provisioner.io/driver: $driver, csi-node-provisioner.io/replacement: a}}
data: {pv.json: %q}
`, next))
	s.await(client, attempt{"create", pv, "", "making again"})
	s.tryAll(client, []attempt{{"create", volume("replaced-dat", "$driver", "replaced-c", "replaced-c"), "", allowed}})
	kubectl(t, "", "delete", "--namespace", s.name, "configmap/replace-replaced-data")
	s.await(client, attempt{"create", pv, "", allowed})
}

// TestPolicyWithDefaults also takes the branches for shortened names.
func TestPolicyWithDefaults(t *testing.T) {
	t.Parallel()
	s := newSite(t, "defaults")
	s.install("")
	own, other := "own"+strings.Repeat(".long-name", 24), "other"+strings.Repeat(".long-name", 24)
	s.addNode(own)
	ours, theirs := volume("defaults-own", "$driver", "renamed", route(own)), volume("defaults-other", "$driver", other, route(other))
	s.apply(strings.ReplaceAll(ours+"---"+theirs, `, uid: "1"`, ""))
	fresh := volume("fresh", "$driver", own, route(own))
	const hashed = "external-provisioner-0123abcd"

	s.tryAll(dynamic.NewForConfigOrDie(s.credentials(s.sidecarPod(own))), []attempt{
		{"create", fresh, "", allowed},
		{"create", fresh + "    nodePublishSecretRef: {namespace: $site, name: key}", "", "only Secrets"},
		{"patch", ours, "spec: {capacity: {storage: 2Gi}}", "provisioner finalizer"},
		{"delete", ours, "", allowed},
		{"delete", theirs, "", "its own node's PVs"},
		{"create", capacity("fresh", hashed, own), "", allowed},
		{"create", capacity("fresh", hashed, other), "", "its own node's capacity"},
		{"create", capacity("fresh", "external-provisioner-short", own), "", "its own node's capacity"},
		{"create", lease("coordinator", own), "", "its own heartbeat"},
	})
}

func TestPolicy(t *testing.T) {
	t.Parallel()
	s := newSite(t, "policy")
	s.install("{resize: {enabled: true}, snapshots: {enabled: true, image: any}, secrets: {enabled: true, namespaces: [$site]}}")
	s.addNode("policy-a",
		corev1.Taint{Key: taintPrefix + s.driver, Effect: corev1.TaintEffectNoSchedule}, corev1.Taint{Key: "other", Effect: corev1.TaintEffectNoSchedule})
	s.addNode("policy-b")
	client := dynamic.NewForConfigOrDie(s.credentials(s.sidecarPod("policy-a")))

	for kind, attempts := range map[string]func(*site) []attempt{
		"nodes": nodeAttempts, "claims": claimAttempts, "volumes": volumeAttempts, "marks": markAttempts,
		"capacity": capacityAttempts, "leases": leaseAttempts, "snapshots": snapshotAttempts, "contents": contentAttempts,
	} {
		t.Run(kind, func(t *testing.T) { s.in(t).tryAll(client, attempts(s.in(t))) })
	}

	t.Run("expressions have no warnings", func(t *testing.T) {
		eventually(t, func() error {
			policies, err := s.Client.AdmissionregistrationV1().ValidatingAdmissionPolicies().List(t.Context(), metav1.ListOptions{})
			for _, policy := range policies.Items {
				checked := policy.Status.TypeChecking
				err = expect(err, checked != nil && len(checked.ExpressionWarnings) == 0, "%s: %v", policy.Name, checked)
			}
			return err
		})
	})
}

func labels(pairs string) string      { return "metadata: {labels: {" + pairs + "}}" }
func annotations(pairs string) string { return "metadata: {annotations: {" + pairs + "}}" }
func finalizers(list string) string   { return "metadata: {finalizers: [" + list + "]}" }

const adopted = "metadata: {ownerReferences: [{apiVersion: v1, kind: Node, name: gone, uid: gone}]}"

// retained are the annotations of a Node that has data.
const retained = `karpenter.sh/do-not-disrupt: "true", cluster-autoscaler.kubernetes.io/scale-down-disabled: "true", retain.csi-node-provisioner.io/$driver: x`

func nodeAttempts(*site) []attempt {
	const (
		own, other = "{apiVersion: v1, kind: Node, metadata: {name: policy-a}}", "{apiVersion: v1, kind: Node, metadata: {name: policy-b}}"
		kept       = "{key: other, effect: NoSchedule}"
	)
	return []attempt{
		{"patch", own, labels(readyPrefix + `$driver: "true", ` + classPrefix + `fast: "true"`), allowed},
		{"patch", other, labels(readyPrefix + `$driver: "true"`), "only its own Node"},
		{"patch", own, labels("role: database"), "only its ready label"},
		{"patch", own, labels(readyPrefix + `another.driver: "true"`), "only its ready label"},
		{"patch", own, labels(topologyKey + ": elsewhere"), "only its ready label"},
		{"patch", own, labels(topologyKey + ": null"), "only its ready label"},
		{"patch", own, annotations(retained), allowed},
		{"patch", other, annotations(retained), "only its own Node"},
		{"patch", own, annotations("a: b"), "keep autoscalers"},
		{"patch", own, annotations("retain.csi-node-provisioner.io/another.driver: x"), "keep autoscalers"},
		{"patch", own, adopted, "annotations and taints"},
		{"patch", own, "spec: {unschedulable: true}", "annotations and taints"},
		{"patch", own, "spec: {taints: [" + kept + "]}", allowed},
		{"patch", own, "spec: {taints: null}", "only remove its startup taint"},
		{"patch", own, "spec: {taints: [" + kept + ", {key: " + taintPrefix + "$driver, effect: NoExecute}]}", "only remove its startup taint"},
		{"status", own, "status: {phase: Terminated}", "cannot patch"},
		{"delete", own, "", "cannot delete"},
	}
}

func claimAttempts(s *site) []attempt {
	create := func(name, node, provisioner, spec string) string {
		s.claim(name, fmt.Sprintf(`
metadata:
  labels: {%s: %s}
  annotations: {%s: %[2]s, volume.kubernetes.io/storage-provisioner: %[4]s}
spec: {storageClassName: "", %[5]s}
`, routeLabel, node, selectedNode, provisioner, spec))
		return "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: " + name + ", namespace: $site}}"
	}
	own, other := create("own", "policy-a", "$driver", ""), create("other", "policy-b", "$driver", "volumeName: other")
	foreign := create("foreign", "policy-a", "another.driver", "volumeName: foreign")
	const (
		release          = "metadata: {labels: {" + routeLabel + ": null}, annotations: {" + selectedNode + ": null}}"
		inUse, cloning   = "kubernetes.io/pvc-protection", ", provisioner.storage.kubernetes.io/cloning-protection"
		grown            = "status: {capacity: {storage: 2Gi}}"
		onlyTheFinalizer = "only add the cloning finalizer"
	)
	return []attempt{
		{"patch", own, release, allowed},
		{"patch", own, annotations("status.csi-node-provisioner.io/failed-on: policy-a"), allowed},
		{"patch", other, annotations("status.csi-node-provisioner.io/failed-on: policy-a"), "claims that select its node"},
		{"patch", other, release, "claims that select its node"},
		{"patch", foreign, release, "claims that select its node"},
		{"patch", other, on("policy-a"), "claims that select its node"},
		{"patch", own, on("policy-b"), "only remove"},
		{"patch", own, labels(routeLabel + ": policy-b"), "only remove"},
		{"patch", own, annotations("volume.kubernetes.io/storage-provisioner: null"), "only remove"},
		{"patch", own, "spec: {volumeName: another}", "only a claim's labels"},
		{"patch", own, adopted, "only a claim's labels"},
		{"patch", other, finalizers(inUse + cloning), allowed},
		{"patch", foreign, finalizers(inUse + cloning), onlyTheFinalizer},
		{"patch", own, finalizers(inUse + cloning), onlyTheFinalizer},
		{"patch", other, finalizers(""), onlyTheFinalizer},
		{"status", own, grown, allowed},
		{"status", other, grown, "may resize only"},
		{"status", foreign, grown, "may resize only"},
		{"status", own, "status: {phase: Lost}", "progress of a resize"},
		{"status", own, on("policy-b"), "progress of a resize"},
		{"status", own, finalizers(""), "progress of a resize"},
		{"delete", own, "", "cannot delete"},
	}
}

func volumeAttempts(s *site) []attempt {
	// A claim with no UID keeps the PV Available until that claim exists.
	save := func(name, driver, creator, route string) string {
		pv := volume("policy-"+name, driver, creator, route)
		s.apply(strings.Replace(pv, `default, name: policy-`+name+`, uid: "1"`, "$site, name: "+name, 1))
		return pv
	}
	made, routed := save("made", "$driver", "policy-a", ""), save("routed", "$driver", "renamed", "policy-a")
	// Its creator's name ends in ours.
	other := save("elsewhere", "$driver", "x-policy.example.com-policy-a", "policy-b")
	foreign, bound := save("alien", "another.driver", "policy-a", "policy-a"), save("bound", "$driver", "policy-a", "policy-a")
	s.claim("bound", `spec: {storageClassName: "", volumeName: policy-bound}`)
	s.bound("bound")

	fresh := volume("fresh", "$driver", "policy-a", "policy-a")
	hostPath, _, _ := strings.Cut(fresh, "  csi:")
	const inUse, ours = "kubernetes.io/pv-protection", ", external-provisioner.volume.kubernetes.io/finalizer"
	return []attempt{
		{"create", fresh, "", allowed},
		{"create", hostPath + "  hostPath: {path: /data}", "", "only CSI PVs of its driver"},
		{"create", volume("fresh", "another.driver", "policy-a", "policy-a"), "", "only CSI PVs of its driver"},
		{"create", volume("fresh", "$driver", "policy-b", "policy-a"), "", "its own node's name"},
		{"create", volume("fresh", "$driver", "policy-a", "policy-b"), "", "its own node's name"},
		{"create", volume("fresh", "$driver", "policy-a", "EveryNode"), "", "its own node's name"},
		{"create", strings.Replace(fresh, `, uid: "1"`, "", 1), "", "for a claim"},
		{"create", fresh + "    nodeStageSecretRef: {namespace: $site, name: key}", "", allowed},
		{"create", fresh + "    nodeStageSecretRef: {namespace: kube-system, name: key}", "", "only Secrets"},
		{"patch", made, finalizers(inUse + ours), allowed},
		{"patch", routed, "spec: {capacity: {storage: 2Gi}}", allowed},
		{"patch", other, finalizers(inUse + ours), "its own node's PVs"},
		{"patch", other, labels(routeLabel + ": policy-a"), "its own node's PVs"},
		{"patch", made, finalizers(""), "provisioner finalizer"},
		{"patch", made, labels(routeLabel + ": policy-b"), "provisioner finalizer"},
		{"patch", made, "spec: {persistentVolumeReclaimPolicy: Delete}", "provisioner finalizer"},
		{"patch", made, "spec: {claimRef: null}", "provisioner finalizer"},
		{"delete", made, "", allowed},
		{"delete", routed, "", allowed},
		{"delete", other, "", "its own node's PVs"},
		{"delete", foreign, "", "only CSI PVs of its driver"},
		{"delete", bound, "", "a bound PV"},
	}
}

// markAttempts has a sidecar create PVs that would pass for a move's or an admin's.
func markAttempts(*site) []attempt {
	fresh := volume("fresh", "$driver", "policy-a", "policy-a")
	with := func(edits ...string) string { return strings.NewReplacer(edits...).Replace(fresh) }
	noted := func(pairs string, edits ...string) string {
		return with(append(edits, "  labels:", "  annotations: {"+pairs+"}\n  labels:")...)
	}
	pinned := func(operator, node string) string {
		return fresh + "  nodeAffinity: {required: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: " + operator + ", values: [" + node + "]}]}]}}"
	}
	const (
		standsFor, everyNode = statusPrefix + "stands-for: theirs", `csi-node-provisioner.io/every-node: "true"`
		tenants, staging     = "namespace: default, name: fresh", "namespace: $site, name: move-x-0-target"
		notStaging, notOurs  = "staging claim", "marks of the coordinator"
	)
	attempts := []attempt{
		{"create", noted(standsFor, tenants, staging), "", allowed},
		{"create", noted(standsFor), "", notStaging},
		{"create", noted(standsFor, tenants, "namespace: default, name: move-x-0-target"), "", notStaging},
		{"create", noted(standsFor, tenants, "namespace: $site, name: data"), "", notStaging},
		{"create", noted(standsFor+", "+everyNode, tenants, staging, `"policy-a"`, "EveryNode"), "", notStaging},
		{"create", noted(standsFor+", "+everyNode, tenants, staging), "", notStaging},
		{"create", with("labels: {", "labels: {"+statusPrefix+"moved-by: move-x, "), "", notOurs},
		{"create", volume("move-x-0-source", "$driver", "policy-a", "policy-a"), "", "a move's source PV"},
		{"create", noted("csi-node-provisioner.io/confirm-delete: x"), "", notOurs},
		{"create", noted("pv.kubernetes.io/provisioned-by: $driver"), "", allowed},
		{"create", noted("pv.kubernetes.io/provisioned-by: another.driver"), "", "no other driver"},
		{"create", noted("pv.kubernetes.io/migrated-to: another.driver"), "", "no other driver"},
		{"create", pinned("In", "policy-a"), "", allowed},
		{"create", pinned("In", "policy-b"), "", "no other node"},
		{"create", pinned("NotIn", "policy-a"), "", "no other node"},
	}
	for _, mark := range []string{"moved-by", "fenced", "retired", "replaces", "bound", "copied-at", "last-copy", "yet-to-come"} {
		attempts = append(attempts, attempt{"create", noted(statusPrefix+mark+": x", tenants, staging), "", notOurs})
	}
	return attempts
}

func capacityAttempts(s *site) []attempt {
	const ours, theirs, notOurs = "external-provisioner-policy-a", "external-provisioner-policy-b", "only its own node's capacity"
	inherited, other, unadopted := capacity("inherited", ours, ""), capacity("other", theirs, "policy-b"), capacity("unadopted", theirs, "")
	s.apply(inherited + "---" + other + "---" + unadopted)
	adopt := annotations(publisher + ": policy-a")
	return []attempt{
		{"create", capacity("fresh", ours, "policy-a"), "", allowed},
		{"create", capacity("fresh", ours, ""), "", "name itself"},
		{"create", capacity("fresh", ours, "policy-b"), "", notOurs},
		{"create", capacity("fresh", theirs, "policy-a"), "", notOurs},
		{"create", strings.Replace(capacity("fresh", ours, "policy-a"), "$driver", "another.driver", 1), "", notOurs},
		{"create", strings.Replace(capacity("fresh", ours, "policy-a"), "namespace: $site", "namespace: default", 1), "", "cannot create"},
		{"update", inherited, adopt, allowed},
		{"update", other, adopt, notOurs},
		{"update", unadopted, "metadata: {labels: {csi.storage.k8s.io/managed-by: " + ours + "}, annotations: {" + publisher + ": policy-a}}", notOurs},
		{"delete", inherited, "", allowed},
		{"delete", other, "", notOurs},
		{"delete", unadopted, "", notOurs},
	}
}

func lease(name, holder string) string {
	return fmt.Sprintf(`
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: $driver-%s, namespace: $site, labels: {csi-node-provisioner.io/driver: $driver}}
spec: {holderIdentity: %s}
`, name, holder)
}

func leaseAttempts(s *site) []attempt {
	const notOurs = "only its own heartbeat"
	other := lease("node-policy-b", "policy-b")
	s.apply(other)
	return []attempt{
		{"create", lease("node-policy-a", "policy-a"), "", allowed},
		{"create", lease("node-policy-a", "policy-b"), "", notOurs},
		{"create", lease("node-policy-c", "policy-a"), "", notOurs},
		{"create", lease("coordinator", "policy-a"), "", notOurs},
		{"update", other, "spec: {holderIdentity: policy-a}", notOurs},
		{"delete", other, "", "cannot delete"},
	}
}

func snapshotAttempts(s *site) []attempt {
	const ours, refused = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection", "only add the restore finalizer"
	snapshot := snapshotOf("own")
	s.apply(snapshot)
	// Once the snapshot controller has given up on it, it no longer changes.
	eventually(s.t, func() error {
		failure := kubectl(s.t, "", "-n", s.name, "get", "volumesnapshot/snapshot", "-o=jsonpath={.status.error.message}")
		return expect(nil, failure != "", "the snapshot controller is still at work")
	})
	return []attempt{
		{"update", snapshot, finalizers(ours), allowed},
		{"update", snapshot, finalizers(ours + ", example.com/other"), refused},
		{"update", snapshot, labels("a: b"), refused},
		{"update", snapshot, "spec: {volumeSnapshotClassName: another}", refused},
		{"delete", snapshot, "", "cannot delete"},
	}
}

// content creates a VolumeSnapshotContent that has been sent to a node.
func (s *site) content(name, driver, node string) string {
	content := fmt.Sprintf(`
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotContent
metadata: {name: $site-%s, labels: {snapshot.storage.kubernetes.io/managed-by: %s}}
spec: {driver: %s, deletionPolicy: Retain, source: {snapshotHandle: x}, volumeSnapshotRef: {namespace: $site, name: %[1]s}}
`, name, node, driver)
	s.apply(content)
	return content
}

func contentAttempts(s *site) []attempt {
	const node, notOurs, onlyProgress = "snapshot.storage.kubernetes.io/managed-by", "sent to it", "only a snapshot's status"
	const notTheSnapshotters = "belong to csi-snapshotter"
	own, other, foreign := s.content("own", "$driver", "policy-a"), s.content("other", "$driver", "policy-b"), s.content("foreign", "another.driver", "policy-a")
	return []attempt{
		{"status", own, "status: {readyToUse: true}", allowed},
		{"patch", own, annotations(`snapshot.storage.kubernetes.io/volumesnapshot-being-created: "yes"`), allowed},
		{"patch", own, annotations(statusPrefix + "source-node: policy-b"), notTheSnapshotters},
		{"patch", own, annotations(statusPrefix + "source-class: expendable"), notTheSnapshotters},
		{"status", own, annotations(`snapshot.storage.kubernetes.io/allow-volume-mode-change: "true"`), allowed}, // The API server drops it.
		{"patch", own, annotations(`snapshot.storage.kubernetes.io/allow-volume-mode-change: "true"`), notTheSnapshotters},
		{"patch", own, finalizers("example.com/other"), notTheSnapshotters},
		{"status", other, "status: {readyToUse: true}", notOurs},
		{"patch", foreign, annotations("a: b"), notOurs},
		{"patch", other, labels(node + ": policy-a"), notOurs},
		{"patch", own, labels(node + ": policy-b"), onlyProgress},
		{"patch", own, "spec: {deletionPolicy: Delete}", onlyProgress},
		{"delete", own, "", "cannot delete"},
	}
}
