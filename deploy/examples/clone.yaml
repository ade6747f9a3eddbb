# A clone is made on its source's node. The source is in group.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vm-disk-copy
spec:
  dataSource: {kind: PersistentVolumeClaim, name: vm-disk}
  storageClassName: local-immediate
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 2Gi}}
