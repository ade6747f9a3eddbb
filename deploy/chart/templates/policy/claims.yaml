{{- include "cnp.values" . -}}
{{- define "cnp.claims.variables" }}
{{- include "cnp.changed" (list "metadata" "metadata.labels" "metadata.annotations") }}
{{- include "cnp.claimOwner" . }}
{{- end }}

{{- define "cnp.claims.validations" }}
- message: a sidecar may change only a claim's labels, annotations and finalizers
  expression: object.spec == oldObject.spec && variables.changedMetadata.all(k, k in ['labels', 'annotations', 'finalizers'])
- message: a sidecar may release only its driver's claims that select its node
  expression: size(variables.changedLabels + variables.changedAnnotations) == 0 || (variables.selected && variables.ourDriver)
- message: a sidecar may only remove a claim's selected node, gang and route, and note that it failed
  expression: >-
    variables.changedLabels.all(k, k == 'csi-node-provisioner.io/node' && !object.metadata.?labels[?k].hasValue()) &&
    variables.changedAnnotations.all(k, k == 'status.csi-node-provisioner.io/failed-on' || !object.metadata.?annotations[?k].hasValue() &&
    k in ['volume.kubernetes.io/selected-node', 'csi-node-provisioner.io/gang'])
# A clone's source may be on any node.
- message: a sidecar may only add the cloning finalizer, to a bound claim of its driver
  expression: >-
    !('finalizers' in variables.changedMetadata) || (variables.ourDriver && has(oldObject.spec.volumeName) &&
    {{ include "cnp.addsFinalizer" "provisioner.storage.kubernetes.io/cloning-protection" }})
{{- end }}

{{- include "cnp.policy" (dict "root" . "name" "claims" "group" "" "resource" "persistentvolumeclaims" "operations" "UPDATE") }}
