# Chart values for a typical driver. deploy/manifests is rendered from them.
driver:
  name: local.example.com
  container:
    image: example-csi-driver:v1
    args: [--endpoint=unix:///csi/csi.sock, --node-id=$(NODE_NAME)]
    securityContext: {privileged: true}
    # Without its probe, a container that loses its socket never gets it back. So the registrar has one too.
    livenessProbe:
      httpGet: {path: /healthz, port: 9808}
      timeoutSeconds: 5
      failureThreshold: 5
    volumeMounts:
      - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
      - {name: data, mountPath: /data}
  extraContainers:
    - name: registrar
      image: csi-node-driver-registrar:v2.15.0
      args:
        - --csi-address=/csi/csi.sock
        - --kubelet-registration-path=/var/lib/kubelet/plugins/local.example.com/csi.sock
        - --http-endpoint=:9809
      livenessProbe:
        httpGet: {path: /healthz, port: 9809}
        timeoutSeconds: 5
        failureThreshold: 5
      volumeMounts:
        - {name: registration, mountPath: /registration}
    - name: liveness-probe
      image: livenessprobe:v2.19.0
      args: [--csi-address=/csi/csi.sock, "--http-endpoint=:9808"]
  volumes:
    - {name: pods, hostPath: {path: /var/lib/kubelet/pods, type: Directory}}
    - {name: registration, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
    - {name: data, hostPath: {path: /var/lib/example-csi, type: DirectoryOrCreate}}

storageClasses:
  - name: local
  # Only some nodes have this pool.
  - name: local-fast
    guard: class
    parameters: {pool: fast}
  - name: local-immediate
    volumeBindingMode: Immediate
    annotations: {csi-node-provisioner.io/every-node: allowed}
