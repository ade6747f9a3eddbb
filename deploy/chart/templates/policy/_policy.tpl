{{/*
A policy on the sidecar's writes to one resource, or on .component's, and its binding. Its variables
and validations come from the templates "cnp.<name>.variables" and "cnp.<name>.validations".
*/}}
{{- define "cnp.policy" -}}
{{- $root := .root }}
{{- if $root.Values.policy.enabled }}
{{- $component := .component | default "sidecar" }}
{{- $account := include "cnp.name" (list $root $component) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $account }}-{{ .name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [{{ quote .group }}], apiVersions: ["*"], operations: [{{ .operations }}], resources: [{{ .resource }}]}
    {{- if .ownNamespace }}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ $root.Release.Namespace | quote }}}
    {{- end }}
  matchConditions:
    - name: {{ $component }}
      expression: request.userInfo.username == 'system:serviceaccount:{{ $root.Release.Namespace }}:{{ $account }}'
  variables:
    {{- if not .component }}
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    {{- end }}
    {{- include (printf "cnp.%s.variables" .name) $root | trim | nindent 4 }}
  validations:
    {{- if not .component }}
    - message: a sidecar's token must be bound to a pod on a node
      expression: variables.node != ''
    {{- end }}
    {{- include (printf "cnp.%s.validations" .name) $root | trim | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $account }}-{{ .name }}
spec:
  policyName: {{ $account }}-{{ .name }}
  validationActions: [Deny]
{{- end }}
{{- end }}

{{/*
For each path given, a variable named after its last part: the keys under it that
an update adds, removes or changes. Listing what may change, and not what may
not, also covers the fields of later Kubernetes releases.
*/}}
{{- define "cnp.changed" }}
{{- range . }}
- name: changed{{ splitList "." . | last | title }}
  expression: >-
    [dyn(oldObject).?{{ . }}.orValue({})].map(was, [dyn(object).?{{ . }}.orValue({})].map(now,
    was.filter(k, !(k in now) || was[k] != now[k]) + now.filter(k, !(k in was))))[0][0]
    {{- if eq . "metadata" }}
    .filter(k, !(k in ['managedFields', 'resourceVersion', 'generation']))
    {{- end }}
{{- end }}
{{- end }}

{{/* The variable "routed": whether the given object's route label names the caller's node. */}}
{{- define "cnp.routed" }}
# CEL cannot hash, so of a shortened name only the readable part is checked.
- name: routed
  expression: >-
    [{{ . }}.metadata.?labels[?'csi-node-provisioner.io/node'].orValue('')].all(route,
    size(variables.node) <= 63 ? route == variables.node :
    route.startsWith(variables.node.substring(0, 46).find('^.*[^.-]') + '_'))
{{- end }}

{{/* The variables "selected" and "ourDriver", about the claim before the update. */}}
{{- define "cnp.claimOwner" }}
- name: annotations
  expression: oldObject.metadata.?annotations.orValue({})
- name: selected
  expression: >-
    variables.annotations[?'volume.kubernetes.io/selected-node']
    .or(variables.annotations[?'volume.alpha.kubernetes.io/selected-node']).orValue('') == variables.node
# A claim has no provisioner just after it is created, or if it was bound by hand.
- name: ourDriver
  expression: >-
    ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner']
    .all(k, !(k in variables.annotations) || variables.annotations[k] == '{{ .Values.driver.name }}')
{{- end }}

{{/* True if the update adds the given finalizer and touches no other. */}}
{{- define "cnp.addsFinalizer" -}}
object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) + ['{{ . }}']
{{- end }}
