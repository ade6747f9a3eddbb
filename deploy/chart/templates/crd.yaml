{{- include "cnp.values" . -}}
{{/*
Helm never upgrades what is in crds/, so this is a template. All releases of the chart share the CRD: the first to need it
owns it, and the others leave it alone. It is kept, as deleting it would delete every release's moves.
*/}}
{{- if .Values.move.enabled }}
{{- $crd := .Files.Get "files/crd.yaml" | fromYaml }}
{{- $installed := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $crd.metadata.name }}
{{- $marks := dig "metadata" "annotations" dict $installed }}
{{- $ours := and (eq (get $marks "meta.helm.sh/release-name") .Release.Name) (eq (get $marks "meta.helm.sh/release-namespace") .Release.Namespace) }}
{{- if or (not $installed) $ours }}
{{- $_ := set $crd.metadata.annotations "helm.sh/resource-policy" "keep" }}
{{ toYaml $crd }}
{{- end }}
{{- end }}
