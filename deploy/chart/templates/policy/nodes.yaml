{{- define "cnp.nodes.variables" }}
{{- include "cnp.changed" (list "metadata" "metadata.labels" "spec") }}
{{- end }}

{{- define "cnp.nodes.validations" }}
- message: a sidecar may change only its own Node
  expression: request.name == variables.node
- message: a sidecar may change only a Node's labels and taints
  expression: variables.changedMetadata.all(k, k == 'labels') && variables.changedSpec.all(k, k == 'taints')
- message: a sidecar may change only its ready label and class labels
  expression: >-
    variables.changedLabels.all(k,
    k == 'ready.csi-node-provisioner.io/{{ .Values.driver.name }}' || k.startsWith('class.csi-node-provisioner.io/'))
# The first release removes only the first of the two.
- message: a sidecar may only remove its startup taint
  expression: >-
    size(variables.changedSpec) == 0 || [true, false].exists(both,
    object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(t,
    t.key != 'not-ready.csi-node-provisioner.io/{{ .Values.driver.name }}' &&
    !(both && t.key == 'startup-taint.cluster-autoscaler.kubernetes.io/{{ .Values.driver.name }}')))
{{- end }}

{{- include "cnp.policy" (dict "root" . "name" "nodes" "group" "" "resource" "nodes" "operations" "UPDATE") }}
