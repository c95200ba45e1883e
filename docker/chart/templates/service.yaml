apiVersion: v1
kind: Service
metadata:
  name: {{ include "holdover.name" . }}
  labels: {{- include "holdover.labels" . | nindent 4 }}
spec:
  selector: {{- include "holdover.labels" . | nindent 4 }}
  ports:
    - name: http
      port: 7878
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "holdover.name" . }}
  labels: {{- include "holdover.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "holdover.labels" . | nindent 6 }}
