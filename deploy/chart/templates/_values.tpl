{{/*
Every template starts with this. It gives the values that are missing their defaults, and refuses what the schema cannot.
Helm drops a value that is left blank, and under --reuse-values it knows only the defaults of the earlier chart.
*/}}
{{- define "cnp.values" }}
{{- include "cnp.fill" (list .Values (.Files.Get "files/defaults.yaml" | fromYaml)) }}
{{- include "cnp.checkSecrets" .Values.secrets }}
{{- include "cnp.checkBandwidth" .Values.move.bandwidth }}
{{- end }}

{{/* Takes (list <values> <their defaults>). The pod's own fields stay as they are, since null is how one removes those. */}}
{{- define "cnp.fill" }}
{{- $values := first . }}
{{- range $key, $default := omit (last .) "resources" "securityContext" "tolerations" "priorityClassName" }}
{{- if kindIs "invalid" (index $values $key) }}
{{- $_ := set $values $key $default }}
{{- else if kindIs "map" $default }}
{{- include "cnp.fill" (list (index $values $key) $default) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "cnp.checkSecrets" }}
{{- if and .enabled (not .namespaces) (not .allNamespaces) }}
{{- fail "secrets.enabled needs a list in secrets.namespaces. To let every node read every Secret in the cluster, set secrets.allNamespaces=true" }}
{{- end }}
{{- if and .namespaces .allNamespaces }}
{{- fail "set either secrets.namespaces or secrets.allNamespaces" }}
{{- end }}
{{- end }}

{{- define "cnp.checkBandwidth" }}
{{- $unit := get (dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776) (regexFind "[A-Za-z]*$" .) }}
{{- $bytes := mulf (regexFind "^[0-9.]*" . | float64) $unit }}
{{- if and (gt $bytes 0.0) (lt $bytes 1024.0) }}
{{- fail (printf "move.bandwidth is %s bytes a second, but must be at least 1Ki. Give it a unit, as in 100Mi" .) }}
{{- end }}
{{- end }}
