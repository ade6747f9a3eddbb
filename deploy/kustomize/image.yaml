# Only values for the replacements; it is not part of the output.
apiVersion: v1
kind: ConfigMap
metadata:
  name: csi-node-provisioner-image
  annotations: {config.kubernetes.io/local-config: "true"}
data:
  image: csi-node-provisioner:v0.1.0
  stateFlag: --state-dir
  stateMount: /csi-node-provisioner-state
  stateDir: /var/lib/csi-node-provisioner
  stateType: DirectoryOrCreate
