{{- define "cnp.contents.variables" }}
{{- include "cnp.changed" (list "metadata") }}
{{- end }}

{{- define "cnp.contents.validations" }}
- message: a node may write only the snapshots of its driver that are sent to it
  expression: >-
    oldObject.spec.driver == '{{ .Values.driver.name }}' &&
    oldObject.metadata.?labels[?'snapshot.storage.kubernetes.io/managed-by'].orValue('') == variables.node
- message: a node may change only a snapshot's status, annotations and finalizers
  expression: object.spec == oldObject.spec && variables.changedMetadata.all(k, k in ['annotations', 'finalizers'])
{{- end }}

{{- if .Values.snapshots.enabled }}
{{- include "cnp.policy" (dict "root" . "name" "contents" "group" "snapshot.storage.k8s.io"
      "resource" "volumesnapshotcontents, volumesnapshotcontents/status" "operations" "UPDATE") }}
{{- end }}
