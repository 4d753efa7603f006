# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/cleanup/quota.yaml
# Uninstalling may have deleted the agent's quota by now.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: serviceroute-cleanup
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: cleanup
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
# Source: serviceroute/templates/cleanup/daemonset.yaml
# Routes outlive the agent. On a node where it is still stopping, `cleanup` fails and is retried.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: serviceroute-cleanup
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: cleanup
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: serviceroute
      app.kubernetes.io/component: cleanup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: serviceroute
        app.kubernetes.io/component: cleanup
    spec:
      automountServiceAccountToken: false
      # The tunnel device and the health probes' routes are in the node's network namespace.
      hostNetwork: true
      priorityClassName: "system-node-critical"
      terminationGracePeriodSeconds: 5
      # A Service's variables could collide with the SERVICEROUTE_* settings.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # The pod cannot be ready before this has succeeded, so a finished rollout means clean nodes.
      initContainers:
        - name: cleanup
          args: [cleanup]
          terminationMessagePolicy: FallbackToLogsOnError
          image: "serviceroute:0.3.0"
          imagePullPolicy: IfNotPresent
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
            # SELinux denies an ordinary container bpf and the node's paths.
            seLinuxOptions:
              type: "spc_t"
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
          volumeMounts:
            - name: bpffs
              mountPath: /host/sys/fs/bpf
      containers:
        - name: stay
          args: [cleanup, --stay]
          image: "serviceroute:0.3.0"
          imagePullPolicy: IfNotPresent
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
            # SELinux denies an ordinary container bpf and the node's paths.
            seLinuxOptions:
              type: "spc_t"
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
          volumeMounts:
            - name: bpffs
              mountPath: /host/sys/fs/bpf
      volumes:
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
