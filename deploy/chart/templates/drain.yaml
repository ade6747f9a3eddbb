{{- include "cnp.values" . -}}
{{- if .Values.drain.enabled -}}
# It has no permissions, and its token is never mounted. It carries the pull secrets, and the blockers are deleted with it.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cnp.metadata" (list . "blocker") | nindent 2 }}
automountServiceAccountToken: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- if .Values.drain.webhook.enabled }}
{{- $me := list . "evictions" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "cnp.metadata" $me | nindent 2 }}
spec:
  selector:
    {{- include "cnp.selector" (list . "coordinator") | nindent 4 }}
  ports: [{name: https, port: 443, targetPort: {{ .Values.drain.webhook.port }}}]
---
# The coordinators fill in the CA bundle.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ include "cnp.name" $me }}
webhooks:
  - name: evictions.csi-node-provisioner.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: {{ include "cnp.name" $me }}, namespace: {{ .Release.Namespace | quote }}}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
    # The blockers hold a drain without it.
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: NoneOnDryRun
{{- end }}
{{- end }}
