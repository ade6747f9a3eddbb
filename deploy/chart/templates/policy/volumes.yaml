{{- define "cnp.volumes.variables" }}
- name: pv
  expression: "request.operation == 'CREATE' ? object : oldObject"
- name: created
  expression: >-
    [variables.pv.spec.?csi.volumeAttributes[?'storage.kubernetes.io/csiProvisionerIdentity'].orValue('')].all(id,
    id == id.find('^[0-9]+-[0-9]+-') + '{{ .Values.driver.name }}-' + variables.node)
- name: everyNode
  expression: >-
    variables.pv.metadata.?labels[?'csi-node-provisioner.io/node'].orValue('') == 'EveryNode' &&
    variables.pv.metadata.?annotations[?'csi-node-provisioner.io/every-node'].orValue('') == 'true'
{{- include "cnp.routed" "variables.pv" }}
{{- include "cnp.changed" (list "metadata" "spec") }}
{{- end }}

{{- define "cnp.volumes.validations" }}
- message: a sidecar may write only CSI PVs of its driver
  expression: variables.pv.spec.?csi.driver.orValue('') == '{{ .Values.driver.name }}'
- message: a sidecar may create a PV only in its own node's name, and for a claim
  expression: >-
    request.operation != 'CREATE' ||
    (variables.created && (variables.routed || variables.everyNode) && object.spec.?claimRef.uid.hasValue())
{{- if not (and .Values.secrets.enabled (empty .Values.secrets.namespaces)) }}
# Kubelet may read the Secrets that its pods' PVs name.
- message: a PV may name only Secrets that the chart values secrets.enabled and secrets.namespaces allow
  expression: >-
    request.operation != 'CREATE' || dyn(object).spec.?csi.orValue({}).all(k, !k.endsWith('SecretRef')
    {{- if .Values.secrets.enabled }} || dyn(object).spec.csi[k]['namespace'] in {{ toJson .Values.secrets.namespaces }}{{ end }})
{{- end }}
- message: a sidecar may change or delete only its own node's PVs
  expression: variables.created || variables.routed || variables.everyNode
- message: a sidecar may change only a PV's provisioner finalizer{{ if .Values.resize.enabled }} and size{{ end }}{{ if .Values.modify.enabled }} and attributes class{{ end }}
  expression: >-
    request.operation != 'UPDATE' || (variables.changedMetadata.all(k, k == 'finalizers') &&
    variables.changedSpec.all(k, k == 'capacity' && {{ .Values.resize.enabled }} || k == 'volumeAttributesClassName' && {{ .Values.modify.enabled }}) &&
    object.metadata.?finalizers.orValue([]).filter(f, f != 'external-provisioner.volume.kubernetes.io/finalizer') ==
    oldObject.metadata.?finalizers.orValue([]).filter(f, f != 'external-provisioner.volume.kubernetes.io/finalizer'))
- message: a sidecar may not delete a bound PV
  expression: request.operation != 'DELETE' || oldObject.?status.phase.orValue('') != 'Bound'
{{- end }}

{{- include "cnp.policy" (dict "root" . "name" "volumes" "group" "" "resource" "persistentvolumes" "operations" "CREATE, UPDATE, DELETE") }}
