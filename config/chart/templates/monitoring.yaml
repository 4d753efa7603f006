{{- define "serviceroute.monitoringLabels" -}}
{{ merge (dict "app.kubernetes.io/name" "serviceroute") (.labels | default dict) | toYaml }}
{{- end }}

{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: serviceroute
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.monitoringLabels" $monitoring.podMonitor | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "serviceroute.labels" "agent" | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.podMonitor.interval }}
      # The alerts and the dashboard rely on both labels.
      relabelings:
        - action: replace
          targetLabel: job
          replacement: serviceroute
        - action: replace
          targetLabel: node
          sourceLabels: [__meta_kubernetes_pod_node_name]
{{- end }}
{{- if $monitoring.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: serviceroute
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.monitoringLabels" $monitoring.prometheusRule | nindent 4 }}
spec: {{- (.Files.Get "files/prometheusrule.yaml" | fromYaml).spec | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: serviceroute-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.monitoringLabels" $monitoring.dashboard | nindent 4 }}
data:
  serviceroute.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
