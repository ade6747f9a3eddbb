{{- define "cnp.resize.variables" }}
{{- include "cnp.changed" (list "metadata" "metadata.annotations" "status") }}
{{- include "cnp.claimOwner" . }}
{{- include "cnp.routed" "oldObject" }}
{{- end }}

{{- define "cnp.resize.validations" }}
- message: a sidecar may resize only its driver's claims on its node
  expression: variables.ourDriver && (variables.routed || variables.selected)
# A write to the status can change metadata too.
- message: a sidecar may change only the progress of a resize
  expression: >-
    variables.changedMetadata.all(k, k == 'annotations') &&
    variables.changedAnnotations.all(k, k == 'volume.kubernetes.io/node-expansion-not-required') &&
    variables.changedStatus.all(k, k in ['capacity', 'conditions', 'allocatedResources', 'allocatedResourceStatuses'])
{{- end }}

{{- if .Values.resize.enabled }}
{{- include "cnp.policy" (dict "root" . "name" "resize" "group" "" "resource" "persistentvolumeclaims/status" "operations" "UPDATE") }}
{{- end }}
