# One pod that writes all the time, and tells the test of each write once it is stored.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: writer}
spec:
  selector:
    matchLabels: {app: writer}
  template:
    metadata:
      labels: {app: writer}
    spec:
      containers:
        - name: main
          image: localhost/busybox:test
          imagePullPolicy: Never
          command:
            - sh
            - -c
            - |
              trap exit TERM
              while true; do
                line=$(cat /proc/sys/kernel/random/uuid)
                echo $line >>/data/log && echo $line | nc LEDGER
                sleep 0.05
              done
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        storageClassName: movable
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
