{{- include "cnp.values" . -}}
{{- range $class, $size := .Values.templateCapacity }}
---
# No owner and no driver label: it must outlive every node, and no sidecar may adopt it.
apiVersion: storage.k8s.io/v1
kind: CSIStorageCapacity
metadata:
  name: {{ $.Release.Name }}-template-{{ $class }}
  namespace: {{ $.Release.Namespace | quote }}
storageClassName: {{ quote $class }}
capacity: {{ quote $size }}
nodeTopology:
  matchLabels:
    cluster-autoscaler.kubernetes.io/template-node: "true"
{{- end }}
