{{- include "cnp.values" . -}}
{{/* The label of a class, shortened as the sidecar does. */}}
{{- define "cnp.classLabel" -}}
class.csi-node-provisioner.io/
{{- if le (len .) 63 }}{{ . }}{{ else }}{{ regexReplaceAll "[.-]+$" (trunc 46 .) "" }}_{{ sha256sum . | trunc 16 }}{{ end }}
{{- end }}

{{- include "cnp.distinct" (list "storageClasses" .Values.storageClasses) }}
{{- range .Values.storageClasses }}
{{- $onLoss := get (.annotations | default dict) "csi-node-provisioner.io/on-node-loss" | trim | lower }}
{{- if and (eq $onLoss "delete") (not $.Values.coordinator.deleteOnNodeLoss) }}
{{- fail (printf "class %s has on-node-loss: delete, which needs coordinator.deleteOnNodeLoss=true" .name) }}
{{- end }}

{{- if and (eq (get (.annotations | default dict) "csi-node-provisioner.io/move" | trim | lower) "allowed") (not $.Values.move.enabled) }}
{{- fail (printf "class %s has move: allowed, which needs move.enabled=true" .name) }}
{{- end }}

{{- $class := merge (omit . "name" "guard" "annotations" | deepCopy) (dict "volumeBindingMode" "WaitForFirstConsumer") }}
{{- if not (hasKey . "allowVolumeExpansion") }}{{ $_ := set $class "allowVolumeExpansion" $.Values.resize.enabled }}{{ end }}
{{- $keys := dict "ready" (print "ready.csi-node-provisioner.io/" $.Values.driver.name) "class" (include "cnp.classLabel" .name) }}
{{- with get $keys (.guard | default "ready") }}
{{- /* Terms are alternatives, so each one needs the guard. */}}
{{- $guard := dict "key" . "values" (list "true") }}
{{- $terms := list }}
{{- range $class.allowedTopologies | default (list dict) }}
{{- $terms = append $terms (dict "matchLabelExpressions" (append (.matchLabelExpressions | default list) $guard)) }}
{{- end }}
{{- $_ := set $class "allowedTopologies" $terms }}
{{- end }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  {{- pick . "name" "annotations" | toYaml | nindent 2 }}
provisioner: {{ $.Values.driver.name | quote }}
{{ toYaml $class }}
{{- end }}
