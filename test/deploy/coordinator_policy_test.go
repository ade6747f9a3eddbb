package deploy

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/client-go/dynamic"
)

func TestCoordinatorPolicy(t *testing.T) {
	t.Parallel()
	s := newSite(t, "confined")
	s.install(moveValues + "coordinator: {deleteOnNodeLoss: true}\nsecrets: {enabled: true, namespaces: [$site]}")
	s.addNode("confined-a")
	config, err := s.ServiceAccountConfig(t.Context(), s.name, s.name+"-coordinator", nil)
	must(t, err)
	client := dynamic.NewForConfigOrDie(config)

	for kind, attempts := range map[string]func(*site) []attempt{
		"idle pods": idleAttempts, "webhook": webhookAttempts,
		"movers": moverAttempts, "records": recordAttempts, "volumes": coordinatorVolumeAttempts, "claims": coordinatorClaimAttempts,
		"nodes": coordinatorNodeAttempts, "contents": coordinatorContentAttempts,
	} {
		t.Run(kind, func(t *testing.T) { s.in(t).tryAll(client, attempts(s.in(t))) })
	}
	t.Run("pods", func(t *testing.T) { testCoordinatorStopsOnlyPodsWithClaims(s.in(t), client) })
}

func moverAttempts(*site) []attempt {
	const mover = `
apiVersion: v1
kind: Pod
metadata: {name: move-x-0, namespace: $site, labels: {status.csi-node-provisioner.io/moved-by: move-x}}
spec:
  serviceAccountName: $site-mover
  volumes:
    - {name: data, persistentVolumeClaim: {claimName: move-x-0-source}}
    - {name: key, projected: {sources: [{secret: {name: move-x}}, {configMap: {name: move-x-salt}}]}}
  containers:
    - {name: mover, image: mover, command: [/mover], volumeMounts: [{name: data, mountPath: /data}], securityContext: {
       allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}}
`
	with := func(old, changed string) string { return strings.Replace(mover, old, changed, 1) }
	const notAMover, notItsOwn, onNode, unconfined = "only mover pods", "its own move's", "no access to its node", "confinement"
	return []attempt{
		{"create", mover, "", allowed},
		{"create", with("image: mover", "image: shell"), "", notAMover},
		{"create", with("[/mover]", "[/csi-node-provisioner]"), "", notAMover},
		{"create", with("mountPath: /data", "mountPath: /mover, subPath: program"), "", "only at /data and /control"},
		{"create", with("$site-mover", "$site-sidecar"), "", notAMover},
		{"create", with("move-x-0-source", "move-y-0-source"), "", notItsOwn},
		{"create", with("secret: {name: move-x}", "secret: {name: other}"), "", notItsOwn},
		{"create", with("configMap: {name: move-x-salt}", "configMap: {name: move-y}"), "", notItsOwn},
		{"create", with("configMap: {name: move-x-salt}", "serviceAccountToken: {path: token}"), "", notItsOwn},
		{"create", with("persistentVolumeClaim: {claimName: move-x-0-source}", "hostPath: {path: /data}"), "", notItsOwn},
		{"create", with("allowPrivilegeEscalation: false", "privileged: true"), "", onNode},
		{"create", with("image: mover", "image: mover, ports: [{containerPort: 9812, hostPort: 443}]"), "", onNode},
		{"create", with("drop: [ALL]", "drop: [ALL], add: [SYS_MODULE]"), "", onNode},
		{"create", mover + `  securityContext: {sysctls: [{name: kernel.shm_rmid_forced, value: "1"}]}`, "", onNode},
		{"create", with("drop: [ALL]", ""), "", unconfined},
		{"create", with("allowPrivilegeEscalation: false, ", ""), "", unconfined},
		{"create", with("RuntimeDefault", "Unconfined"), "", unconfined},
		{"create", mover + "  securityContext: {appArmorProfile: {type: Unconfined}}", "", unconfined},
		{"create", with("namespace: $site", "namespace: default"), "", "cannot create"},
	}
}

