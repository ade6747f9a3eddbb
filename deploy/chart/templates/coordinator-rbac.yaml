{{- include "cnp.values" . -}}
{{- define "cnp.coordinator.clusterRules" }}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update, patch]}
- {apiGroups: [""], resources: [persistentvolumes, nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
{{- if .Values.coordinator.deleteOnNodeLoss }}
- {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes, pods], verbs: [delete]}
{{- end }}
{{- if include "cnp.endsMoves" . }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [create, update, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}
{{- if .Values.move.enabled }}
- {apiGroups: [apps], resources: [statefulsets, deployments], verbs: [list]}
- {apiGroups: [batch], resources: [jobs], verbs: [get]}
- {apiGroups: [kubevirt.io], resources: [virtualmachines], verbs: [get]}
{{- end }}
{{- if and .Values.drain.enabled .Values.drain.webhook.enabled }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [{{ include "cnp.name" (list . "evictions") }}]
  verbs: [list, watch, patch]
{{- end }}
- {apiGroups: [""], resources: [events], verbs: [list, create, patch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch]}
- {apiGroups: [storage.k8s.io], resources: [csidrivers], verbs: [get]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, update]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, patch]}
{{- end }}

{{- define "cnp.coordinator.namespacedRules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [get, list, watch, delete]}
{{- if .Values.drain.enabled }}
- {apiGroups: [""], resources: [pods], verbs: [create, delete]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch, create, delete]}
- {apiGroups: [""], resources: [serviceaccounts], verbs: [get]}
{{- end }}
{{- if include "cnp.endsMoves" . }}
- {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, update, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims, pods, secrets], verbs: [create, delete]}
- {apiGroups: [""], resources: [pods], verbs: [patch]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
- {apiGroups: [csi-node-provisioner.io], resources: [volumemoves], verbs: [get, list, watch, create, update, patch, delete]}
- {apiGroups: [csi-node-provisioner.io], resources: [volumemoves/status], verbs: [update]}
{{- end }}
{{- end }}

{{- include "cnp.account" (dict "root" . "component" "coordinator"
      "cluster" (include "cnp.coordinator.clusterRules" .) "namespaced" (include "cnp.coordinator.namespacedRules" .)) }}
