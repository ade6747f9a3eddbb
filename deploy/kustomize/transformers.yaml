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
