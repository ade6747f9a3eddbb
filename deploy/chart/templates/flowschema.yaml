{{- include "cnp.values" . -}}
{{- if .Values.flowSchema.enabled -}}
# Under overload, the Leases share the priority of kubelets' heartbeats. They would otherwise queue with all workloads.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ .Release.Name }}-leases
spec:
  priorityLevelConfiguration: {name: node-high}
  matchingPrecedence: 450
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        {{- range list "sidecar" "coordinator" }}
        - {kind: ServiceAccount, serviceAccount: {name: {{ include "cnp.name" (list $ .) }}, namespace: {{ $.Release.Namespace | quote }}}}
        {{- end }}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update], namespaces: [{{ .Release.Namespace | quote }}]}
{{- end }}
