{{- if has "pods" .Values.workloads -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute-pods
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
rules:
  - apiGroups: [serviceroute.dev]
    resources: [clusterserviceroutes]
    verbs: [list, watch]
  - apiGroups: [serviceroute.dev]
    resources: [clusterserviceroutes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces, pods, services]
    verbs: [list, watch]
  # The Node owns its agent's Lease, which then goes with it.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute-pods
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute-pods
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: {{ quote .Release.Namespace }}
{{- end }}
