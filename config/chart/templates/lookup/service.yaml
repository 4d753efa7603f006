{{- if .Values.lookup.enabled -}}
apiVersion: v1
kind: Service
metadata:
  name: serviceroute-lookup
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "lookup" | nindent 4 }}
spec:
  selector: {{- include "serviceroute.labels" "lookup" | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.ports.lookup }}
      targetPort: http
{{- end }}
