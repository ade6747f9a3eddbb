# Immediate claims of one namespace and group share a node, so one pod can use both.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vm-disk
  annotations: {csi-node-provisioner.io/group: vm}
spec:
  storageClassName: local-immediate
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 2Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vm-scratch
  annotations: {csi-node-provisioner.io/group: vm}
spec:
  storageClassName: local-immediate
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
