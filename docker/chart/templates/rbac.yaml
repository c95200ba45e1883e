# These outlive the release, since a replica that is shutting down needs them to save its sandboxes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "holdover.name" . }}
  labels: {{- include "holdover.labels" . | nindent 4 }}
  annotations: {{ merge (dict "helm.sh/resource-policy" "keep") .Values.serviceAccount.annotations | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "holdover.name" . }}
  namespace: {{ include "holdover.sandboxNamespace" . }}
  labels: {{- include "holdover.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, patch, delete]
  # A WebSocket needs `get`, and from Kubernetes 1.35 `create` too.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # For why a pod does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Its uid tells this namespace from another cluster's.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [{{ include "holdover.sandboxNamespace" . | quote }}]
    verbs: [get]
  # Used only where a pod may not have NET_ADMIN.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "holdover.name" . }}
  namespace: {{ include "holdover.sandboxNamespace" . }}
  labels: {{- include "holdover.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "holdover.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "holdover.name" . }}
    namespace: {{ .Release.Namespace }}
