{{- $pods := has "pods" .Values.workloads -}}
{{- $vxlan := eq .Values.transport "vxlan" }}
{{- if or $pods $vxlan }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute-tunnel
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
rules:
  # An agent follows its own Node, and the others only during an upgrade.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Written by server-side apply. An admission policy keeps each agent to its own node's.
  - apiGroups: [serviceroute.dev]
    resources: [serviceroutenodes]
    verbs: [list, watch, create, patch]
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
