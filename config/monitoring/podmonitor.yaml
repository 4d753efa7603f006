# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/monitoring.yaml
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: serviceroute
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: serviceroute
      app.kubernetes.io/component: agent
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      # The alerts and the dashboard rely on both labels.
      relabelings:
        - action: replace
          targetLabel: job
          replacement: serviceroute
        - action: replace
          targetLabel: node
          sourceLabels: [__meta_kubernetes_pod_node_name]
