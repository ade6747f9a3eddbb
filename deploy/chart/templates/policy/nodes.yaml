{{- include "cnp.values" . -}}
{{- define "cnp.nodes.variables" }}
{{- include "cnp.changed" (list "metadata" "metadata.labels" "metadata.annotations" "spec") }}
{{- end }}

{{- define "cnp.nodes.validations" }}
- message: a sidecar may change only its own Node
  expression: request.name == variables.node
- message: a sidecar may change only a Node's labels, annotations and taints
  expression: variables.changedMetadata.all(k, k in ['labels', 'annotations']) && variables.changedSpec.all(k, k == 'taints')
- message: a sidecar may change only the annotations that keep autoscalers from its node
  expression: variables.changedAnnotations.all(k, k in {{ include "cnp.retainAnnotations" . }})
- message: a sidecar may change only its ready label and class labels
  expression: >-
    variables.changedLabels.all(k,
    k == 'ready.csi-node-provisioner.io/{{ .Values.driver.name }}' || k.startsWith('class.csi-node-provisioner.io/'))
- message: a sidecar may only remove its startup taints
  expression: >-
    size(variables.changedSpec) == 0 ||
    object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(t, !(t.key in [
    'not-ready.csi-node-provisioner.io/{{ .Values.driver.name }}', 'startup-taint.cluster-autoscaler.kubernetes.io/{{ .Values.driver.name }}']))
{{- end }}

{{- include "cnp.policy" (dict "root" . "name" "nodes" "group" "" "resource" "nodes" "operations" "UPDATE") }}
