apiVersion: v2
name: csi-node-provisioner
description: Runs a node-local CSI driver with csi-node-provisioner beside it
type: application
version: 0.1.0
appVersion: v0.1.0
# The admission policy needs the node's name in pod-bound tokens.
kubeVersion: ">=1.30.0-0"
