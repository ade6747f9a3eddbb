# PostgreSQL under pgbench, from the host's own programs. One more client tells the test of each row once it is committed.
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
      securityContext: {runAsUser: 65534, fsGroup: 65534, fsGroupChangePolicy: OnRootMismatch}
      terminationGracePeriodSeconds: 120
      containers:
        - name: main
          image: localhost/busybox:test
          imagePullPolicy: Never
          env:
            - {name: PATH, value: "/bin:POSTGRES"}
            - {name: PGDATA, value: /data/pg}
            - {name: PGHOST, value: /run}
            - {name: PGDATABASE, value: postgres}
          command:
            - sh
            - -c
            - |
              set -e
              echo nobody:x:65534:65534::/:/bin/sh >/etc/passwd
              [ -d $PGDATA ] || initdb --no-locale
              chmod 700 $PGDATA
              pg_ctl start --options "-k /run -h ''"
              if [ ! -e /data/ready ]; then
                pgbench --initialize --init-steps dtGp --scale 280
                psql -c 'create table acked (line text)' -c checkpoint
                touch /data/ready
              fi
              trap 'pg_ctl stop --timeout 120; exit' TERM
              pgbench --no-vacuum --client 4 --rate 500 --time 86400 &
              while true; do
                line=$(cat /proc/sys/kernel/random/uuid)
                psql -qc "insert into acked values ('$line')" && echo $line | nc LEDGER || true
                sleep 0.05
              done
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: usr, mountPath: /usr, readOnly: true}
            - {name: usr, mountPath: /lib, subPath: lib, readOnly: true}
            - {name: usr, mountPath: /lib64, subPath: lib64, readOnly: true}
            - {name: scratch, mountPath: /run, subPath: run}
            - {name: scratch, mountPath: /etc, subPath: etc}
      volumes:
        - {name: usr, hostPath: {path: /usr}}
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        storageClassName: movable
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
