# Keeps the journal away from the socket's directory, for a pod whose preStop hook removes that.
# The sidecar must be the first container, and be named external-provisioner. Otherwise edit the paths and the name.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/name, value: external-provisioner}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --state-dir=/state}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: provisioner-state, mountPath: /state}}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: provisioner-state, hostPath: {path: /var/lib/csi-node-provisioner, type: DirectoryOrCreate}}
