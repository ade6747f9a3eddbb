{{- include "cnp.values" . -}}
{{- if .Values.csiDriver.create -}}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driver.name | quote }}
spec:
  {{- set (deepCopy .Values.csiDriver.spec) "storageCapacity" .Values.capacity.enabled | toYaml | nindent 2 }}
{{- end }}
