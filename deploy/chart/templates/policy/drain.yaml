{{- include "cnp.values" . -}}
{{/* The rights to create pods in a privileged namespace, and to change a webhook, would each give the coordinator the cluster. */}}

{{- define "cnp.isIdle" -}}
object.metadata.?labels[?'status.csi-node-provisioner.io/idle'].hasValue()
{{- end }}

{{- define "cnp.idle-pods.variables" }}
- name: container
  expression: dyn(object.spec.containers[0])
{{- end }}

{{- define "cnp.idle-pods.validations" }}
- message: the coordinator may create only idle pods
  expression: >-
    size(object.spec.containers) == 1 && !has(object.spec.initContainers) &&
    object.spec.?serviceAccountName.orValue('') == '{{ include "cnp.name" (list . "blocker") }}' &&
    variables.container.image == '{{ include "cnp.image" . }}' && variables.container.?command.orValue([]) == ['/mover', 'idle'] &&
    variables.container.all(k, k in ['name', 'image', 'command', 'resources', 'securityContext', 'imagePullPolicy',
    'terminationMessagePath', 'terminationMessagePolicy'])
- message: an idle pod may have no volume, and no access to its node
  expression: >-
    !has(object.spec.volumes) && !has(object.spec.resourceClaims) && !object.spec.?securityContext.sysctls.hasValue() &&
    !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false) &&
    !variables.container.?securityContext.privileged.orValue(false) && !variables.container.?securityContext.capabilities.add.hasValue() &&
    variables.container.?securityContext.runAsNonRoot.orValue(false)
{{- end }}

{{- define "cnp.budgets.variables" }}
{{- include "cnp.subject" . }}
{{- end }}

{{- define "cnp.budgets.validations" }}
- message: the coordinator may write only the budgets of blockers
  expression: >-
    variables.subject.metadata.name.startsWith('blocker-') &&
    variables.subject.spec.?selector.matchLabels[?'status.csi-node-provisioner.io/idle-name'].orValue('') == variables.subject.metadata.name
{{- end }}

{{- define "cnp.webhook.variables" }}
{{- include "cnp.changed" (list "metadata") }}
- name: was
  expression: dyn(oldObject.webhooks[0])
- name: now
  expression: dyn(object.webhooks[0])
{{- end }}

{{- define "cnp.webhook.validations" }}
- message: the coordinator may change only its webhook's CA bundle
  expression: >-
    size(variables.changedMetadata) == 0 && size(object.webhooks) == 1 && size(variables.now) == size(variables.was) &&
    variables.now.all(k, k == 'clientConfig' || (k in variables.was && variables.now[k] == variables.was[k])) &&
    variables.now.clientConfig.?service == variables.was.clientConfig.?service && variables.now.clientConfig.?url == variables.was.clientConfig.?url
{{- end }}

{{- if .Values.drain.enabled }}
{{- $coordinator := dict "root" . "component" "coordinator" }}
{{- /* With moves on, the policy on movers takes every other pod. */}}
{{- $idle := ternary "" (include "cnp.isIdle" .) (empty (include "cnp.endsMoves" .)) }}
{{- include "cnp.policy" (merge (dict "name" "idle-pods" "group" "" "resource" "pods" "operations" "CREATE" "condition" $idle) $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "budgets" "group" "policy" "resource" "poddisruptionbudgets" "operations" "CREATE, DELETE") $coordinator) }}
{{- if .Values.drain.webhook.enabled }}
{{- include "cnp.policy" (merge (dict "name" "webhook" "group" "admissionregistration.k8s.io"
      "resource" "validatingwebhookconfigurations" "operations" "UPDATE") $coordinator) }}
{{- end }}
{{- end }}
