# List this before the main component if the DaemonSet has serviceAccount, the old name of serviceAccountName.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: DaemonSet, fieldPath: spec.template.spec.serviceAccount}
    targets:
      - select: {kind: DaemonSet}
        fieldPaths: [spec.template.spec.serviceAccountName]
        options: {create: true}
