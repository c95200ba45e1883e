apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "holdover.name" . }}
  labels: {{- include "holdover.labels" . | nindent 4 }}
data:
  holdover.toml: {{ .Values.config | quote }}
