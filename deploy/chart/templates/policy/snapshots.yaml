{{- include "cnp.values" . -}}
{{- define "cnp.snapshots.variables" }}
{{- include "cnp.changed" (list "metadata") }}
{{- end }}

{{- define "cnp.snapshots.validations" }}
- message: a sidecar may only add the restore finalizer to a snapshot
  expression: >-
    object.spec == oldObject.spec && variables.changedMetadata.all(k, k == 'finalizers' &&
    {{ include "cnp.addsFinalizer" "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection" }})
{{- end }}

{{- include "cnp.policy" (dict "root" . "name" "snapshots" "group" "snapshot.storage.k8s.io" "resource" "volumesnapshots" "operations" "UPDATE") }}
