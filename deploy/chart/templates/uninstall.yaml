{{- include "cnp.values" . -}}
{{- /* helm template cannot look anything up, and what it renders is applied all at once. */}}
{{- if and .Values.uninstallHook.enabled (lookup "v1" "Namespace" "" "kube-system") -}}
{{- $me := list . "cleanup" }}
{{- $name := include "cnp.name" $me }}
{{- $hook := "annotations: {helm.sh/hook: post-delete, helm.sh/hook-delete-policy: 'before-hook-creation,hook-succeeded,hook-failed'}" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cnp.metadata" $me | nindent 2 }}
  {{ $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  {{ $hook }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  {{ $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "cnp.metadata" $me | nindent 2 }}
  annotations: {helm.sh/hook: post-delete, helm.sh/hook-weight: "1", helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "cnp.pod" (list . (pick .Values.coordinator "nodeSelector" "tolerations" "hostNetwork")) | nindent 6 }}
      containers:
        - name: cleanup
          image: {{ include "cnp.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [cleanup, --nodes-only, --driver={{ .Values.driver.name }}]
          {{- pick .Values.coordinator "resources" "securityContext" | toYaml | nindent 10 }}
{{- end }}
