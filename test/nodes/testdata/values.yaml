image: {repository: localhost/csi-node-provisioner, tag: test, pullPolicy: Never}

driver:
  name: test.csi-node-provisioner.io
  container:
    name: driver
    image: localhost/testdriver:test
    imagePullPolicy: Never
    args:
      - --dir=/data
      - --pool=default=200Gi
      - --node-id=id-of-$(NODE_NAME)
      - --topology=test.csi-node-provisioner.io/node=$(NODE_NAME)
      - --stable-ids
      - --node-expansion-required
      - --registration-dir=/registration
      - --kubelet-endpoint=/var/lib/kubelet/plugins/test.csi-node-provisioner.io/csi.sock
    securityContext: {privileged: true}
    # Stands in for the probes of deploy/examples, which need other projects' images.
    livenessProbe:
      exec:
        command: [test, -S, /csi/csi.sock, -a, -S, /registration/test.csi-node-provisioner.io-reg.sock]
      periodSeconds: 5
      timeoutSeconds: 5
    volumeMounts:
      - {name: data, mountPath: /data}
      - {name: registration, mountPath: /registration}
      - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
      - {name: plugins, mountPath: /var/lib/kubelet/plugins, mountPropagation: Bidirectional}
  volumes:
    - {name: data, hostPath: {path: /var/lib/testdriver, type: DirectoryOrCreate}}
    - {name: registration, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
    - {name: plugins, hostPath: {path: /var/lib/kubelet/plugins, type: Directory}}
    - {name: pods, hostPath: {path: /var/lib/kubelet/pods, type: Directory}}

daemonSet:
  # Lets a test take the driver from a node.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: no-driver, operator: DoesNotExist}]

sidecar:
  # Any shorter, and a busy host would make live nodes look dead.
  extraArgs: [--heartbeat-interval=5s]

coordinator:
  extraArgs: [--heartbeat-interval=5s, --rescue-grace=15s]
  # One replica on each node, for certain.
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {app.kubernetes.io/component: coordinator}

csiDriver:
  spec: {fsGroupPolicy: File}

resize: {enabled: true}
modify: {enabled: true}
move: {enabled: true}
snapshots:
  enabled: true
  image: localhost/csi-snapshotter:test
  imagePullPolicy: Never
  # At the default rate, its last write to a content can come after the storage suite has read that for an update.
  extraArgs: [--kube-api-qps=100, --kube-api-burst=200]
  classes: [{name: local}]

storageClasses:
  - name: local
  - name: immediate
    volumeBindingMode: Immediate
  - name: movable
    annotations: {csi-node-provisioner.io/move: allowed}
  - name: following
    annotations: {csi-node-provisioner.io/move: allowed, csi-node-provisioner.io/on-drain: move}
  - name: everywhere
    annotations: {csi-node-provisioner.io/every-node: allowed}
