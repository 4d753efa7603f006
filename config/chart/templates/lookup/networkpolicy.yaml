{{- if .Values.lookup.enabled -}}
# The server asks for no credentials and describes every pod, so only labelled namespaces reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: serviceroute-lookup
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "lookup" | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "serviceroute.labels" "lookup" | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              serviceroute-lookup: allowed
      ports:
        - port: http
          protocol: TCP
{{- end }}
