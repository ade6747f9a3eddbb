{{- include "cnp.values" . -}}
{{/* The coordinator acts for every node, so these confine it only to its driver, and to the fields that it has a use for. */}}

{{- define "cnp.driver-volumes.variables" }}
{{- include "cnp.subject" . }}
{{- end }}

{{- define "cnp.driver-volumes.validations" }}
- message: the coordinator may write only CSI PVs of its driver
  expression: variables.subject.spec.?csi.driver.orValue('') == '{{ .Values.driver.name }}'
{{- include "cnp.allowedSecrets" . }}
{{- include "cnp.ourProvisioner" . }}
# Kubernetes lets an update add the Secret for expansion.
- message: the coordinator may not change a PV's source
  expression: request.operation != 'UPDATE' || object.spec.?csi == oldObject.spec.?csi
{{- end }}

{{- define "cnp.driver-claims.variables" }}
{{- include "cnp.changed" (list "metadata" "spec") }}
{{- include "cnp.ourClaim" . }}
- name: staging
  expression: >-
    request.namespace == '{{ .Release.Namespace }}' && oldObject.metadata.?labels[?'status.csi-node-provisioner.io/moved-by'].hasValue()
{{- end }}

{{- define "cnp.driver-claims.validations" }}
- message: the coordinator may change only a claim's labels, annotations and finalizers, and bind a claim of its driver
  expression: >-
    request.operation != 'UPDATE' || (variables.changedMetadata.all(k, k in ['labels', 'annotations', 'finalizers']) &&
    variables.changedSpec.all(k, k == 'volumeName' && variables.ourDriver && !variables.staging))
- message: the coordinator may delete only staging claims{{ if .Values.coordinator.deleteOnNodeLoss }} and its driver's claims{{ end }}
  expression: request.operation != 'DELETE' || variables.staging{{ if .Values.coordinator.deleteOnNodeLoss }} || variables.ourDriver{{ end }}
{{- end }}

{{- define "cnp.node-marks.variables" }}
{{- include "cnp.changed" (list "metadata" "metadata.labels" "metadata.annotations") }}
{{- end }}

{{- define "cnp.node-marks.validations" }}
- message: the coordinator may change only a Node's labels and annotations
  expression: object.spec == oldObject.spec && variables.changedMetadata.all(k, k in ['labels', 'annotations'])
- message: the coordinator may change only its ready label and class labels
  expression: >-
    variables.changedLabels.all(k,
    k == 'ready.csi-node-provisioner.io/{{ .Values.driver.name }}' || k.startsWith('class.csi-node-provisioner.io/'))
- message: the coordinator may change only our annotations, and those that keep autoscalers from a node
  expression: variables.changedAnnotations.all(k, {{ include "cnp.ourKey" . }} || k in {{ include "cnp.retainAnnotations" . }})
{{- end }}

{{- define "cnp.snapshot-marks.variables" }}
{{- include "cnp.changed" (list "metadata") }}
{{- end }}

{{- define "cnp.snapshot-marks.validations" }}
- message: the coordinator may change only a snapshot's finalizers, and the labels and annotations of its driver's contents
  expression: >-
    object.spec == oldObject.spec && (request.resource.resource == 'volumesnapshots' ?
    variables.changedMetadata.all(k, k == 'finalizers') :
    object.spec.driver == '{{ .Values.driver.name }}' && variables.changedMetadata.all(k, k in ['labels', 'annotations', 'finalizers']))
{{- end }}

{{- define "cnp.pod-deletions.variables" }}
- name: own
  expression: >-
    request.namespace == '{{ .Release.Namespace }}' &&
    ['status.csi-node-provisioner.io/moved-by', 'status.csi-node-provisioner.io/idle'].exists(k, oldObject.metadata.?labels[?k].hasValue())
- name: waiting
  expression: >-
    !has(oldObject.spec.nodeName) && oldObject.spec.?volumes.orValue([]).exists(v, has(v.persistentVolumeClaim) || has(v.ephemeral))
{{- end }}

{{- define "cnp.pod-deletions.validations" }}
- message: the coordinator may delete only movers, idle pods, and pods that have a claim and no node
  expression: variables.own || variables.waiting
{{- end }}

{{- $coordinator := dict "root" . "component" "coordinator" }}
{{- include "cnp.policy" (merge (dict "name" "driver-volumes" "group" "" "resource" "persistentvolumes" "operations" "CREATE, UPDATE, DELETE") $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "driver-claims" "group" "" "resource" "persistentvolumeclaims" "operations" "UPDATE, DELETE") $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "node-marks" "group" "" "resource" "nodes" "operations" "UPDATE") $coordinator) }}
{{- include "cnp.policy" (merge (dict "name" "snapshot-marks" "group" "snapshot.storage.k8s.io"
      "resource" "volumesnapshots, volumesnapshotcontents" "operations" "UPDATE") $coordinator) }}
{{- if or (include "cnp.endsMoves" .) .Values.coordinator.deleteOnNodeLoss .Values.drain.enabled }}
{{- include "cnp.policy" (merge (dict "name" "pod-deletions" "group" "" "resource" "pods" "operations" "DELETE") $coordinator) }}
{{- end }}
