# Chart values for csi-driver-host-path, which keeps each volume in a directory. That driver is for trying things out.
driver:
  name: hostpath.csi.k8s.io
  container:
    image: registry.k8s.io/sig-storage/hostpathplugin:v1.17.1
    args: [--endpoint=unix:///csi/csi.sock, --nodeid=$(NODE_NAME), --capacity=fast=10Gi]
    securityContext: {privileged: true}
    # Without its probe, a container that loses its socket never gets it back. So the registrar has one too.
    livenessProbe:
      httpGet: {path: /healthz, port: 9808}
      timeoutSeconds: 5
      failureThreshold: 5
    volumeMounts:
      - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
      - {name: plugins, mountPath: /var/lib/kubelet/plugins, mountPropagation: Bidirectional}
      - {name: data, mountPath: /csi-data-dir}
      - {name: devices, mountPath: /dev}
  extraContainers:
    - name: registrar
      image: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.17.0
      args:
        - --csi-address=/csi/csi.sock
        - --kubelet-registration-path=/var/lib/kubelet/plugins/hostpath.csi.k8s.io/csi.sock
        - --http-endpoint=:9809
      livenessProbe:
        httpGet: {path: /healthz, port: 9809}
        timeoutSeconds: 5
        failureThreshold: 5
      volumeMounts:
        - {name: registration, mountPath: /registration}
    - name: liveness-probe
      image: registry.k8s.io/sig-storage/livenessprobe:v2.19.0
      args: [--csi-address=/csi/csi.sock, "--http-endpoint=:9808"]
  volumes:
    - {name: pods, hostPath: {path: /var/lib/kubelet/pods, type: Directory}}
    - {name: plugins, hostPath: {path: /var/lib/kubelet/plugins, type: Directory}}
    - {name: registration, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
    - {name: data, hostPath: {path: /var/lib/csi-hostpath-data, type: DirectoryOrCreate}}
    - {name: devices, hostPath: {path: /dev, type: Directory}}

csiDriver:
  spec: {podInfoOnMount: true, fsGroupPolicy: File}

resize: {enabled: true}
move: {enabled: true}

storageClasses:
  - name: local
    parameters: {kind: fast}
    annotations:
      csi-node-provisioner.io/move: allowed
      csi-node-provisioner.io/on-drain: move
