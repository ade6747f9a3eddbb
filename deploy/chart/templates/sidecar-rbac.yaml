{{- include "cnp.values" . -}}
{{- define "cnp.sidecar.clusterRules" }}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update, patch]}
{{- if or .Values.resize.enabled .Values.modify.enabled }}
- {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
{{- end }}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [get]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, update]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list]}
{{- if .Values.snapshots.enabled }}
# For csi-snapshotter.
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [watch, update, patch]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
{{- end }}
{{- end }}

{{- define "cnp.sidecar.namespacedRules" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update]}
{{- if .Values.capacity.enabled }}
- {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, create, update, delete]}
# To find the DaemonSet, which owns the capacity objects.
- {apiGroups: [""], resources: [pods], verbs: [get]}
{{- end }}
{{- end }}

{{- include "cnp.account" (dict "root" . "component" "sidecar"
      "cluster" (include "cnp.sidecar.clusterRules" .) "namespaced" (include "cnp.sidecar.namespacedRules" .)) }}

{{- if .Values.secrets.enabled }}
{{- $account := include "cnp.name" (list . "sidecar") }}
{{- $grant := dict "root" . "name" (print $account "-secrets") "account" $account "rules" `- {apiGroups: [""], resources: [secrets], verbs: [get]}` }}
{{- if .Values.secrets.allNamespaces }}
{{ include "cnp.grant" $grant }}
{{- end }}
{{- range uniq .Values.secrets.namespaces }}
{{ include "cnp.grant" (set $grant "namespace" .) }}
{{- end }}
{{- end }}
