{{- include "cnp.values" . -}}
{{- $me := list . "coordinator" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "cnp.metadata" $me | nindent 2 }}
spec:
  replicas: {{ .Values.coordinator.replicas }}
  selector:
    matchLabels:
      {{- include "cnp.selector" $me | nindent 6 }}
  template:
    metadata:
      {{- with .Values.coordinator.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      labels:
        {{- include "cnp.selector" $me | nindent 8 }}
    spec:
      serviceAccountName: {{ include "cnp.name" $me }}
      {{- $tolerations := .Values.coordinator.tolerations | default list }}
      {{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
      {{- /* By default, a replica on a dead node would be replaced only after five minutes. */}}
      {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 5) }}
      {{- end }}
      {{- include "cnp.pod" (list . (merge (dict "tolerations" $tolerations) .Values.coordinator)) | nindent 6 }}
      {{- if not .Values.coordinator.affinity }}
      # Each revision is spread by itself, or an upgrade could leave both new replicas on one node.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "cnp.selector" $me | nindent 14 }}
      {{- end }}
      containers:
        - name: coordinator
          args:
            - coordinator
            - --driver={{ .Values.driver.name }}
            - --http-endpoint=:{{ .Values.coordinator.port }}
            {{- if .Values.move.enabled }}
            - --mover-image={{ include "cnp.moverImage" . }}
            - --mover-service-account={{ include "cnp.name" (list . "mover") }}
            - --mover-bandwidth={{ .Values.move.bandwidth | default 0 }}
            - {{ print "--mover-pod=" (include "cnp.podSettings" .Values.move) | quote }}
            - --moves-per-node={{ int .Values.move.perNode }}
            {{- end }}
            {{- if .Values.drain.enabled }}
            - --blocker-image={{ include "cnp.image" . }}
            - --blocker-service-account={{ include "cnp.name" (list . "blocker") }}
            - {{ print "--blocker-pod=" (include "cnp.podSettings" .Values.drain) | quote }}
            {{- if .Values.drain.webhook.enabled }}
            - --webhook-configuration={{ include "cnp.name" (list . "evictions") }}
            - --webhook-address=:{{ .Values.drain.webhook.port }}
            {{- end }}
            {{- end }}
            {{- range .Values.coordinator.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          {{- include "cnp.container" (list . .Values.coordinator) | nindent 10 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "cnp.metadata" $me | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "cnp.selector" $me | nindent 6 }}
