# What to add to external-provisioner's rules. Without kustomize, replace
# DRIVER_NAMESPACE and DRIVER_ACCOUNT with those of the DaemonSet.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: csi-node-provisioner
rules:
  # The ready and class labels, the startup taint, and keeping autoscalers from nodes that have data.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  # Routing a claim in one request. Older releases of external-provisioner did not patch PVs.
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [patch]}
  # Placing a pod's claims together.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  # Keeping a snapshot while it is restored. Recent releases of external-provisioner have this too.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, update]}
  # Sending each snapshot to its node, and keeping a volume that one depends on.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [list, watch, patch]}
  # Noticing that the scheduler ignores capacity.
  - {apiGroups: [storage.k8s.io], resources: [csidrivers], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: csi-node-provisioner
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: csi-node-provisioner}
subjects:
  - {kind: ServiceAccount, name: DRIVER_ACCOUNT, namespace: DRIVER_NAMESPACE}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: csi-node-provisioner
  namespace: DRIVER_NAMESPACE
rules:
  # Heartbeats and the coordinator's election.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
  # Withdrawing a dead node's capacity.
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: csi-node-provisioner
  namespace: DRIVER_NAMESPACE
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: csi-node-provisioner}
subjects:
  - {kind: ServiceAccount, name: DRIVER_ACCOUNT, namespace: DRIVER_NAMESPACE}
