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
            {{- range .Values.coordinator.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          {{- include "cnp.container" (list . .Values.coordinator) | nindent 10 }}
