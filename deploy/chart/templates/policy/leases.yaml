{{- include "cnp.values" . -}}
{{- define "cnp.leases.variables" }}
- name: heartbeat
  expression: "'{{ lower .Values.driver.name }}-node-' + variables.node"
{{- end }}

{{- define "cnp.leases.validations" }}
- message: a sidecar may write only its own heartbeat
  expression: >-
    (size(variables.heartbeat) <= 253 ? object.metadata.name == variables.heartbeat :
    object.metadata.name.startsWith(variables.heartbeat.substring(0, 236).find('^.*[^.-]') + '-')) &&
    [object, oldObject].all(o, o == null || (o.spec.?holderIdentity.orValue('') == variables.node &&
    o.metadata.?labels[?'csi-node-provisioner.io/driver'].orValue('') == '{{ .Values.driver.name }}'))
{{- end }}

{{- include "cnp.policy" (dict "root" . "name" "leases" "group" "coordination.k8s.io" "resource" "leases"
      "operations" "CREATE, UPDATE" "ownNamespace" true) }}
