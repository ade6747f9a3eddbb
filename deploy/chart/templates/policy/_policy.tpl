{{/*
A policy on the sidecar's writes to one resource, or on .component's, and its binding. Its variables
and validations come from the templates "cnp.<name>.variables" and "cnp.<name>.validations".
With .paramKind and .paramRef, a write must pass against each such object that exists.
With .labels or .condition, only objects that match are checked. With .keep, both outlive the release.
*/}}
{{- define "cnp.policy" -}}
{{- $root := .root }}
{{- if $root.Values.policy.enabled }}
{{- $component := .component | default "sidecar" }}
{{- $account := include "cnp.name" (list $root $component) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $account }}-{{ .name }}
  {{- if .keep }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  failurePolicy: Fail
  {{- with .paramKind }}
  paramKind: {apiVersion: v1, kind: {{ . }}}
  {{- end }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [{{ quote .group }}], apiVersions: ["*"], operations: [{{ .operations }}], resources: [{{ .resource }}]}
    {{- with .labels }}
    objectSelector:
      matchLabels: {{ toJson . }}
    {{- end }}
    {{- if .ownNamespace }}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ $root.Release.Namespace | quote }}}
    {{- end }}
  matchConditions:
    - name: {{ $component }}
      expression: request.userInfo.username == 'system:serviceaccount:{{ $root.Release.Namespace }}:{{ $account }}'
    {{- with .condition }}
    - name: object
      expression: {{ quote . }}
    {{- end }}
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
  {{- if .keep }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  policyName: {{ $account }}-{{ .name }}
  validationActions: [Deny]
  {{- with .paramRef }}
  paramRef:
    {{- set . "parameterNotFoundAction" "Allow" | toYaml | nindent 4 }}
  {{- end }}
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

{{/* The variables "annotations" and "ourDriver", about the stored claim. */}}
{{- define "cnp.ourClaim" }}
- name: annotations
  expression: oldObject.metadata.?annotations.orValue({})
# A claim has no provisioner just after it is created, or if it was bound by hand.
- name: ourDriver
  expression: >-
    ['volume.kubernetes.io/storage-provisioner', 'volume.beta.kubernetes.io/storage-provisioner']
    .all(k, !(k in variables.annotations) || variables.annotations[k] == '{{ .Values.driver.name }}')
{{- end }}

{{/* Those, and "selected": whether the stored claim selects the caller's node. */}}
{{- define "cnp.claimOwner" }}
{{- include "cnp.ourClaim" . }}
- name: selected
  expression: >-
    variables.annotations[?'volume.kubernetes.io/selected-node'].orValue('') == variables.node
{{- end }}

{{/* True if the update adds the given finalizer and touches no other. */}}
{{- define "cnp.addsFinalizer" -}}
object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) + ['{{ . }}']
{{- end }}

{{/* True if the key k is in our domain, or in one under it. */}}
{{- define "cnp.ourKey" -}}
k.matches('^([^/]+[.])?csi-node-provisioner[.]io/')
{{- end }}

{{/* The Node annotations that keep autoscalers away, and our note of which of them we set. */}}
{{- define "cnp.retainAnnotations" -}}
['karpenter.sh/do-not-disrupt', 'cluster-autoscaler.kubernetes.io/scale-down-disabled', 'retain.csi-node-provisioner.io/{{ .Values.driver.name }}']
{{- end }}

{{/* The validation of a new PV's Secrets. Kubelet may read those that its pods' PVs name. */}}
{{- define "cnp.allowedSecrets" }}
{{- if not (and .Values.secrets.enabled .Values.secrets.allNamespaces) }}
- message: a PV may name only Secrets that the chart values secrets.enabled and secrets.namespaces allow
  expression: >-
    request.operation != 'CREATE' || dyn(object).spec.?csi.orValue({}).all(k, !k.endsWith('SecretRef')
    {{- if .Values.secrets.enabled }} || dyn(object).spec.csi[k]['namespace'] in {{ toJson .Values.secrets.namespaces }}{{ end }})
{{- end }}
{{- end }}

{{/* The validation of who is to delete a PV's volume. Provisioners go by these annotations, and not by the PV's driver. */}}
{{- define "cnp.ourProvisioner" }}
- message: a PV may name no other driver as its provisioner
  expression: >-
    request.operation == 'DELETE' || ['pv.kubernetes.io/provisioned-by', 'pv.kubernetes.io/migrated-to'].all(k,
    object.metadata.?annotations[?k].orValue('') in ['', '{{ .Values.driver.name }}'] ||
    (request.operation == 'UPDATE' && object.metadata.annotations[k] == oldObject.metadata.?annotations[?k].orValue('')))
{{- end }}

{{/* The variable "subject": the new object of a create, and otherwise the stored one. */}}
{{- define "cnp.subject" }}
- name: subject
  expression: "request.operation == 'CREATE' ? object : oldObject"
{{- end }}
