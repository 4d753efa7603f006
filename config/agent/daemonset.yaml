# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/agent/quota.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: serviceroute
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
spec:
  # GKE admits this class only beside a quota for it. The number is not meant as a limit.
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical]
---
# Source: serviceroute/templates/agent/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: serviceroute
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: serviceroute
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A second agent could not take the lock on the node's pins. The kernel forwards in the gap.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: serviceroute
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: serviceroute
      hostNetwork: true
      priorityClassName: "system-node-critical"
      # A Service's variables could collide with the SERVICEROUTE_* settings.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "serviceroute:0.3.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          env:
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
          ports:
            - name: metrics
              containerPort: 9180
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
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 96Mi
          securityContext:
            # Kubernetes gives added capabilities to root only.
            runAsUser: 0
            # SELinux denies an ordinary container bpf and the node's paths.
            seLinuxOptions:
              type: "spc_t"
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # Not at /sys/fs/bpf, where the runtimes' default AppArmor profiles forbid writes.
            - name: bpffs
              mountPath: /host/sys/fs/bpf
      volumes:
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
