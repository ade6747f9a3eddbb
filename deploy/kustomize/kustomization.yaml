# Swaps external-provisioner for csi-node-provisioner in a driver's own manifests. They must hold one DaemonSet, with a
# serviceAccountName and a container named csi-provisioner or external-provisioner. See docs/migration.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
  - image.yaml
transformers:
  - transformers.yaml
