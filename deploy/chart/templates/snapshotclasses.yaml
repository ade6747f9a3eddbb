{{- include "cnp.values" . -}}
{{- if .Values.snapshots.enabled }}
{{- include "cnp.distinct" (list "snapshots.classes" .Values.snapshots.classes) }}
{{- range .Values.snapshots.classes }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  {{- pick . "name" "annotations" "labels" | toYaml | nindent 2 }}
driver: {{ $.Values.driver.name | quote }}
deletionPolicy: {{ .deletionPolicy | default "Delete" }}
{{- with .parameters }}
parameters:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- else if .Values.snapshots.classes }}
{{- fail "snapshots.classes needs snapshots.enabled" }}
{{- end }}
