{{- $pods := has "pods" .Values.workloads -}}
{{- $vxlan := eq .Values.transport "vxlan" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: serviceroute
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
{{- if has "attachments" .Values.workloads }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
rules:
  - apiGroups: [galactic.datumapis.com]
    resources:
      - bgprouters
      - bgpvrfinstances
      - serviceendpointproducerreports
      - serviceendpoints
      - serviceroutepolicies
      - vpcattachments
      - vpcs
    verbs: [list, watch]
  # The Accepted condition and this node's acknowledgment.
  - apiGroups: [galactic.datumapis.com]
    resources: [serviceroutepolicies/status]
    verbs: [patch]
  # Reports are written by server-side apply, which needs `create` for the first write.
  - apiGroups: [galactic.datumapis.com]
    resources: [serviceendpointproducerreports]
    verbs: [create, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # The Node owns its agent's Lease, which then goes with it.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: {{ quote .Release.Namespace }}
{{- end }}
{{- if $pods }}
---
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
    resources: [namespaces, nodes, pods, services]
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
{{- else if $vxlan }}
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serviceroute-lease
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
rules:
  # Each agent reports its state in a Lease, which `serviceroute status` and `wait` read.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: serviceroute-lease
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "serviceroute.labels" "agent" | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serviceroute-lease
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: {{ quote .Release.Namespace }}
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
