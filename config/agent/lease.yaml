# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/agent/lease.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serviceroute-lease
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
rules:
  # Each agent reports its state in a Lease, which `serviceroute status` and `wait` read.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch]
---
# Source: serviceroute/templates/agent/lease.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: serviceroute-lease
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: serviceroute-lease
subjects:
  - kind: ServiceAccount
    name: serviceroute
    namespace: "serviceroute-system"
