{{- include "cnp.values" . -}}
{{- define "cnp.resize.variables" }}
{{- include "cnp.changed" (list "metadata" "metadata.annotations" "status") }}
{{- include "cnp.claimOwner" . }}
{{- include "cnp.routed" "oldObject" }}
{{- end }}

{{- define "cnp.resize.validations" }}
- message: a sidecar may resize only its driver's claims on its node
  expression: variables.ourDriver && (variables.routed || variables.selected)
# A write to the status can change metadata too.
- message: a sidecar may change only the progress of a resize{{ if .Values.modify.enabled }} or of a change of attributes{{ end }}
  expression: >-
    variables.changedMetadata.all(k, k == 'annotations') &&
    variables.changedAnnotations.all(k, k == 'volume.kubernetes.io/node-expansion-not-required') &&
    variables.changedStatus.all(k, k in ['conditions'
    {{- if .Values.resize.enabled }}, 'capacity', 'allocatedResources', 'allocatedResourceStatuses'{{ end }}
    {{- if .Values.modify.enabled }}, 'modifyVolumeStatus', 'currentVolumeAttributesClassName'{{ end }}])
{{- end }}

{{- if or .Values.resize.enabled .Values.modify.enabled }}
{{- include "cnp.policy" (dict "root" . "name" "resize" "group" "" "resource" "persistentvolumeclaims/status" "operations" "UPDATE") }}
{{- end }}
