{{/* The helpers that concern one component take (list $ "sidecar") or (list $ "coordinator"). */}}

{{- define "cnp.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "cnp.selector" -}}
app.kubernetes.io/name: csi-node-provisioner
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "cnp.metadata" -}}
name: {{ include "cnp.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "cnp.selector" . | nindent 2 }}
{{- end }}

{{/* A ClusterRole and a Role, with the rules given in YAML, bound to the component's account. */}}
{{- define "cnp.account" -}}
{{- $root := .root }}
{{- $name := include "cnp.name" (list $root .component) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cnp.metadata" (list $root .component) | nindent 2 }}
{{ include "cnp.grant" (dict "root" $root "name" $name "account" $name "rules" .cluster) }}
{{ include "cnp.grant" (dict "root" $root "name" $name "account" $name "rules" .namespaced "namespace" $root.Release.Namespace) }}
{{- end }}

{{/* A role and its binding: in .namespace if there is one, and otherwise everywhere. */}}
{{- define "cnp.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := merge (dict "name" .name) (pick . "namespace") | toYaml -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- $metadata | nindent 2 }}
rules:
  {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .account }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}

{{/* What both of our containers have. Takes (list $ <the component's values>). */}}
{{- define "cnp.container" -}}
{{- $root := first . }}
{{- $own := last . -}}
image: {{ include "cnp.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
ports:
  - {name: provisioner, containerPort: {{ $own.port }}}
livenessProbe:
  httpGet: {path: /healthz, port: provisioner}
  periodSeconds: 20
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: provisioner}
  periodSeconds: 5
  timeoutSeconds: 5
terminationMessagePolicy: FallbackToLogsOnError
{{ pick $own "resources" "securityContext" | toYaml }}
{{- end }}

{{/* What both pods have. Takes (list $ <the pod's values>). */}}
{{- define "cnp.pod" -}}
{{- $root := first . }}
{{- $own := last . }}
{{- $tolerations := $own.tolerations | default list }}
{{- range list "not-ready.csi-node-provisioner.io/" "startup-taint.cluster-autoscaler.kubernetes.io/" }}
{{- $tolerations = append $tolerations (dict "key" (print . $root.Values.driver.name) "operator" "Exists") }}
{{- end }}
{{- $pod := dict "tolerations" $tolerations }}
{{- range $key, $value := merge (pick $own "nodeSelector" "affinity" "priorityClassName" "hostNetwork" "hostPID") (pick $root.Values "imagePullSecrets") }}
{{- if $value }}{{ $_ := set $pod $key $value }}{{ end }}
{{- end }}
{{- if $own.hostNetwork }}{{ $_ := set $pod "dnsPolicy" "ClusterFirstWithHostNet" }}{{ end }}
{{- toYaml $pod }}
{{- end }}

{{/* One of the driver's containers, with /csi and NODE_NAME unless it has its own. */}}
{{- define "cnp.driverContainer" -}}
{{- $c := merge (deepCopy .) (dict "name" "driver") }}
{{- $mounts := list (dict "name" "socket-dir" "mountPath" "/csi") }}
{{- range .volumeMounts }}{{ if eq (clean .mountPath) "/csi" }}{{ $mounts = list }}{{ end }}{{ end }}
{{- $env := list (dict "name" "NODE_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName"))) }}
{{- range .env }}{{ if eq .name "NODE_NAME" }}{{ $env = list }}{{ end }}{{ end }}
{{- $_ := set $c "volumeMounts" (concat $mounts (.volumeMounts | default list)) }}
{{- $_ := set $c "env" (concat $env (.env | default list)) }}
{{- toYaml (list $c) }}
{{- end }}

{{/* Fails if two entries of a list have one name, as the later would silently win. Takes (list <the value's name> <the list>). */}}
{{- define "cnp.distinct" -}}
{{- $seen := dict }}
{{- range last . }}
{{- if hasKey $seen .name }}{{ fail (printf "%s has the class %s twice" (first $) .name) }}{{ end }}
{{- $_ := set $seen .name true }}
{{- end }}
{{- end }}

{{- define "cnp.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion | trimPrefix "@" }}
{{- .Values.image.repository }}{{ ternary "@" ":" (hasPrefix "sha256:" $tag) }}{{ $tag }}
{{- end }}

{{- define "cnp.moverImage" -}}
{{- .Values.move.image | default (include "cnp.image" .) }}
{{- end }}

{{/* Not empty if the coordinator needs its rights for moves: they are on, this upgrade turns them off, or one is still open. */}}
{{- define "cnp.endsMoves" -}}
{{- if or .Values.move.enabled (lookup "v1" "ServiceAccount" .Release.Namespace (include "cnp.name" (list . "mover"))) }}true
{{- else if .Capabilities.APIVersions.Has "csi-node-provisioner.io/v1alpha1" }}
{{- range (lookup "csi-node-provisioner.io/v1alpha1" "VolumeMove" .Release.Namespace "").items }}
{{- if .metadata.finalizers }}true{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The value of --mover-pod or --blocker-pod. Under --reuse-values, the priority class may be missing without having been removed. */}}
{{- define "cnp.podSettings" -}}
{{- dict "labels" .podLabels "annotations" .podAnnotations "resources" .resources
      "priorityClassName" (dig "priorityClassName" "system-node-critical" .) | toJson }}
{{- end }}
