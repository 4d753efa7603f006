{{- with include "serviceroute.quota" . -}}
# Uninstalling may have deleted the agent's quota by now.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: serviceroute-cleanup
  namespace: {{ quote $.Release.Namespace }}
  {{- include "serviceroute.cleanupHook" -2 | nindent 2 }}
spec: {{- nindent 2 . }}
{{- end }}
