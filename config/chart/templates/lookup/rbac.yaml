{{- if .Values.lookup.enabled -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: serviceroute-lookup
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "lookup" | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute-lookup
  labels: {{- include "serviceroute.labels" "lookup" | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.istio.io]
    resources: [serviceentries]
    verbs: [list, watch]
  - apiGroups: [galactic.datumapis.com]
    resources: [vpcattachments]
    verbs: [list, watch]
  # Only for --source on-demand, which needs no watch.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute-lookup
  labels: {{- include "serviceroute.labels" "lookup" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute-lookup
subjects:
  - kind: ServiceAccount
    name: serviceroute-lookup
    namespace: {{ quote .Release.Namespace }}
{{- end }}
