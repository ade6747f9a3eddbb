# A driver that runs external-provisioner, with only the rules that it needs.
apiVersion: v1
kind: ServiceAccount
metadata: {name: driver, namespace: $site}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: $site}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create, update, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattachments], verbs: [get, list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: $site}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: $site}
subjects: [{kind: ServiceAccount, name: driver, namespace: $site}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: driver, namespace: $site}
rules:
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, create, update, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: driver, namespace: $site}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: driver}
subjects: [{kind: ServiceAccount, name: driver, namespace: $site}]
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: $driver}
spec: {storageCapacity: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: $site}
provisioner: $driver
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: driver, namespace: $site}
spec:
  # The test rolls the nodes, one at a time.
  updateStrategy: {type: OnDelete}
  selector: {matchLabels: {app: driver}}
  template:
    metadata: {labels: {app: driver}}
    spec:
      serviceAccountName: driver
      nodeSelector: {example.com/site: $site}
      terminationGracePeriodSeconds: 0
      containers:
        - name: csi-provisioner
          image: external-provisioner
          args: [--node-deployment, --strict-topology, --immediate-topology=false, --enable-capacity, --capacity-ownerref-level=1]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          volumeMounts: [{name: socket, mountPath: /csi}]
        - {name: driver, image: driver}
      volumes:
        - {name: socket, hostPath: {path: /var/lib/kubelet/plugins/$driver}}
        - {name: plugins, hostPath: {path: /var/lib/kubelet/plugins}}
