{{- include "cnp.values" . -}}
{{- if .Values.move.enabled -}}
# It has no permissions, and its token is never mounted. It only carries the pull secrets.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cnp.metadata" (list . "mover") | nindent 2 }}
automountServiceAccountToken: false
{{- with concat .Values.imagePullSecrets .Values.move.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- if .Values.move.networkPolicy }}
{{- $movers := "{matchExpressions: [{key: status.csi-node-provisioner.io/moved-by, operator: Exists}]}" }}
---
# Movers talk to each other, and to nothing else. They need no DNS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "cnp.metadata" (list . "mover") | nindent 2 }}
spec:
  podSelector: {{ $movers }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {{ $movers }}}]
      ports: [{protocol: TCP, port: 9812}]
  egress:
    - to: [{podSelector: {{ $movers }}}]
      ports: [{protocol: TCP, port: 9812}]
{{- end }}
{{- end }}
