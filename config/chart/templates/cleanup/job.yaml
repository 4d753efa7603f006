# Helm waits for a Job but not for a DaemonSet, which it would delete before the nodes are clean.
apiVersion: batch/v1
kind: Job
metadata:
  name: serviceroute-cleanup
  namespace: {{ quote .Release.Namespace }}
  {{- include "serviceroute.cleanupHook" 1 | nindent 2 }}
spec:
  # Argo CD starts every hook at once, so the first pods may be refused for want of their Role.
  backoffLimit: 6
  # One wait takes up to 3 minutes, and Helm gives up after 5.
  activeDeadlineSeconds: 270
  # Helm leaves a failed Job, for its log.
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      # Not `cleanup`, or the DaemonSet's selector would match this pod.
      {{- include "serviceroute.podMetadata" (list "await-cleanup" .Values) | nindent 6 }}
    spec:
      serviceAccountName: serviceroute-cleanup
      restartPolicy: Never
      # It reaches the API server as the agent did, whatever the NetworkPolicies are.
      hostNetwork: true
      {{- include "serviceroute.cleanupPodSettings" . | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: await
          {{- include "serviceroute.image" . | nindent 10 }}
          args: [cleanup, --await-daemonset, "{{ .Release.Namespace }}/serviceroute-cleanup"]
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
            limits:
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
