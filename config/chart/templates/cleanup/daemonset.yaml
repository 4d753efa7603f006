{{- define "serviceroute.cleanupContainer" -}}
{{ include "serviceroute.image" . }}
env:
  - name: SERVICEROUTE_PIN_DIR
    value: /host/sys/fs/bpf/serviceroute
resources:
  requests:
    cpu: 10m
    memory: 16Mi
  limits:
    memory: 64Mi
securityContext:
  runAsUser: 0
  {{- include "serviceroute.seLinux" . | nindent 2 }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: [NET_ADMIN]
volumeMounts:
  - name: bpffs
    mountPath: /host/sys/fs/bpf
{{- end -}}
# Routes outlive the agent. On a node where it is still stopping, `cleanup` fails and is retried.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: serviceroute-cleanup
  namespace: {{ quote .Release.Namespace }}
  {{- include "serviceroute.cleanupHook" 0 | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "serviceroute.labels" "cleanup" | nindent 6 }}
  template:
    metadata:
      {{- include "serviceroute.podMetadata" (list "cleanup" .Values) | nindent 6 }}
    spec:
      {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
      serviceAccountName: serviceroute-cleanup
      {{- end }}
      automountServiceAccountToken: false
      # The tunnel device and the health probes' routes are in the node's network namespace.
      hostNetwork: true
      {{- with include "serviceroute.priorityClass" . }}
      priorityClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: 5
      {{- include "serviceroute.cleanupPodSettings" . | nindent 6 }}
      # The pod cannot be ready before this has succeeded, so a finished rollout means clean nodes.
      initContainers:
        - name: cleanup
          args: [cleanup]
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "serviceroute.cleanupContainer" . | nindent 10 }}
      containers:
        - name: stay
          args: [cleanup, --stay]
          {{- include "serviceroute.cleanupContainer" . | nindent 10 }}
      volumes:
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
