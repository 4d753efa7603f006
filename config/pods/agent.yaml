# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/agent/account.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: serviceroute
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
---
# Source: serviceroute/templates/agent/lease.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serviceroute-lease
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
rules:
  # Each agent reports its state in a Lease, which `serviceroute status` and `wait` read.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch]
---
# Source: serviceroute/templates/agent/lease.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: serviceroute-lease
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serviceroute-lease
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: "serviceroute-system"
---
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
            - name: SERVICEROUTE_WORKLOADS
              value: "pods"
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
            - name: nri
              mountPath: "/var/run/nri"
              # Connecting to a socket is not a write to its mount.
              readOnly: true
            # The runtime names a pod's network namespace by its path here, and mounts it later.
            - name: netns
              mountPath: /var/run/netns
              readOnly: true
              mountPropagation: HostToContainer
            # Not at /sys/fs/bpf, where the runtimes' default AppArmor profiles forbid writes.
            - name: bpffs
              mountPath: /host/sys/fs/bpf
      volumes:
        # The folder, since a restarted runtime makes a new socket.
        - name: nri
          hostPath:
            path: "/var/run/nri"
            type: DirectoryOrCreate
        # A node has none until its first pod off the host's network.
        - name: netns
          hostPath:
            path: /var/run/netns
            type: DirectoryOrCreate
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
