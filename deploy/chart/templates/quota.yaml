{{- include "cnp.values" . -}}
{{- if .Values.criticalPodQuota.enabled -}}
# GKE admits the system priority classes only in a namespace whose quota covers them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ .Release.Name }}-critical-pods
  namespace: {{ .Release.Namespace | quote }}
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
