{{- if .Values.lookup.enabled -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serviceroute-lookup
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "lookup" | nindent 4 }}
spec:
  replicas: {{ int .Values.lookup.replicas }}
  selector:
    matchLabels: {{- include "serviceroute.labels" "lookup" | nindent 6 }}
  template:
    metadata:
      {{- include "serviceroute.podMetadata" (list "lookup" .Values.lookup) | nindent 6 }}
    spec:
      serviceAccountName: serviceroute-lookup
      {{- include "serviceroute.podSettings" (list . .Values.lookup) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "serviceroute.labels" "lookup" | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: lookup
          {{- include "serviceroute.image" . | nindent 10 }}
          args: [lookup-server, --listen, "[::]:{{ int .Values.ports.lookup }}"]
          {{- with .Values.lookup.extraEnv }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ int .Values.ports.lookup }}
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.lookup.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
