apiVersion: v1
kind: Namespace
metadata:
  name: serviceroute-system
  labels:
    app.kubernetes.io/name: serviceroute
    # No stricter level admits the host's network, a hostPath volume or the agent's capabilities.
    pod-security.kubernetes.io/enforce: privileged
