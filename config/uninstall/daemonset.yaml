# Removes the pins and the tunnel device from every node. Delete the agent's DaemonSet first: on a node
# where an agent still runs, `cleanup` fails and is retried.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: serviceroute-cleanup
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
      enableServiceLinks: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 5
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # The pod cannot be ready before this has succeeded, so a finished rollout means clean nodes.
      initContainers:
        - name: cleanup
          image: serviceroute:0.2.0
          imagePullPolicy: IfNotPresent
          args: [cleanup]
          env: &env
            - name: SERVICEROUTE_PIN_DIR
              value: /host/sys/fs/bpf/serviceroute
          resources: &resources
            requests:
              cpu: 10m
              memory: 16Mi
            limits:
              memory: 64Mi
          securityContext: &securityContext
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: &volumeMounts
            - name: bpffs
              mountPath: /host/sys/fs/bpf
      containers:
        - name: stay
          image: serviceroute:0.2.0
          imagePullPolicy: IfNotPresent
          args: [cleanup, --stay]
          env: *env
          resources: *resources
          securityContext: *securityContext
          volumeMounts: *volumeMounts
      volumes:
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
