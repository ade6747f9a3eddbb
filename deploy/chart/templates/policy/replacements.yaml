{{- include "cnp.values" . -}}
{{/* A claim refers to its PV by name. While a move or adopt makes that PV again, the name is free for a moment. */}}

{{- define "cnp.replacements.variables" }}
# A move lists the names in a ConfigMap. adopt keeps the whole PV in one, as JSON, which CEL cannot parse.
- name: mention
  expression: >-
    '"metadata":{"name":"' + object.metadata.name + '"'
{{- end }}

{{- define "cnp.replacements.validations" }}
- message: a sidecar may not create a PV that a move or adopt is making again
  expression: >-
    !(object.metadata.name in params.?data.reserved.orValue('').split(' ')) &&
    params.?data.orValue({}).all(k, !params.data[k].contains(variables.mention))
{{- end }}

{{/*
When the last policy on ConfigMap parameters goes, the API server stops watching them until it restarts.
A later installation's policy would then see no record, and allow everything. So this one is kept.
*/}}
{{- $records := dict "namespace" .Release.Namespace "selector" (dict "matchLabels" (dict "csi-node-provisioner.io/driver" .Values.driver.name)) }}
{{- include "cnp.policy" (dict "root" . "name" "replacements" "group" "" "resource" "persistentvolumes" "operations" "CREATE"
      "paramKind" "ConfigMap" "paramRef" $records "keep" true) }}
