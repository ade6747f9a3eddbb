{{- include "cnp.values" . -}}
{{- define "cnp.volumes.variables" }}
{{- include "cnp.subject" . }}
- name: created
  expression: >-
    [variables.subject.spec.?csi.volumeAttributes[?'storage.kubernetes.io/csiProvisionerIdentity'].orValue('')].all(id,
    id == id.find('^[0-9]+-[0-9]+-') + '{{ .Values.driver.name }}-' + variables.node)
- name: everyNode
  expression: >-
    variables.subject.metadata.?labels[?'csi-node-provisioner.io/node'].orValue('') == 'EveryNode' &&
    variables.subject.metadata.?annotations[?'csi-node-provisioner.io/every-node'].orValue('') == 'true'
{{- include "cnp.routed" "variables.subject" }}
{{- include "cnp.changed" (list "metadata" "spec") }}
{{- end }}

{{- define "cnp.volumes.validations" }}
- message: a sidecar may write only CSI PVs of its driver
  expression: variables.subject.spec.?csi.driver.orValue('') == '{{ .Values.driver.name }}'
- message: a sidecar may create a PV only in its own node's name, and for a claim
  expression: >-
    request.operation != 'CREATE' ||
    (variables.created && (variables.routed || variables.everyNode) && object.spec.?claimRef.uid.hasValue())
{{- include "cnp.allowedSecrets" . }}
{{- include "cnp.ourProvisioner" . }}
- message: a sidecar may not set the marks of the coordinator or of an admin
  expression: >-
    request.operation != 'CREATE' ||
    (object.metadata.?labels.orValue({}).all(k, !{{ include "cnp.ourKey" . }} || k == 'csi-node-provisioner.io/node') &&
    object.metadata.?annotations.orValue({}).all(k, !{{ include "cnp.ourKey" . }} ||
    k in ['csi-node-provisioner.io/every-node', 'status.csi-node-provisioner.io/stands-for']))
- message: a sidecar's PV may stand for another only on its own node, and for a move's staging claim
  expression: >-
    request.operation != 'CREATE' || !object.metadata.?annotations[?'status.csi-node-provisioner.io/stands-for'].hasValue() ||
    (variables.routed && !object.metadata.?annotations[?'csi-node-provisioner.io/every-node'].hasValue() &&
    dyn(object).spec.?claimRef[?'namespace'].orValue('') == '{{ .Release.Namespace }}' &&
    object.spec.?claimRef.?name.orValue('').matches('^move-[a-z0-9]+-[0-9]+-(source|target)$'))
# A move would copy that PV's volume in place of the claim's.
- message: a sidecar may not take the name of a move's source PV
  expression: request.operation != 'CREATE' || !object.metadata.name.matches('^move-[a-z0-9]+-[0-9]+-source$')
# Such an affinity would make the other node the volume's owner.
- message: a sidecar's PV may name no other node in its affinity
  expression: >-
    request.operation != 'CREATE' || object.spec.?nodeAffinity.required.nodeSelectorTerms.orValue([]).all(term,
    term.?matchFields.orValue([]).all(field, field.operator == 'In' && field.?values.orValue([]) == [variables.node]))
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
