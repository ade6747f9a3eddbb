# Swaps external-provisioner for csi-node-provisioner in a driver's own manifests.
# They must hold one DaemonSet, with a namespace, a service account and a
# container named csi-provisioner. See docs/migration.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
  - image.yaml
# Unlike a patch, a replacement fails if the container is not there.
replacements:
  - source: {kind: ConfigMap, name: csi-node-provisioner-image, fieldPath: data.image}
    targets:
      - select: {kind: DaemonSet}
        fieldPaths: ["spec.template.spec.containers.[name=csi-provisioner].image"]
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
