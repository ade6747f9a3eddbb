{{- include "cnp.values" . -}}
{{- define "cnp.contents.variables" }}
{{- include "cnp.changed" (list "metadata" "metadata.annotations") }}
{{- end }}

{{- define "cnp.contents.validations" }}
- message: a node may write only the snapshots of its driver that are sent to it
  expression: >-
    oldObject.spec.driver == '{{ .Values.driver.name }}' &&
    oldObject.metadata.?labels[?'snapshot.storage.kubernetes.io/managed-by'].orValue('') == variables.node
- message: a node may change only a snapshot's status, annotations and finalizers
  expression: object.spec == oldObject.spec && variables.changedMetadata.all(k, k in ['annotations', 'finalizers'])
# The others say where the snapshot is, which Secret deletes it, and whether it may be restored in another volume mode.
- message: a node may change only the annotation and the finalizer that belong to csi-snapshotter
  expression: >-
    variables.changedAnnotations.all(k, k == 'snapshot.storage.kubernetes.io/volumesnapshot-being-created') &&
    object.metadata.?finalizers.orValue([]).filter(f, f != 'snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection') ==
    oldObject.metadata.?finalizers.orValue([]).filter(f, f != 'snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection')
{{- end }}

{{- if .Values.snapshots.enabled }}
{{- include "cnp.policy" (dict "root" . "name" "contents" "group" "snapshot.storage.k8s.io"
      "resource" "volumesnapshotcontents, volumesnapshotcontents/status" "operations" "UPDATE") }}
{{- end }}
