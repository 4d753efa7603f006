# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/agent/pods.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute-pods
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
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
# Source: serviceroute/templates/agent/pods.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute-pods
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute-pods
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: "serviceroute-system"
---
# Source: serviceroute/templates/agent/tunnel.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute-tunnel
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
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
# Source: serviceroute/templates/agent/tunnel.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute-tunnel
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute-tunnel
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: "serviceroute-system"
---
# Source: serviceroute/templates/agent/tunnel.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serviceroute-agent
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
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
# Source: serviceroute/templates/agent/tunnel.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: serviceroute-agent
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serviceroute-agent
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: "serviceroute-system"
