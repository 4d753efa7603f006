apiVersion: v1
kind: ServiceAccount
metadata:
  name: serviceroute-lookup
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: lookup
---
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
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [networking.istio.io]
    resources: [serviceentries]
    verbs: [get, list, watch]
  - apiGroups: [galactic.datumapis.com]
    resources: [vpcattachments]
    verbs: [get, list, watch]
---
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
    namespace: serviceroute-system
