{{- define "holdover.name" -}}
{{ contains "holdover" .Release.Name | ternary .Release.Name (printf "%s-holdover" .Release.Name) }}
{{- end }}

{{- define "holdover.labels" -}}
app.kubernetes.io/name: holdover
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "holdover.sandboxNamespace" -}}
{{ .Values.sandboxNamespace | default .Release.Namespace }}
{{- end }}
