# One claim, and a separate volume behind it on each node. The class must allow it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cache
  annotations: {csi-node-provisioner.io/every-node: "true"}
spec:
  storageClassName: local-immediate
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
