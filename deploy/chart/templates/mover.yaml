{{- if .Values.move.enabled -}}
# It has no permissions, and its token is never mounted. It only carries the pull secrets.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "cnp.metadata" (list . "mover") | nindent 2 }}
automountServiceAccountToken: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
