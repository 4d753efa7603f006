{{- $pods := has "pods" .Values.workloads -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: serviceroute
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "serviceroute.labels" "agent" | nindent 6 }}
  updateStrategy:
    {{- if eq (dig "updateStrategy" "type" "" .Values.AsMap) "OnDelete" }}
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      # A second agent could not take the lock on the node's pins. The kernel forwards in the gap.
      maxSurge: 0
      maxUnavailable: {{ dig "updateStrategy" "rollingUpdate" "maxUnavailable" "10%" .Values.AsMap }}
    {{- end }}
  template:
    metadata:
      {{- include "serviceroute.podMetadata" (list "agent" .Values) | nindent 6 }}
    spec:
      serviceAccountName: serviceroute
      hostNetwork: true
      {{- with include "serviceroute.priorityClass" . }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "serviceroute.podSettings" (list . .Values) | nindent 6 }}
      containers:
        - name: agent
          {{- include "serviceroute.image" . | nindent 10 }}
          args: [run]
          env:
            {{- with include "serviceroute.settings" . | trim }}
            {{- nindent 12 . }}
            {{- end }}
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: SERVICEROUTE_AGENT_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: SERVICEROUTE_PIN_DIR
              value: /host/sys/fs/bpf/serviceroute
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ int .Values.ports.metrics }}
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            # Kubernetes gives added capabilities to root only.
            runAsUser: 0
            {{- include "serviceroute.seLinux" . | nindent 12 }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- if $pods }}
            - name: nri
              mountPath: {{ dir .Values.nriSocket | quote }}
              # Connecting to a socket is not a write to its mount.
              readOnly: true
            # The runtime names a pod's network namespace by its path here, and mounts it later.
            - name: netns
              mountPath: /var/run/netns
              readOnly: true
              mountPropagation: HostToContainer
            {{- end }}
            # Not at /sys/fs/bpf, where the runtimes' default AppArmor profiles forbid writes.
            - name: bpffs
              mountPath: /host/sys/fs/bpf
      volumes:
        {{- if $pods }}
        # The folder, since a restarted runtime makes a new socket.
        - name: nri
          hostPath:
            path: {{ dir .Values.nriSocket | quote }}
            type: DirectoryOrCreate
        # A node has none until its first pod off the host's network.
        - name: netns
          hostPath:
            path: /var/run/netns
            type: DirectoryOrCreate
        {{- end }}
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
