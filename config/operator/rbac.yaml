# Generated from the chart by config/generate.sh. Do not edit.
# Source: serviceroute/templates/operator.yaml
# What the commands need from outside an agent's pod. Nobody is bound to these two: see docs/troubleshooting.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: serviceroute-operator
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: operator
rules:
  - apiGroups: [serviceroute.dev]
    resources: [clusterserviceroutes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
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
---
# Source: serviceroute/templates/operator.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: serviceroute-operator
  namespace: "serviceroute-system"
  labels:
    app.kubernetes.io/name: serviceroute
    app.kubernetes.io/component: operator
rules:
  # The agents' own reports, for `status` and `wait`.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
  # `observe` and `routes` find a node's agent, and reach its admin address.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # Agents are on the host's network, so this opens every port on the nodes' loopback.
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
