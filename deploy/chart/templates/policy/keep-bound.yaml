{{- include "cnp.values" . -}}
{{- if .Values.policy.enabled }}
{{ .Files.Get "files/keep-bound.yaml" | replace "csi-node-provisioner-keep-bound" (include "cnp.name" (list . "keep-bound")) }}
{{- end }}