func idleAttempts(*site) []attempt {
	const blocker = `
apiVersion: v1
kind: Pod
metadata: {name: blocker-x, namespace: $site, labels: {status.csi-node-provisioner.io/idle: blocker}}
spec:
  serviceAccountName: $site-blocker
  automountServiceAccountToken: false
  containers: [{name: blocker, image: "IMAGE", command: [/mover, idle], securityContext: {runAsNonRoot: true}}]
`
	const budget = `{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: blocker-x, namespace: $site},
  spec: {minAvailable: 1, selector: {matchLabels: {status.csi-node-provisioner.io/idle-name: blocker-x}}}}`
	with := func(old, changed string) string {
		return strings.NewReplacer(old, changed, "IMAGE", "csi-node-provisioner:v0.1.0").Replace(blocker)
	}
	const notIdle, onNode = "only idle pods", "no access to its node"
	return []attempt{
		{"create", with("blocker-x", "blocker-y"), "", allowed},
		{"create", with("IMAGE", "shell"), "", notIdle},
		{"create", with("[/mover, idle]", "[/mover, receive]"), "", notIdle},
		{"create", with("$site-blocker", "$site-sidecar"), "", notIdle},
		{"create", with("automountServiceAccountToken: false", "volumes: [{name: root, hostPath: {path: /}}]"), "", onNode},
		{"create", with("runAsNonRoot: true", "privileged: true"), "", onNode},
		{"create", budget, "", allowed},
		{"create", strings.Replace(budget, "status.csi-node-provisioner.io/idle-name", "app", 1), "", "only the budgets of blockers"},
	}
}

func webhookAttempts(*site) []attempt {
	const own = "{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: $site-evictions}}"
	const webhook = `webhooks: [{name: evictions.csi-node-provisioner.io, admissionReviewVersions: [v1], failurePolicy: Ignore, timeoutSeconds: 2,
  sideEffects: NoneOnDryRun, rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}],
  clientConfig: {caBundle: YQ==, service: {name: $site-evictions, namespace: $site}}}]`
	const refused = "only its webhook's CA bundle"
	return []attempt{
		{"patch", own, webhook, allowed},
		{"patch", own, strings.Replace(webhook, "pods/eviction", "secrets", 1), refused},
		{"patch", own, strings.Replace(webhook, "namespace: $site", "namespace: other", 1), refused},
		{"patch", own, strings.Replace(webhook, "Ignore", "Fail", 1), refused},
	}
}

func recordAttempts(*site) []attempt {
	const refused = "only the keys of moves"
	return []attempt{
		{"create", "{apiVersion: v1, kind: Secret, metadata: {name: move-x, namespace: $site}}", "", allowed},
		{"create", "{apiVersion: v1, kind: Secret, metadata: {name: move-x, namespace: $site}, type: example.com/other}", "", refused},
		{"create", "{apiVersion: v1, kind: Secret, metadata: {name: other, namespace: $site}}", "", refused},
		{"create", "{apiVersion: v1, kind: ConfigMap, metadata: {name: move-x, namespace: $site}}", "", allowed},
		// adopt would create the PV that this one holds, with an admin's rights.
		{"create", "{apiVersion: v1, kind: ConfigMap, metadata: {name: replace-x, namespace: $site}}", "", refused},
	}
}

func coordinatorVolumeAttempts(s *site) []attempt {
	fresh, ours, foreign := volume("fresh", "$driver", "a", "a"), volume("confined-own", "$driver", "a", "a"), volume("confined-alien", "another.driver", "a", "a")
	s.apply(strings.ReplaceAll(ours+"---"+foreign, `, uid: "1"`, ""))
	hostPath, _, _ := strings.Cut(fresh, "  csi:")
	const notOurs = "only CSI PVs of its driver"
	return []attempt{
		{"create", fresh, "", allowed},
		{"create", hostPath + "  hostPath: {path: /data}", "", notOurs},
		{"create", fresh + "    nodeStageSecretRef: {namespace: $site, name: key}", "", allowed},
		{"create", fresh + "    nodeStageSecretRef: {namespace: kube-system, name: key}", "", "only Secrets"},
		{"patch", ours, annotations(statusPrefix + "bound: x"), allowed},
		{"patch", ours, annotations("pv.kubernetes.io/provisioned-by: another.driver"), "no other driver"},
		{"patch", ours, "spec: {csi: {controllerExpandSecretRef: {namespace: kube-system, name: key}}}", "a PV's source"},
		{"patch", foreign, "spec: {persistentVolumeReclaimPolicy: Delete}", notOurs},
		{"delete", foreign, "", notOurs},
	}
}

