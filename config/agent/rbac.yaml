# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/agent/account.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: serviceroute
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
---
# Source: serviceroute/templates/agent/attachments.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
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
# Source: serviceroute/templates/agent/attachments.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: "serviceroute-system"
