image:
  repository: csi-node-provisioner
  # A tag, a digest, or both as in v1@sha256:... Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The socket lives in <kubeletDir>/plugins/<driver.name>.
kubeletDir: /var/lib/kubelet
# What a node remembers of its volumes lives in <stateDir>/<driver.name>. It must outlive kubelet's directory.
stateDir: /var/lib/csi-node-provisioner

driver:
  # Required: the name that the driver reports.
  name: ""
  # The socket's file name under /csi.
  socket: csi.sock
  # Required: any container spec. The chart adds the /csi mount and NODE_NAME.
  container: {}
  # Such as a registrar. They get /csi and NODE_NAME too.
  extraContainers: []
  initContainers: []
  volumes: []

# The pod that the driver and the sidecar share.
daemonSet:
  nodeSelector: {}
  affinity: {}
  # The startup taints are tolerated in any case.
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  podAnnotations: {}
  hostNetwork: false
  hostPID: false
  maxUnavailable: 1

sidecar:
  # Flags that follow the chart's, and so override them.
  extraArgs: []
  port: 9810
  # No CPU limit: a throttled sidecar misses heartbeats, and loses its claims.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # Root owns the socket and its directory, so it needs no capability. Under SELinux, add seLinuxOptions: {type: spc_t}.
  securityContext:
    runAsUser: 0
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}

coordinator:
  # The second is the standby, which routes whatever the first leaves. Any more only wait for a role.
  replicas: 2
  # Lets it delete claims, PVs and pods, for classes with on-node-loss: delete.
  deleteOnNodeLoss: false
  extraArgs: []
  port: 9811
  # Its memory grows with the cluster, so no limit suits everyone.
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {}
  # Without one, the replicas are spread over nodes.
  affinity: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  podAnnotations: {}
  hostNetwork: false

# Publish free space for the scheduler. Turn it off if the driver has no GetCapacity.
capacity:
  enabled: true

# Expand volumes. Do not run external-resizer as well.
resize:
  enabled: false

# Apply changes of VolumeAttributesClass. Do not run external-resizer as well.
modify:
  enabled: false

# Run csi-snapshotter on each node. The cluster needs the snapshot CRDs and a snapshot controller, with any flags.
snapshots:
  enabled: false
  # Required: Kubernetes' csi-snapshotter image, version 8.
  image: ""
  imagePullPolicy: IfNotPresent
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # Each entry has a name and any of deletionPolicy, parameters, annotations and labels.
  classes: []
#    - name: local

# Move volumes between nodes, in classes annotated csi-node-provisioner.io/move: allowed.
move:
  enabled: false
  # Defaults to the main image, which has the mover too.
  image: ""
  # Most bytes a second for a live pass of one volume, such as 100Mi, and at least 1Ki. Empty means no limit.
  bandwidth: ""
  # Most moves that copy to or from one node at once.
  perNode: 2
  # The rest is for the mover pods. Add limits if the namespace's quota counts those.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # A node under DiskPressure admits only pods of a critical priority. Empty means none.
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}
  # Besides those of the whole chart.
  imagePullSecrets: []
  # Lets movers reach each other, and nothing else.
  networkPolicy: true

# Hold the drain of a node that has data, if a controller may replace it or a class asks with csi-node-provisioner.io/on-drain.
drain:
  enabled: true
  # The rest is for the blockers: one idle pod on each such node. Add limits if the namespace's quota counts those.
  resources:
    requests: {cpu: 1m, memory: 16Mi}
  # With a lower one, a blocker could be preempted, or refused by a full node. Empty means none.
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}
  # Keeps a workload running while its node's drain is held. The API server must be able to reach the coordinators.
  webhook:
    enabled: true
    port: 9813

# Run a Job after helm uninstall, which removes our annotations from the Nodes.
uninstallHook:
  enabled: true

# Needed by classes that name any Secret.
secrets:
  enabled: false
  # Every node may read all the Secrets in these.
  namespaces: []
  # In place of the list: every node may read every Secret in the cluster.
  allNamespaces: false

# Confine each sidecar to its own node's objects, and the coordinator to its driver's.
policy:
  enabled: true

# Keep heartbeats flowing while the API server is overloaded.
flowSchema:
  enabled: true

# Needed on GKE outside kube-system, for the pods' priority classes.
criticalPodQuota:
  enabled: false

csiDriver:
  create: true
  # storageCapacity follows capacity.enabled.
  spec:
    attachRequired: false
    podInfoOnMount: false
    volumeLifecycleModes: [Persistent]

# Each entry has a name and any of a StorageClass's fields. Its guard adds one of
# our labels to allowedTopologies:
#   ready  nodes where the driver answers (the default)
#   class  those that also have room in this class
#   none   no label
storageClasses: []
#  - name: local
#  - name: local-fast
#    guard: class
#    parameters: {pool: fast}
#    annotations: {csi-node-provisioner.io/on-node-loss: delete}

# For Cluster Autoscaler: by class, the room that a new node will have.
templateCapacity: {}
#  local: 100Gi

# These need the Prometheus operator.
monitoring:
  podMonitor: false
  prometheusRule: false
  # For Prometheus to select them by.
  labels: {}
