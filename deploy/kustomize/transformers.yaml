# Gives the bindings a namespace to copy if the manifests name none. A namespace in your kustomization replaces it.
apiVersion: builtin
kind: NamespaceTransformer
metadata: {name: default-namespace, namespace: default}
unsetOnly: true
setRoleBindingSubjects: none
fieldSpecs:
  - {path: metadata/namespace, create: true}
---
# Unlike a patch, a replacement fails if the container is not there.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: swap}
replacements:
  - source: {kind: ConfigMap, name: csi-node-provisioner-image, fieldPath: data.image}
    targets:
      - select: {kind: DaemonSet}
        fieldPaths: ["spec.template.spec.containers.[name=^(csi|external)-provisioner$].image"]
  - source: {kind: DaemonSet, fieldPath: spec.template.spec.serviceAccountName}
    targets:
      - select: {name: csi-node-provisioner, kind: ClusterRoleBinding}
        fieldPaths: [subjects.0.name]
      - select: {name: csi-node-provisioner, kind: RoleBinding}
        fieldPaths: [subjects.0.name]
  - source: {kind: DaemonSet, fieldPath: metadata.namespace}
    targets:
      - select: {name: csi-node-provisioner, kind: ClusterRoleBinding}
        fieldPaths: [subjects.0.namespace]
      - select: {name: csi-node-provisioner, kind: RoleBinding}
        fieldPaths: [subjects.0.namespace, metadata.namespace]
      - select: {name: csi-node-provisioner, kind: Role}
        fieldPaths: [metadata.namespace]
---
# Keeps the state outside kubelet's directory, which a reset of the node empties.
apiVersion: builtin
kind: ReplacementTransformer
metadata: {name: state}
replacements:
  # This leaves a --state-dir of your own as it is. The pattern matches any such flag. If there
  # is none, the pattern itself is appended, and its part before the "=" becomes the flag's name.
  - source: {kind: ConfigMap, name: csi-node-provisioner-image, fieldPath: data.stateFlag}
    targets:
      - select: {kind: DaemonSet}
        fieldPaths: ["spec.template.spec.containers.[name=^(csi|external)-provisioner$].args.[=-state-dir|none=/csi-node-provisioner-state]"]
        options: {create: true, delimiter: "=", index: 0}
  - source: {kind: ConfigMap, name: csi-node-provisioner-image, fieldPath: data.stateMount}
    targets:
      - select: {kind: DaemonSet}
        fieldPaths: ["spec.template.spec.containers.[name=^(csi|external)-provisioner$].volumeMounts.[name=csi-node-provisioner-state].mountPath"]
        options: {create: true}
  - source: {kind: ConfigMap, name: csi-node-provisioner-image, fieldPath: data.stateDir}
    targets:
      - select: {kind: DaemonSet}
        fieldPaths: ["spec.template.spec.volumes.[name=csi-node-provisioner-state].hostPath.path"]
        options: {create: true}
  - source: {kind: ConfigMap, name: csi-node-provisioner-image, fieldPath: data.stateType}
    targets:
      - select: {kind: DaemonSet}
        fieldPaths: ["spec.template.spec.volumes.[name=csi-node-provisioner-state].hostPath.type"]
        options: {create: true}
