{{- include "cnp.values" . -}}
{{- define "cnp.capacity.variables" }}
# The managed-by label. From 43 characters its prefix is cut short, and from 53 the name is hashed.
- name: manager
  expression: >-
    size(variables.node) >= 53 ? '^external-provisioner-[0-9a-f]{8}$' :
    (size(variables.node) <= 42 ? '^external-provisioner-' : '^' + 'external-provisioner'.substring(0, 53 - size(variables.node)) + '-[0-9a-f]{8}-') +
    variables.node.replace('.', '[.]') + '$'
{{- end }}

{{- define "cnp.capacity.validations" }}
# Objects inherited from external-provisioner have no publisher.
- message: a sidecar may write only its own node's capacity
  expression: >-
    [object, oldObject].all(o, o == null || (
    o.metadata.?labels[?'csi.storage.k8s.io/drivername'].orValue('') == '{{ .Values.driver.name }}' &&
    o.metadata.?labels[?'csi.storage.k8s.io/managed-by'].orValue('').matches(variables.manager) &&
    o.metadata.?annotations[?'csi-node-provisioner.io/publisher'].orValue(variables.node) == variables.node))
- message: a sidecar must name itself as the publisher
  expression: object == null || object.metadata.?annotations[?'csi-node-provisioner.io/publisher'].hasValue()
{{- end }}

{{- if .Values.capacity.enabled }}
{{- include "cnp.policy" (dict "root" . "name" "capacity" "group" "storage.k8s.io" "resource" "csistoragecapacities"
      "operations" "CREATE, UPDATE, DELETE" "ownNamespace" true) }}
{{- end }}
