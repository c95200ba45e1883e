{{- $isCluster := not (empty .Values.catalog.secret) }}
{{- if and (gt (int .Values.replicas) 1) (not $isCluster) }}
{{- fail "more than one replica needs catalog.secret and store.url" }}
{{- end }}
{{- if and $isCluster (empty .Values.store.url) }}
{{- fail "catalog.secret needs store.url, since a replica's own disk does not last" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "holdover.name" . }}
  labels: {{- include "holdover.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: {{ $isCluster | ternary "RollingUpdate" "Recreate" }}
  selector:
    matchLabels: {{- include "holdover.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "holdover.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum .Values.config | quote }}
    spec:
      serviceAccountName: {{ include "holdover.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownSeconds 30 }}
      imagePullSecrets:
        {{- range .Values.pullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: holdover
          image: {{ required "set image to Holdover's own image" .Values.image | quote }}
          imagePullPolicy: IfNotPresent
          args: [serve, --log-format, json]
          ports:
            - name: http
              containerPort: 7878
          env:
            - {name: HOLDOVER_CONFIG, value: /etc/holdover/holdover.toml}
            # Under the volume's top, which is not this user's own.
            - {name: HOLDOVER_DATA_DIR, value: /var/lib/holdover/data}
            - {name: HOLDOVER_LISTEN, value: "0.0.0.0:7878"}
            - {name: HOLDOVER_ENGINE, value: kubernetes}
            - {name: HOLDOVER_KUBERNETES__NAMESPACE, value: {{ include "holdover.sandboxNamespace" . | quote }}}
            - {name: HOLDOVER_KUBERNETES__GUEST_IMAGE, value: {{ quote .Values.image }}}
            - {name: HOLDOVER_SANDBOX__POD__PULL_SECRETS, value: {{ join "," .Values.pullSecrets | quote }}}
            - {name: HOLDOVER_SHUTDOWN_TIMEOUT, value: "{{ .Values.shutdownSeconds }}s"}
            - {name: HOLDOVER_STORE_URL, value: {{ quote .Values.store.url }}}
            - name: HOLDOVER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ required "set token.secret to the name of a secret that has the token" .Values.token.secret | quote }}
                  key: {{ quote .Values.token.key }}
            {{- if $isCluster }}
            - name: HOLDOVER_CATALOG_URL
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.catalog.secret }}, key: {{ quote .Values.catalog.key }}}
            - name: HOLDOVER_REPLICA
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HOLDOVER_ADVERTISE_URL, value: "http://$(POD_IP):7878"}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.store.secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          # Not /healthz: a restart mends no database or bucket, and would end every lease.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 20
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/holdover, readOnly: true}
            - {name: data, mountPath: /var/lib/holdover}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ include "holdover.name" . }}}
        - name: tmp
          emptyDir: {}
        - name: data
          {{- if $isCluster }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (include "holdover.name" .) }}
          {{- end }}
