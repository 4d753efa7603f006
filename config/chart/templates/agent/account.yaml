apiVersion: v1
kind: ServiceAccount
metadata:
  name: serviceroute
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
