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
      {{- include "cnp.pod" (list . .Values.coordinator) | nindent 6 }}
      {{- if not .Values.coordinator.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "cnp.selector" $me | nindent 20 }}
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
            - --moves-per-node={{ .Values.move.perNode }}
            {{- end }}
            {{- range .Values.coordinator.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          {{- include "cnp.container" (list . .Values.coordinator) | nindent 10 }}
