# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/lookup/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: serviceroute-lookup
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: lookup
---
# Source: serviceroute/templates/lookup/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute-lookup
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: lookup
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
# Source: serviceroute/templates/lookup/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: serviceroute-lookup
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: lookup
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: serviceroute-lookup
subjects:
  - kind: ServiceAccount
    name: serviceroute-lookup
    namespace: "serviceroute-system"
