apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: serviceroute
  namespace: serviceroute-system
spec:
  template:
    spec:
      containers:
        - name: agent
          env:
            - name: SERVICEROUTE_WORKLOADS
              value: pods
          volumeMounts:
            - name: nri
              mountPath: /var/run/nri
              # Connecting to a socket is not a write to its mount.
              readOnly: true
            # The runtime names a pod's network namespace by its path here, and mounts it later.
            - name: netns
              mountPath: /var/run/netns
              readOnly: true
              mountPropagation: HostToContainer
      volumes:
        # The folder, since a restarted runtime makes a new socket.
        - name: nri
          hostPath:
            path: /var/run/nri
            type: DirectoryOrCreate
        # A node has none until its first pod off the host's network.
        - name: netns
          hostPath:
            path: /var/run/netns
            type: DirectoryOrCreate