func coordinatorClaimAttempts(s *site) []attempt {
	create := func(name, provisioner string) string {
		s.claim(name, "metadata: {annotations: {volume.kubernetes.io/storage-provisioner: "+provisioner+"}}")
		return "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: " + name + ", namespace: $site}}"
	}
	ours, foreign := create("own", "$driver"), create("foreign", "another.driver")
	const staging = `
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: move-x-0-source, namespace: $site, labels: {status.csi-node-provisioner.io/moved-by: move-x}}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
`
	const notStaging, onlyMarks = "create only staging claims", "only a claim's labels"
	return []attempt{
		{"create", staging, "", allowed},
		{"create", staging + "  volumeName: move-x-0-source", "", allowed},
		{"create", staging + "  volumeName: retained", "", notStaging},
		{"create", staging + "  dataSource: {kind: PersistentVolumeClaim, name: own}", "", notStaging},
		{"create", strings.Replace(staging, "move-x-0-source", "data", 1), "", notStaging},
		{"patch", ours, on("confined-a"), allowed},
		{"patch", ours, "spec: {volumeName: adopted}", allowed},
		{"patch", foreign, "spec: {volumeName: adopted}", onlyMarks},
		{"patch", ours, adopted, onlyMarks},
		{"status", ours, "status: {currentVolumeAttributesClassName: fast}", allowed},
		{"status", foreign, "status: {capacity: {storage: 1Gi}}", "its driver's claims"},
		{"status", ours, "status: {phase: Lost}", "only the attributes class"},
		{"delete", ours, "", allowed},
		{"delete", foreign, "", "may delete only"},
	}
}

func coordinatorNodeAttempts(*site) []attempt {
	const node = "{apiVersion: v1, kind: Node, metadata: {name: confined-a}}"
	return []attempt{
		{"patch", node, labels(readyPrefix + `$driver: "true"`), allowed},
		{"patch", node, annotations(retained), allowed},
		{"patch", node, annotations("a: b"), "only our annotations"},
		{"patch", node, labels("role: database"), "only its ready label"},
		{"patch", node, "spec: {taints: [{key: a, effect: NoExecute}]}", "labels and annotations"},
	}
}

func coordinatorContentAttempts(s *site) []attempt {
	ours, foreign := s.content("own", "$driver", "confined-a"), s.content("foreign", "another.driver", "confined-a")
	const refused = "its driver's contents"
	return []attempt{
		{"patch", ours, annotations(statusPrefix + "source-node: confined-a"), allowed},
		{"patch", ours, "spec: {deletionPolicy: Delete}", refused},
		{"patch", foreign, annotations("a: b"), refused},
	}
}

func testCoordinatorStopsOnlyPodsWithClaims(s *site, client dynamic.Interface) {
	create := func(name, owners, spec string) string {
		pod := fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s, namespace: $site, ownerReferences: [%s]}, spec: {containers: [{name: app, image: app}], %s}}", name, owners, spec)
		s.apply(pod)
		return pod
	}
	const (
		claim, placed = "volumes: [{name: data, persistentVolumeClaim: {claimName: absent}}]", "nodeName: confined-a, "
		notEvicted    = "a claim and a controller"
		ours          = "metadata: {labels: {app.kubernetes.io/managed-by: csi-node-provisioner}}\n"
	)
	owner := fmt.Sprintf("{apiVersion: v1, kind: Namespace, name: $site, uid: %s, controller: true}",
		kubectl(s.t, "", "get", "namespace", s.name, "-o=jsonpath={.metadata.uid}"))
	database, waiting := create("database", owner, placed+claim), create("waiting", owner, claim)
	bare, web := create("bare", "", placed+claim), create("web", owner, placed)
	s.await(client, attempt{"evict", web, ours, notEvicted})
	s.tryAll(client, []attempt{
		{"evict", database, ours, allowed},
		{"evict", web, "", "must label"},
		{"evict", database, ours + "deleteOptions: {gracePeriodSeconds: 0}", "grace period"},
		{"evict", bare, ours, notEvicted},
		{"patch", web, "metadata: {annotations: {status.csi-node-provisioner.io/order: last-pass}}", "only the order of a mover"},
		{"delete", waiting, "", allowed},
		{"delete", database, "", "may delete only movers"},
		{"delete", web, "", "may delete only movers"},
	})
}
