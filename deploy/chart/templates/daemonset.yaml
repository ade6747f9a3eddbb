{{- include "cnp.values" . -}}
{{- $me := list . "sidecar" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "cnp.metadata" $me | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "cnp.selector" $me | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # No surge: a second sidecar on a node waits for the first one's lock, and never gets ready.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.daemonSet.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "cnp.selector" $me | nindent 8 }}
      {{- with .Values.daemonSet.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "cnp.name" $me }}
      {{- include "cnp.pod" (list . .Values.daemonSet) | nindent 6 }}
      {{- with .Values.driver.initContainers }}
      initContainers:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: csi-node-provisioner
          args:
            - --csi-address=/csi/{{ .Values.driver.socket }}
            - --state-dir=/state
            - --coordinator=false
            - --strict-topology
            - --http-endpoint=:{{ .Values.sidecar.port }}
            {{- if .Values.capacity.enabled }}
            - --enable-capacity
            - --capacity-ownerref-level=1
            {{- end }}
            {{- if .Values.resize.enabled }}
            - --enable-resize
            {{- end }}
            {{- if .Values.modify.enabled }}
            - --enable-modify
            {{- end }}
            {{- range .Values.sidecar.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          volumeMounts:
            - {name: socket-dir, mountPath: /csi}
            - {name: csi-node-provisioner-state, mountPath: /state}
          {{- include "cnp.container" (list . .Values.sidecar) | nindent 10 }}
        {{- if .Values.snapshots.enabled }}
        - name: csi-snapshotter
          image: {{ required "snapshots.image must name a csi-snapshotter image" .Values.snapshots.image | quote }}
          imagePullPolicy: {{ .Values.snapshots.imagePullPolicy }}
          args:
            - --csi-address=/csi/{{ .Values.driver.socket }}
            - --node-deployment
            {{- range .Values.snapshots.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          volumeMounts:
            - {name: socket-dir, mountPath: /csi}
          {{- dict "resources" .Values.snapshots.resources "securityContext" .Values.sidecar.securityContext | toYaml | nindent 10 }}
        {{- end }}
        {{- range prepend (.Values.driver.extraContainers | default list) .Values.driver.container }}
        {{- include "cnp.driverContainer" . | nindent 8 }}
        {{- end }}
      volumes:
        - name: socket-dir
          hostPath:
            path: {{ printf "%s/plugins/%s" .Values.kubeletDir .Values.driver.name | clean | quote }}
            type: DirectoryOrCreate
        # Outside kubelet's directory, which a reset of the node empties.
        - name: csi-node-provisioner-state
          hostPath:
            path: {{ clean .Values.stateDir | quote }}
            type: DirectoryOrCreate
        {{- with .Values.driver.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
