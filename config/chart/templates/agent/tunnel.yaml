{{- $pods := has "pods" .Values.workloads -}}
{{- $vxlan := eq .Values.transport "vxlan" }}
{{- if and $vxlan (not $pods) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute-tunnel
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
rules:
  # The tunnel's ends are the nodes' addresses.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute-tunnel
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute-tunnel
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: {{ quote .Release.Namespace }}
{{- end }}
{{- if or $pods $vxlan }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serviceroute-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
rules:
  # The first agent creates the tunnel's secret. RBAC cannot limit `create` to one name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # Agents select it by metadata.name, so they need to read no other.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [serviceroute-tunnel]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: serviceroute-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serviceroute-agent
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: {{ quote .Release.Namespace }}
{{- end }}
