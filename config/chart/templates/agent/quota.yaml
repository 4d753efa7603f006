{{- with include "serviceroute.quota" . -}}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: serviceroute
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
spec: {{- nindent 2 . }}
{{- end }}
