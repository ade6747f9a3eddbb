apiVersion: postgresql.cnpg.io/v1
kind: Cluster
metadata: {name: pg, namespace: default}
spec:
  instances: INSTANCES
  imageName: localhost/postgres:15
  storage: {storageClass: following, size: 1Gi}
